"""Writes an embeddings folder from a checkpoint: the model's vectors, and what serving needs."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from shardwalk.config.settings import Config, trained_with
from shardwalk.csr import Csr
from shardwalk.events import log
from shardwalk.formats.checkpoint import Checkpoint
from shardwalk.formats.embeddings import Vectors, seal, write_embeddings
from shardwalk.formats.histories import (
    HISTORIES,
    MAX_POPULAR,
    POPULAR,
    EdgeLists,
    Popular,
    encode_histories,
)
from shardwalk.formats.id_check import IdCheck
from shardwalk.formats.manifest import EmbeddingsManifest
from shardwalk.graph.client import GraphClient
from shardwalk.models.export import Export, GraphOpener
from shardwalk.models.features.catalogues import Catalogues
from shardwalk.models.registry import history_of, model_of
from shardwalk.parallel import Pool
from shardwalk.training.graphs import Graphs
from shardwalk.training.new_data import NewData

_READING_KEYS = ("columns", "where", "time_column", "encoding", "symmetry", "max_bad_lines")


@dataclass(frozen=True)
class Trained:
    """A checkpoint, and what has come since it was trained."""

    checkpoint: Checkpoint
    new_data: NewData = field(default_factory=NewData)
    files_changed: bool = False
    replaces: EmbeddingsManifest | None = None
    """The output that infer started from, which must still be the published one at its end."""


class Exporter:
    """Exports one checkpoint. With `eval.hold_out` it does so twice: to score, and to publish."""

    def __init__(
        self, config: Config, trained: Trained, graphs: Graphs, catalogues: Catalogues, pool: Pool
    ) -> None:
        self.config = trained_with(config, trained.checkpoint.manifest.job.settings)
        """The user's config, with the settings that the checkpoint was trained with."""
        self._trained, self._graphs, self._pool = trained, graphs, pool
        self._model = model_of(self.config)
        self._catalogues = trained.new_data.added_to_tables(catalogues)

    @property
    def notes(self) -> list[str]:
        """What the features gained, for the report."""
        return self._catalogues.notes

    @property
    def depends_on_edges(self) -> bool:
        return self._model.export_needs_graph or bool(self.config.features)

    def describe(self) -> EmbeddingsManifest:
        """Returns the manifest as it stands before any vector is written."""
        config, stored = self.config, self._trained.checkpoint.manifest
        history, relations = history_of(config, stored), stored.job.graph.relations
        reading = {key: getattr(config, key) for key in _READING_KEYS}
        reading["time_column"] = config.time_column or (config.eval and config.eval.time_column)
        return EmbeddingsManifest(
            model=config.model,
            dim=config.embed_size,
            similarity="dot",
            format=config.output_format,
            fingerprint=stored.fingerprint,
            job_id=stored.job_id,
            checkpoint=stored.name,
            graph=stored.job.graph.fingerprint,
            edges={one.name: one.edges for one in relations},
            rows_left_out={one.name: one.left_out for one in relations},
            nodes={rows.name: rows.count + rows.without_edges for rows in stored.job.graph.types},
            chosen=dict(history.choices),
            target=config.target or (config.eval.etype if config.eval else ""),
            reading=reading,
            fold_ins=msgspec.to_builtins(history.fold_ins),
        )

    @contextlib.contextmanager
    def for_scoring(self, parent: Path) -> Iterator[Path]:
        """Gives a folder of vectors that have not seen the held-out edges, and then removes it."""
        export = self._export(self._graphs.training, self._trained.files_changed)
        # Parquet is slower, but only it can hold an id with a line end.
        form = "parquet" if self.config.output_format == "parquet" else "npy"
        (folder := parent / ".scored").mkdir()
        self._write(folder, replace(self.describe(), format=form), export, lambda piece: piece)
        yield folder
        shutil.rmtree(folder)

    def for_publishing(
        self, draft: Path, watch: Callable[[Vectors], Vectors]
    ) -> EmbeddingsManifest:
        """Writes vectors that have seen every edge. `watch` is shown each piece."""
        config, trained, graphs = self.config, self._trained, self._graphs
        needs_old = self.depends_on_edges or config.holds_out or config.publish_histories
        open_graph: GraphOpener = graphs.whole
        if has_new_rows := trained.new_data.changes_graph:
            open_graph = partial(graphs.with_new, trained.new_data, config, needs_old)
        export = self._export(open_graph, has_new_rows or trained.files_changed)
        export.open_whole_graph = graphs.whole if config.holds_out else None
        described = replace(self.describe(), new_data=trained.new_data.store(config))
        manifest = self._write(draft, described, export, watch)
        if has_new_rows and not export.has_changed:
            log.warning("%s took nothing from the new edges and nodes.", config.model)
        # Popularity alone is not worth reading the edge files for.
        if needs_old or (graphs.is_at_hand and not has_new_rows):
            with open_graph() as graph:
                (draft / POPULAR).write_bytes(msgspec.json.encode(_popular(graph, manifest.target)))
                if config.publish_histories:
                    (draft / HISTORIES).write_bytes(encode_histories(histories_in(graph)))
        return seal(draft, manifest)

    def _export(self, open_graph: GraphOpener, has_new_data: bool) -> Export:
        return Export(self.config, self._trained.checkpoint, open_graph, self._pool, has_new_data)

    def _write(
        self,
        folder: Path,
        described: EmbeddingsManifest,
        export: Export,
        watch: Callable[[Vectors], Vectors],
    ) -> EmbeddingsManifest:
        pieces = self._catalogues.apply(
            self._model.exporter(export), self.config, export.open_graph, folder, self._pool
        )
        manifest = write_embeddings(folder, described, map(watch, pieces), self._pool)
        has_changed = export.has_changed or export.open_whole_graph
        return seal(folder, replace(manifest, graph="") if has_changed else manifest)


def check_output(config: Config, graph: GraphClient) -> None:
    """Refuses, before any training, an output format that cannot hold the graph's ids."""
    check = IdCheck(config.output_format)
    for rows in graph.summary.types:
        for ids in graph.ids(rows.rows):
            check.add(rows.name, ids)
    check.finish()


def histories_in(graph: GraphClient) -> dict[str, EdgeLists]:
    """Reads every relation's edges out of a graph, each source's oldest first."""
    ids = {rows.name: graph.ids_of(rows.name) for rows in graph.summary.types}
    found = {}
    for counted in graph.summary.relations:
        relation = counted.relation
        lists = graph.lists(relation, times=True)
        if lists.times is not None:
            order = np.lexsort((~lists.times, lists.rows))
            weights = None if lists.weights is None else lists.weights[order]
            lists = Csr(lists.offsets, lists.indices[order], weights)
        found[counted.name] = EdgeLists(ids[relation.source], ids[relation.destination], lists)
    return found


def _popular(graph: GraphClient, target: str) -> dict[str, Popular]:
    """Ranks the destinations of one relation for each pair of types: the target, or the first."""
    found, pairs = {}, set()
    for counted in sorted(graph.summary.relations, key=lambda one: one.name != target):
        relation = counted.relation
        if (relation.source, relation.destination) not in pairs:
            pairs.add((relation.source, relation.destination))
            weights = graph.weighted_degrees(relation, incoming=True)
            place = max(0, len(weights) - MAX_POPULAR)
            heavy = np.flatnonzero(weights >= np.partition(weights, place)[place])
            best = heavy[np.argsort(-weights[heavy], kind="stable")[:MAX_POPULAR]]
            ids = graph.ids_of(relation.destination).take(best)
            found[counted.name] = Popular(list(ids), weights[best].tolist())
    return found
