"""Infer for LightGCN without features, which has no weights and so needs no torch."""

from collections.abc import Iterator

import numpy as np

from shardwalk.arrays import Floats
from shardwalk.formats.embeddings import Vectors
from shardwalk.models.export import Export
from shardwalk.models.gnn.exact import propagate_exactly
from shardwalk.models.gnn.export import check_graph, propagated, published, state_of
from shardwalk.models.gnn.normalisation import Normalisation
from shardwalk.models.gnn.tables import EMBEDDING


def export_plain_lightgcn(export: Export) -> Iterator[Vectors]:
    notes, alpha = state_of(export), export.config.res_alpha
    with export.graph() as graph:
        check_graph(export, graph)
        normalisation = Normalisation.of(graph)

        def smooth(own: Floats) -> Floats:
            total = own
            for layer in reversed(range(notes.layers)):
                total = propagate_exactly(total, graph, normalisation)
                if alpha is not None:
                    total += alpha * (own - total)
                elif layer or notes.keeps_own:
                    total += own
            return (
                total if alpha is not None else total / np.float32(notes.layers + notes.keeps_own)
            )

        for piece, values in propagated(
            export, graph, lambda piece: piece.tables[EMBEDDING], smooth
        ):
            yield published(export, piece, values)
