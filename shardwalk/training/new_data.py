"""Edges and nodes that came after training, from which infer gives vectors to new nodes.

What one `infer` adds, the next one keeps, even if its file has since been replaced. So the rows are
stored beside the checkpoints, and the output's manifest names them. They are users' histories, and
so are never put in the output.
"""

import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import safetensors.numpy
from msgspec.structs import replace
from numpy.typing import NDArray

from shardwalk._native import EdgeBatch
from shardwalk.arrays import Floats
from shardwalk.config.loading import locate_input
from shardwalk.config.schema import NodeType, Relation, Schema
from shardwalk.config.settings import Config
from shardwalk.data.files import list_files
from shardwalk.data.sources import (
    Chained,
    EdgeSource,
    Inputs,
    feature_source,
    inputs_of,
    later_source,
)
from shardwalk.durable import checksum, sync_file, write_synced, writing_to
from shardwalk.errors import UserError, excerpt, nearest_hint
from shardwalk.graph.client import GraphClient
from shardwalk.graph.connect import open_local_graph
from shardwalk.ids import Ids
from shardwalk.models.features.catalogues import Catalogues
from shardwalk.parallel import chunks

_BATCH_ROWS = 1 << 16


@dataclass(frozen=True)
class StoredRows:
    """An edge source in memory. For a node file, a destination is the rest of a node's line."""

    name: str
    sources: Ids
    destinations: Ids
    weights: Floats
    """Empty if there are none."""
    left_out: int = 0
    timed: bool = False
    """Rows with no times count as the newest, which these are."""

    @staticmethod
    def read(source: EdgeSource) -> "StoredRows":
        batches = [parse() for _, parse in source.batches()]
        sources, destinations = (
            Ids.join([Ids(*one.ids(end)) for one in batches]) for end in (0, 1)
        )
        weights = np.concatenate([np.empty(0, np.float32), *(one.weights() for one in batches)])
        return StoredRows(str(source), sources, destinations, weights)

    @property
    def size(self) -> int:
        return len(self.sources)

    @property
    def weighted(self) -> bool:
        return bool(len(self.weights))

    def __str__(self) -> str:
        return self.name

    def batches(self) -> Iterator[tuple[int, Callable[[], EdgeBatch]]]:
        for rows in chunks(0, self.size, _BATCH_ROWS):
            yield len(rows), lambda rows=rows: self._batch(rows)  # type: ignore[misc]

    def updated(self, newer: "StoredRows", by_pair: bool) -> "StoredRows":
        """Adds newer rows. They replace the same pair's or node's, as a file may be given twice."""
        sources = Ids.join([self.sources, newer.sources])
        destinations = Ids.join([self.destinations, newer.destinations])
        keys = (sources.beside(destinations) if by_pair else sources).distinct()[1]
        is_kept = np.append(
            ~np.isin(keys[: self.size], keys[self.size :]), np.ones(newer.size, bool)
        )
        weights = self.weights
        if self.weighted or newer.weighted:
            each = [one.weights if one.weighted else np.ones(one.size) for one in (self, newer)]
            weights = np.concatenate(each, dtype=np.float32)[is_kept]
        kept = np.flatnonzero(is_kept)
        return StoredRows(newer.name, sources.take(kept), destinations.take(kept), weights)

    def _batch(self, rows: range) -> EdgeBatch:
        batch = EdgeBatch()
        for end, ids in enumerate((self.sources, self.destinations)):
            some = ids.slice(rows.start, rows.stop)
            batch.add_texts(end, some.text, some.offsets)
        batch.add_weights(self.weights[rows.start : rows.stop])
        return batch


