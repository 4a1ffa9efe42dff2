"""Turns a skip-gram checkpoint into vectors, and folds in the nodes that training never saw."""

from collections.abc import Iterator

import numpy as np

from shardwalk.arrays import Floats
from shardwalk.formats.checkpoint import Part
from shardwalk.formats.embeddings import Vectors
from shardwalk.models.export import Export
from shardwalk.models.fold_in import neighbour_means
from shardwalk.models.skipgram.tables import INPUT, OUTPUT, VISITS, embeddings_of
from shardwalk.parallel import Pool


def export_vectors(export: Export) -> Iterator[Vectors]:
    """Yield the vectors of the nodes that walks reached, and then those of any new nodes."""
    trained = export.checkpoint.manifest.job.graph

    def vectors_in(part: Part) -> Vectors:
        rows = export.checkpoint.read(part)
        values = embeddings_of(trained, part.node_type, rows.tables)
        if len(walked := np.flatnonzero(rows.tables[VISITS])) == len(values):
            return Vectors(part.node_type, rows.ids, values)
        return Vectors(part.node_type, rows.ids.take(walked), values[walked])

    with Pool(1) as ahead:
        yield from ahead.stream(vectors_in, export.checkpoint.manifest.parts)
    if export.has_new_data or export.open_whole_graph:
        yield from _new_nodes(export)


def _new_nodes(export: Export) -> Iterator[Vectors]:
    """Give each new node its neighbours' mean row, moved from their type's centre to its own."""
    trained = export.checkpoint.manifest.job.graph
    # Rows are in hash order, so a type's first part is a random sample of it.
    samples = {
        one.name: next(export.parts_of([one.name])).tables for one in trained.types if one.count
    }
    with export.graph() as graph:
        tables, is_new = export.placed(graph, [INPUT, OUTPUT, VISITS])
        is_new |= tables[VISITS][:, 0] == 0
        types = [of_type for of_type in graph.summary.types if of_type.name in samples]
        for of_type in types:
            for name in (INPUT, OUTPUT):
                centre = samples[of_type.name][name].mean(axis=0)
                tables[name][of_type.first : of_type.rows.stop] -= centre
        for of_type in types:
            places = np.flatnonzero(is_new[of_type.first : of_type.rows.stop])
            nodes, sample = (places + of_type.first).astype(np.uint32), samples[of_type.name]
            rows: dict[str, Floats] = {
                VISITS: np.full((len(nodes), 1), np.median(sample[VISITS]), np.float32)
            }
            for name in (INPUT, OUTPUT):
                means, counts = neighbour_means(graph, tables[name], is_new, of_type.name, nodes)
                rows[name] = means + sample[name].mean(axis=0)
            values = embeddings_of(trained, of_type.name, rows)[counts > 0]
            ids = graph.ids_of(of_type.name).take(places[counts > 0])
            yield Vectors(of_type.name, ids, values, np.ones(len(values), bool))
