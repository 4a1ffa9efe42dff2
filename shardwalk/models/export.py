"""What an exporter works from: a checkpoint's rows, matched to a graph that may have grown."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwalk._native import NO_ROW
from shardwalk.arrays import Floats
from shardwalk.config.schema import NodeType
from shardwalk.config.settings import Config, differences
from shardwalk.durable import writing_to
from shardwalk.events import log
from shardwalk.formats.checkpoint import Checkpoint, PartRows
from shardwalk.graph.client import GraphClient
from shardwalk.ids import Ids
from shardwalk.models.stored_ids import StoredIdMatcher
from shardwalk.parallel import Pool, as_slice, chunks

GraphOpener = Callable[[], contextlib.AbstractContextManager[GraphClient]]
_CHUNK_VALUES = 1 << 20


@dataclass(frozen=True)
class ExportChunk:
    """Consecutive nodes of one type, with their rows. A node that is new has rows of zeros."""

    node_type: NodeType
    rows: range
    ids: Ids
    tables: dict[str, Floats]
    is_new: NDArray[np.bool_]


@dataclass
class Export:
    """One checkpoint that is to become embeddings, and the way to the graph if that is needed."""

    config: Config
    """The user's config, with the settings that the checkpoint was trained with."""
    checkpoint: Checkpoint
    open_graph: GraphOpener
    pool: Pool
    has_new_data: bool = False
    """Whether there are new files, so that even a model that needs no graph should open it."""
    open_whole_graph: GraphOpener | None = None
    """Opens the config's edges together with the held-out ones, once those may be learnt."""
    has_changed: bool = False
    """Whether the graph differs from the trained one. It is known once `graph` has been opened."""

    @contextlib.contextmanager
    def graph(self) -> Iterator[GraphClient]:
        """Open the graph as it is now, and tell the user if it has changed since training."""
        trained = self.checkpoint.manifest.job.graph
        with self.open_graph() as graph:
            self.has_changed = graph.fingerprint != trained.fingerprint
            if self.has_changed and (self.has_new_data or not self.open_whole_graph):
                changes = differences(graph.summary.contents(), trained.contents(), "in training")
                log.info(
                    "The graph has changed, so new nodes get inferred vectors: %s",
                    changes or "its settings differ",
                )
            yield graph

    def parts_of(self, types: Sequence[str]) -> Iterator[PartRows]:
        """Read the checkpoint's parts that hold these types."""
        return (
            self.checkpoint.read(part)
            for part in self.checkpoint.manifest.parts
            if part.node_type in types
        )

    def chunks(self, graph: GraphClient, tables: Sequence[str]) -> Iterator[ExportChunk]:
        """Yield every node of the graph, in the graph's order."""
        if not self.has_changed:
            for rows in self.parts_of([one.name for one in graph.summary.types]):
                run = range(rows.part.first_row, rows.part.first_row + len(rows.ids))
                yield ExportChunk(
                    rows.part.node_type, run, rows.ids, rows.tables, np.zeros(len(run), bool)
                )
            return
        placed, is_new = self.placed(graph, tables)
        for node_type, run, ids in runs_of(graph, self.config.embed_size):
            at = as_slice(run)
            yield ExportChunk(
                node_type,
                run,
                ids,
                {name: np.array(table[at]) for name, table in placed.items()},
                is_new[at],
            )

    def placed(
        self, graph: GraphClient, tables: Sequence[str]
    ) -> tuple[dict[str, Floats], NDArray[np.bool_]]:
        """Return the tables in the graph's order, on disk, and a flag for each new node."""
        widths = {spec.name: spec.columns for spec in self.checkpoint.manifest.job.layout.tables}
        placed = {name: on_disk(graph.summary.nodes, widths[name]) for name in tables}
        is_new = np.ones(graph.summary.nodes, bool)
        for of_type in graph.summary.types:
            matcher = StoredIdMatcher(graph.ids_of(of_type.name))
            for rows in self.parts_of([of_type.name]):
                places = matcher.positions_of(rows.ids)
                found = places != NO_ROW
                is_new[places[found] + of_type.first] = False
                for name, table in placed.items():
                    table[places[found] + of_type.first] = rows.tables[name][found]
        return placed, is_new


def runs_of(graph: GraphClient, columns: int) -> Iterator[tuple[NodeType, range, Ids]]:
    """Cut the graph's nodes into ranges of one type whose vectors take a few megabytes."""
    for of_type in graph.summary.types:
        for run in chunks(of_type.first, of_type.rows.stop, max(1, _CHUNK_VALUES // columns)):
            yield of_type.name, run, graph.all_ids(run)


def on_disk(rows: int, columns: int) -> Floats:
    """Return zeros that are mapped from a temporary file, so that they can be paged out."""
    with writing_to(tempfile.gettempdir(), "TMPDIR"), tempfile.TemporaryFile() as file:
        # Reserving the space makes a full disk an error now, and not a bus error later.
        os.posix_fallocate(file.fileno(), 0, 4 * rows * columns)
        return np.memmap(file, np.float32, "r+", shape=(rows, columns)).view(np.ndarray)