@dataclass(frozen=True)
class NewData:
    """New edges for each relation, and new features for each node type."""

    edges: dict[str, StoredRows] = field(default_factory=dict)
    nodes: dict[str, StoredRows] = field(default_factory=dict)
    tables: list[tuple[str, str, bytes]] = field(default_factory=list)
    """Further files of feature tables, the oldest first: each one's node type, name and bytes."""

    def __bool__(self) -> bool:
        return bool(self.edges or self.nodes or self.tables)

    @property
    def changes_graph(self) -> bool:
        return bool(self.edges or self.nodes)

    @staticmethod
    def open(config: Config, name: str) -> "NewData":
        """Reads what `store` wrote. An empty name gives no data."""
        if not name:
            return NewData()
        path = _path(config, name)
        data = path.read_bytes() if path.is_file() else b""
        if checksum(data) != name:
            cause = "the edges that earlier infers added are missing from here, or damaged"
            remedy = "Restore the file, or run `shardwalk infer --drop_new` to go on without them."
            raise UserError(path, cause, remedy)
        arrays, found = safetensors.numpy.load(data), NewData()
        for key in sorted(key for key in arrays if key.startswith("tables/")):
            _, _, owner, file_name = key.split("/")
            found.tables.append((owner, file_name, arrays.pop(key).tobytes()))
        for stem in {key.rpartition("/")[0] for key in arrays}:
            kind, owner = stem.split("/")
            ends = (
                Ids(arrays[f"{stem}/text{end}"], arrays[f"{stem}/offsets{end}"]) for end in "01"
            )
            rows = StoredRows(str(path), next(ends), next(ends), arrays[f"{stem}/weights"])
            getattr(found, kind)[owner] = rows
        return found

    def store(self, config: Config) -> str:
        """Writes the rows beside the task's checkpoints, and returns their name."""
        if not self:
            return ""
        arrays: dict[str, NDArray[np.generic]] = {}
        for kind in ("edges", "nodes"):
            for owner, rows in getattr(self, kind).items():
                arrays[f"{kind}/{owner}/weights"] = rows.weights
                for end, ids in enumerate((rows.sources, rows.destinations)):
                    arrays[f"{kind}/{owner}/text{end}"] = ids.text
                    arrays[f"{kind}/{owner}/offsets{end}"] = ids.offsets
        for at, (owner, file_name, content) in enumerate(self.tables):
            arrays[f"tables/{at:06}/{owner}/{file_name}"] = np.frombuffer(content, np.uint8)
        data = safetensors.numpy.save(arrays)
        path = _path(config, name := checksum(data))
        with writing_to(path.parent, "save_dir"):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_synced(path, data)
            sync_file(path.parent)
        return name

    @staticmethod
    def read(config: Config, edges: Sequence[str], nodes: Sequence[str]) -> "NewData":
        """Each file is NAME=PATH, or just a path if there is only one name that it could have."""
        only_tables = config.features and not config.has_features
        types = config.features if only_tables else Schema.of(config).types
        edge_files = [_named(one, config.etype2files, "--new_edges") for one in edges]
        node_sources, tables = [], list[tuple[str, str, bytes]]()
        for name, path in (_named(one, types, "--new_nodes") for one in nodes):
            if name in config.features:
                tables += _table_files(name, path)
            elif config.has_features:
                node_sources.append((name, feature_source(path, name, config)))
            else:
                cause = "the model was trained with no features"
                raise UserError("--new_nodes", cause, "Pass only --new_edges.")
        edge_sources = [(name, later_source(path, config, name)) for name, path in edge_files]
        return NewData(_read_each(edge_sources), _read_each(node_sources), tables)

    def updated(self, newer: "NewData") -> "NewData":
        """Adds newer rows. Whatever is given again replaces its earlier copy."""
        return NewData(
            _updated(self.edges, newer.edges, by_pair=True),
            _updated(self.nodes, newer.nodes, by_pair=False),
            [*(one for one in self.tables if one not in newer.tables), *newer.tables],
        )

    def table_paths(self) -> Iterator[tuple[str, str]]:
        """Yields each stored table's node type, and a path that lasts until the next."""
        for node_type, name, content in self.tables:
            with tempfile.TemporaryDirectory(prefix="shardwalk-") as scratch:
                (path := Path(scratch, name)).write_bytes(content)
                yield node_type, str(path)

    def added_to_tables(self, catalogues: Catalogues) -> Catalogues:
        for node_type, path in self.table_paths():
            if node_type in catalogues.tables:
                catalogues = catalogues.with_rows(node_type, path)
        return catalogues

    def added_to(self, old: Inputs) -> Inputs:
        edges, features = dict(old.edges), dict(old.features)
        for name, rows in self.edges.items():
            relation = Relation.parse(name)
            edges[relation] = Chained([edges[relation], rows]) if relation in edges else rows
        for name, rows in self.nodes.items():
            kind = NodeType(name)
            features[kind] = Chained([features[kind], rows]) if kind in features else rows
        return Inputs(edges, features=features)

    def graph(self, config: Config, with_old: bool) -> GraphClient:
        """Loads the new rows as a graph, with or without all the config's own edges."""
        inputs = self.added_to(inputs_of(config, whole=True) if with_old else Inputs({}))
        # Alone, the new edges must lead both ways, so that any new node finds its neighbours.
        options = replace(config, min_count=1, symmetry=config.symmetry or not with_old)
        return open_local_graph(options, inputs)


def prune_new_data(config: Config, keep: Collection[str]) -> None:
    """Deletes the stored rows that no kept output names."""
    for path in _path(config, "").parent.glob("new-data-*.safetensors"):
        if path.stem.removeprefix("new-data-") not in keep:
            path.unlink(missing_ok=True)


def _table_files(node_type: str, path: str) -> Iterator[tuple[str, str, bytes]]:
    for file in list_files(path):
        name = (file.member or file.key).partition("?")[0].rpartition("/")[2]
        with file.reading(), file.open() as stored:
            yield node_type, name, stored.read()


def _path(config: Config, name: str) -> Path:
    return Path(config.save_dir, config.task_name, f"new-data-{name}.safetensors")


def _read_each(sources: list[tuple[str, EdgeSource]]) -> dict[str, StoredRows]:
    return {
        name: StoredRows.read(Chained([source for owner, source in sources if owner == name]))
        for name in dict(sources)
    }


def _updated(
    stored: dict[str, StoredRows], newer: dict[str, StoredRows], by_pair: bool
) -> dict[str, StoredRows]:
    both = stored.keys() & newer.keys()
    return stored | newer | {name: stored[name].updated(newer[name], by_pair) for name in both}


def _named(text: str, names: Collection[str], flag: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if not (path and name in names):
        if len(names) > 1:
            raise UserError(
                flag, f"{excerpt(text)} does not start with NAME=", nearest_hint(name, names)
            )
        name, path = next(iter(names)), text
    return name, locate_input(path)
