"""Turns a ranking model's checkpoint into vectors, also for nodes that training never saw."""

from collections.abc import Iterator, Sequence

import numpy as np

from shardwalk.arrays import aligned_zeros, padded_width
from shardwalk.formats.embeddings import Vectors
from shardwalk.models.export import Export
from shardwalk.models.gnn.export import check_graph, tables_of
from shardwalk.models.ranking.dense import as_slice
from shardwalk.models.ranking.matrix import GraphMatrix
from shardwalk.models.ranking.method import EMBEDDING, Method
from shardwalk.models.ranking.state import RankingState
from shardwalk.models.warm_start import KEPT


def export_vectors(export: Export, methods: Sequence[type[Method]]) -> Iterator[Vectors]:
    state = RankingState.decode(export.checkpoint.manifest.position.notes)
    method = next(one for one in methods if one.name == state.model)
    if not (method.propagates or export.has_new_data):
        for rows in export.checkpoint:
            yield Vectors(rows.part.node_type, rows.ids, rows.tables[EMBEDDING])
        return
    config, pieces = export.config, []
    with export.graph() as graph:
        check_graph(export, graph)
        table = aligned_zeros(graph.summary.nodes, padded_width(config.embed_size))
        is_new, frozen = np.zeros((2, len(table)), bool)
        for chunk in export.chunks(graph, tables_of(export)):
            at = as_slice(chunk.rows)
            table[at, : config.embed_size], is_new[at] = chunk.tables[EMBEDDING], chunk.is_new
            if chunk.node_type in config.freeze:
                frozen[at] = chunk.tables[KEPT][:, 0] > 0
            pieces.append((chunk.node_type, chunk.ids, at))
        matrix = GraphMatrix.of(graph, export.pool)
        vectors = method(matrix, config, state, frozen).vectors(table, is_new)
        del table, matrix
    for node_type, ids, at in pieces:
        values = np.ascontiguousarray(vectors[at, : config.embed_size])
        if not is_new[at].any():
            yield Vectors(node_type, ids, values)
            continue
        # A new node that nothing known leads to has only zeros, and is left out.
        kept = np.flatnonzero(~is_new[at] | values.any(axis=1))
        yield Vectors(node_type, ids.take(kept), values[kept], is_new[at][kept])
