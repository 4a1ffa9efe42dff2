"""Where a load's edges and nodes come from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Generic, Protocol, TypeVar

import msgspec
import numpy as np

from shardwalk._native import EdgeBatch, NodeBatch
from shardwalk.config.schema import NodeType, Relation
from shardwalk.config.settings import Config
from shardwalk.data import holdout
from shardwalk.data.columns import ColumnSpec
from shardwalk.data.files import list_files, version_digest
from shardwalk.data.tables import TableEdges, TableNodes
from shardwalk.errors import UserError
from shardwalk.formats.summary import digest
from shardwalk.ids import Ids
from shardwalk.machine import allowed_cores
from shardwalk.parallel import Pool

Batch = TypeVar("Batch", EdgeBatch, NodeBatch, covariant=True)


class Source(Protocol, Generic[Batch]):
    """Can be read again, and gives the same each time."""

    @property
    def size(self) -> int:
        """In any unit. It only drives the progress bar."""

    def batches(self) -> Iterator[tuple[int, Callable[[], Batch]]]:
        """Each batch's share of the size, and a call that makes it on any thread."""


class EdgeSource(Source[EdgeBatch], Protocol):
    @property
    def weighted(self) -> bool: ...


@dataclass(frozen=True)
class Inputs:
    edges: dict[Relation, EdgeSource]
    nodes: dict[NodeType, Source[NodeBatch]] = field(default_factory=dict)
    features: dict[NodeType, EdgeSource] = field(default_factory=dict)
    """Each as edges from a node to the rest of its line."""


@dataclass(frozen=True)
class Chained:
    """Several sources as one."""

    parts: Sequence[EdgeSource]

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def weighted(self) -> bool:
        return any(part.weighted for part in self.parts)

    def __str__(self) -> str:
        return " and ".join(map(str, self.parts))

    def batches(self) -> Iterator[tuple[int, Callable[[], EdgeBatch]]]:
        for part in self.parts:
            for size, make in part.batches():
                yield size, make if part.weighted == self.weighted else partial(_weighing_one, make)


def _weighing_one(make: Callable[[], EdgeBatch]) -> EdgeBatch:
    batch = make()
    batch.add_weights(np.ones(len(batch), np.float32))
    return batch


def reading_settings(config: Config) -> dict[str, str]:
    """Every key that changes how the same files are read."""
    keys = ("encoding", "separator", "header", "columns", "where", "max_bad_lines")
    values = {key: getattr(config, key) for key in keys}
    if config.eval and config.eval.hold_out:
        values |= {
            f"eval.{key}": getattr(config.eval, key) for key in ("hold_out", "time_column", "etype")
        }
    return {
        key: msgspec.json.encode(value, order="sorted").decode() for key, value in values.items()
    }


def edge_source(path: str, config: Config, relation: str = "") -> EdgeSource:
    """Reads `path` with that relation's columns and rows, by default those of its own relation."""
    own = (name for name, files in config.etype2files.items() if files == path)
    relation = relation or next(own, next(iter(config.etype2files)))
    return TableEdges(path, wanted_of(config, relation), config)


def held_out_source(config: Config, relation: Relation) -> EdgeSource:
    """Held-out edges are read as their relation's are, unless they have columns of their own."""
    assert config.eval is not None
    if config.eval.test is None:
        whole = edge_source(config.etype2files[str(relation)], config, str(relation))
        return holdout.FilteredSource(whole, _hold_out_rule(config), keeps_held=True)
    wanted = replace(wanted_of(config, str(relation)), key="eval.columns")
    if config.eval.columns:
        wanted = replace(wanted, columns=config.eval.columns, where=None)
    return TableEdges(config.eval.test, wanted, config)


def inputs_of(config: Config, whole: bool = False) -> Inputs:
    """With `whole`, the edges of eval.hold_out are not taken out."""
    edges = {
        Relation.parse(name): edge_source(path, config, name)
        for name, path in config.etype2files.items()
    }
    if config.eval and config.eval.hold_out and not whole:
        # Any relation's later edges would give the held-out ones away.
        for relation in edges if config.eval.time_column else [_scored(config)]:
            edges[relation] = holdout.FilteredSource(
                edges[relation], _hold_out_rule(config), keeps_held=False
            )
    nodes = config.ntype2files.items()
    return Inputs(
        edges,
        {NodeType(name): TableNodes(path, name, config) for name, path in nodes},
        feature_sources(config),
    )


def feature_sources(config: Config) -> dict[NodeType, EdgeSource]:
    files = config.ntype2files if config.has_features else {}
    return {NodeType(name): feature_source(path, name, config) for name, path in files.items()}


def feature_source(path: str, node_type: str, config: Config) -> EdgeSource:
    wanted = ColumnSpec("ntype2files", (node_type, node_type), is_nodes=True, takes_features=True)
    return TableEdges(path, wanted, config)


def pairs_in(source: EdgeSource) -> tuple[Ids, Ids]:
    """Both ends of each edge, all in memory."""
    batches = (make() for _, make in source.batches())
    ends = [(Ids(*batch.ids(0)), Ids(*batch.ids(1))) for batch in batches]
    return Ids.join([end for end, _ in ends]), Ids.join([end for _, end in ends])


def plain_reading(encoding: str) -> Config:
    """For a file that no config describes."""
    return Config(model="deepwalk", etype2files={}, encoding=encoding)


def two_columns(path: str, encoding: str, key: str, second: str) -> tuple[Ids, Ids]:
    """A file that gives each id something, such as a label or a name."""
    wanted = ColumnSpec(key, ("id", second), columns=("1", "2"))
    ids, values = pairs_in(TableEdges(path, wanted, plain_reading(encoding)))
    if not len(ids):
        raise UserError(
            path, f"there is no {second} here", f"A line is an id, a tab and its {second}."
        )
    return ids, values


def wanted_of(config: Config, name: str) -> ColumnSpec:
    relation = Relation.parse(name)
    column, _, value = config.where.get(name, "").partition("=")
    where = (column.strip(), value.strip()) if column else None
    types = (relation.source, relation.destination)
    time = config.eval.time_column if config.eval else None
    return ColumnSpec("columns", types, config.columns.get(name, ()), where, time=time)


def _scored(config: Config) -> Relation:
    assert config.eval is not None
    return Relation.parse(config.eval.etype or next(iter(config.etype2files)))


# Finding a cut in time takes a pass over the files, so the last one is kept.
_last_rule: dict[str, holdout.Rule] = {}


def _hold_out_rule(config: Config) -> holdout.Rule:
    assert config.eval is not None and config.eval.hold_out is not None
    if not config.eval.time_column:
        return holdout.at_random(config.eval.hold_out)
    name = str(_scored(config))
    path = config.etype2files[name]
    key = digest([version_digest(list_files(path)), reading_settings(config)])
    if key not in _last_rule:
        _last_rule.clear()
        with Pool(config.threads or allowed_cores()) as pool:
            _last_rule[key] = holdout.latest(
                config.eval.hold_out, edge_source(path, config, name), pool
            )
    return _last_rule[key]
