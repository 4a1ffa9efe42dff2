"""deepwalk, node2vec and metapath2vec: skip-gram over walks that differ only in their plan."""

from collections.abc import Iterator

import numpy as np

from shardwalk.arrays import Floats
from shardwalk.formats.embeddings import Vectors
from shardwalk.models.base import Model
from shardwalk.models.export import Export
from shardwalk.models.fold_in import neighbour_means
from shardwalk.models.skipgram.tables import INPUT, OUTPUT, VISITS, embeddings_of
from shardwalk.models.skipgram.trainer import SkipGramTrainer


def export_rows(export: Export) -> Iterator[Vectors]:
    for rows in export.checkpoint:
        values = embeddings_of(
            export.checkpoint.manifest.job.graph, rows.part.node_type, rows.tables
        )
        walked = np.flatnonzero(rows.tables[VISITS])
        yield Vectors(rows.part.node_type, rows.ids.take(walked), values[walked])
    if export.has_new_data:
        yield from _new_nodes(export)


def _new_nodes(export: Export) -> Iterator[Vectors]:
    """Each takes the mean of its neighbours' rows, moved from their type's centre to its own."""
    trained = export.checkpoint.manifest.job.graph
    firsts = {
        of_type.name: next(export.parts_of([of_type.name])).tables
        for of_type in trained.types
        if of_type.count
    }
    with export.graph() as graph:
        tables, is_new = export.placed(graph, [INPUT, OUTPUT, VISITS])
        is_new |= tables[VISITS][:, 0] == 0
        types = [of_type for of_type in graph.summary.types if of_type.name in firsts]
        for of_type in types:
            for name in (INPUT, OUTPUT):
                tables[name][of_type.first : of_type.rows.stop] -= firsts[of_type.name][name].mean(
                    axis=0
                )
        for of_type in types:
            places = np.flatnonzero(is_new[of_type.first : of_type.rows.stop])
            nodes, first = (places + of_type.first).astype(np.uint32), firsts[of_type.name]
            rows: dict[str, Floats] = {
                VISITS: np.full((len(nodes), 1), np.median(first[VISITS]), np.float32)
            }
            for name in (INPUT, OUTPUT):
                means, counts = neighbour_means(graph, tables[name], is_new, of_type.name, nodes)
                rows[name] = means + first[name].mean(axis=0)
            reached = counts > 0
            values = embeddings_of(trained, of_type.name, rows)[reached]
            yield Vectors(
                of_type.name,
                graph.ids_of(of_type.name).take(places[reached]),
                values,
                np.ones(len(values), bool),
            )


MODEL = Model(SkipGramTrainer, export_rows)
