"""Turns a ranking model's checkpoint into vectors, also for nodes and edges that it never saw."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from shardwalk._native import NO_ROW
from shardwalk.arrays import Floats, aligned_zeros, padded_width
from shardwalk.config.schema import NodeType
from shardwalk.csr import merged
from shardwalk.formats.embeddings import Vectors
from shardwalk.graph.client import GraphClient
from shardwalk.ids import IdIndex, Ids
from shardwalk.models.dense import typical_length
from shardwalk.models.export import Export, on_disk, runs_of
from shardwalk.models.gnn.export import check_graph, tables_of
from shardwalk.models.ranking.edges import Edges
from shardwalk.models.ranking.matrix import GraphMatrix
from shardwalk.models.ranking.method import DEGREE, EMBEDDING, Method
from shardwalk.models.ranking.recency import apply_time
from shardwalk.models.ranking.split import columns_that_fit
from shardwalk.models.ranking.state import RankingState
from shardwalk.models.warm_start import KEPT
from shardwalk.parallel import as_slice
from shardwalk.serving.fold_in import FoldInSolver


@dataclass
class _Rows:
    """What is known of each node of one graph. A node that training never saw has zeros."""

    table: Floats
    edge_counts: Floats
    """A source's edges in the target, as training saw them."""
    is_new: NDArray[np.bool_]
    is_frozen: NDArray[np.bool_]
    pieces: list[tuple[NodeType, Ids, slice]]

    @staticmethod
    def zeros(nodes: int, columns: int) -> "_Rows":
        width, counts = padded_width(columns), np.zeros(nodes, np.float32)
        table = (aligned_zeros if columns_that_fit(nodes, width) == width else on_disk)(
            nodes, width
        )
        return _Rows(table, counts, np.ones(nodes, bool), np.zeros(nodes, bool), [])

    @staticmethod
    def read(export: Export, client: GraphClient) -> "_Rows":
        config = export.config
        rows = _Rows.zeros(client.summary.nodes, config.embed_size)
        for chunk in export.chunks(client, [*tables_of(export), DEGREE]):
            at = as_slice(chunk.rows)
            rows.table[at, : config.embed_size] = chunk.tables[EMBEDDING]
            rows.edge_counts[at], rows.is_new[at] = chunk.tables[DEGREE][:, 0], chunk.is_new
            if chunk.node_type in config.freeze:
                rows.is_frozen[at] = chunk.tables[KEPT][:, 0] > 0
            rows.pieces.append((chunk.node_type, chunk.ids, at))
        return rows

    def moved_to(self, client: GraphClient, columns: int) -> "_Rows":
        """Match the nodes to those of a graph that has grown."""
        moved = _Rows.zeros(client.summary.nodes, columns)
        moved.pieces = [(name, ids, as_slice(run)) for name, run, ids in runs_of(client, columns)]
        indexes = {one.name: IdIndex(client.ids_of(one.name)) for one in client.summary.types}
        for node_type, ids, at in self.pieces:
            places = indexes[node_type].positions_of(ids)
            is_found = places != NO_ROW
            places = places[is_found] + client.summary.type(node_type).first
            for name in ("table", "edge_counts", "is_new", "is_frozen"):
                getattr(moved, name)[places] = getattr(self, name)[at][is_found]
        return moved


def export_vectors(export: Export, methods: Sequence[type[Method]]) -> Iterator[Vectors]:
    config, state = export.config, RankingState.decode(export.checkpoint.manifest.position.notes)
    kind = next(one for one in methods if one.name == state.model)
    applies_time = state.uses_time and not kind.learns_time
    if not (kind.propagates or applies_time or export.has_new_data or export.open_whole_graph):
        for part in export.checkpoint:
            yield Vectors(part.part.node_type, part.ids, part.tables[EMBEDDING])
        return
    learnt = _learn_held_out_edges(export, kind, state)
    with export.graph() as client:
        check_graph(export, client)
        rows = learnt.moved_to(client, config.embed_size) if learnt else _Rows.read(export, client)
        del learnt
        graph = GraphMatrix(Edges.of(client), state, config, export.pool)
        frozen = rows.table[rows.is_frozen]
        vectors = kind(graph, config, state, rows.is_frozen).vectors(rows.table, rows.is_new)
        if applies_time:
            apply_time(graph, state, vectors)
        if export.has_changed:
            # Propagation has already taken a known source's new edges in.
            before = None if kind.propagates else rows.edge_counts
            _fold_in_sources(graph, state, vectors[:, : config.embed_size], rows.is_new, before)
        vectors[rows.is_frozen] = frozen
    pieces, is_new = rows.pieces, rows.is_new
    del rows, graph
    for node_type, ids, at in pieces:
        values = np.ascontiguousarray(vectors[at, : config.embed_size])
        if not is_new[at].any():
            yield Vectors(node_type, ids, values)
            continue
        # A new node that nothing known leads to has only zeros, and is left out.
        found = np.flatnonzero(~is_new[at] | values.any(axis=1))
        yield Vectors(node_type, ids.take(found), values[found], is_new[at][found])


def _learn_held_out_edges(export: Export, kind: type[Method], state: RankingState) -> _Rows | None:
    """Make the steps of a short warm job on all edges, if some were held out to score the job."""
    if export.open_whole_graph is None:
        return None
    config, trained = export.config, export.checkpoint.manifest.job.graph
    with export.open_whole_graph() as client:
        check_graph(export, client)
        has_changed = client.fingerprint != trained.fingerprint
        rows = _Rows.read(dataclasses.replace(export, has_changed=has_changed), client)
        graph = GraphMatrix(Edges.of(client), state, config, export.pool)
        warm = replace(state, row_length=typical_length(rows.table[~rows.is_frozen]))
        method = kind(graph, config, warm, rows.is_frozen)
        tables, steps = method.new_tables(), kind.min_warm_steps + 1
        # New nodes start at random, as they did in training, but smaller than the trained ones.
        rows.table[rows.is_new] = 0.01 * tables[0][rows.is_new]
        tables[0] = rows.table
        for number in range(steps):
            method.step(tables, number, steps)
        graph.of_type(rows.edge_counts, graph.target.source)[:] = graph.edge_counts()
    rows.is_new[:] = False
    return rows


def _fold_in_sources(
    graph: GraphMatrix,
    state: RankingState,
    vectors: Floats,
    is_new: NDArray[np.bool_],
    before: Floats | None,
) -> None:
    """Give vectors as serving would to new sources, and those whose degree was less `before`."""
    target, rows = graph.target, as_slice(graph.types[graph.target.source])
    sources, now = vectors[rows], graph.edge_counts()
    is_wanted = is_new[rows] & (now > 0)
    if before is not None:
        is_wanted |= now.astype(np.float32) > before[rows]
    if not is_wanted.any():
        return
    items, length = graph.of_type(vectors, target.destination), typical_length(sources[~is_wanted])
    solver = FoldInSolver(state.fold_in, items, graph.degrees[target.reversed])
    for block in graph.blocks(target.source):
        if (wanted := np.flatnonzero(is_wanted[as_slice(block)])).size:
            lists, wanted = (
                merged(graph.edges.read(target, block).take(wanted)),
                wanted + block.start,
            )
            found = solver.vectors_of_pairs(lists, sources[wanted] * ~is_new[rows][wanted, None])
            sources[wanted] = found * np.float32(length / typical_length(found))
