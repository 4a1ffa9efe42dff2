"""Turns a gradient model's checkpoint into vectors, also for nodes that it never saw."""

from collections.abc import Callable, Iterator

import numpy as np

from shardwalk.arrays import Floats
from shardwalk.errors import UserError
from shardwalk.formats.embeddings import Vectors
from shardwalk.graph.client import GraphClient
from shardwalk.ids import Ids
from shardwalk.models.export import Export, ExportChunk
from shardwalk.models.gnn.exact import by_columns
from shardwalk.models.gnn.schedule import TrainState
from shardwalk.models.gnn.tables import EMBEDDING
from shardwalk.models.gnn.validation import with_length_power
from shardwalk.models.warm_start import KEPT

# With fewer of the trained edges than this, the old nodes' vectors would be spoilt.
_MIN_EDGE_SHARE = 0.8


def notes_of(export: Export) -> TrainState:
    return TrainState.decode(export.checkpoint.manifest.position.notes)


def tables_of(export: Export) -> list[str]:
    return [EMBEDDING, *([KEPT] if export.config.freeze else [])]


def check_graph(export: Export, graph: GraphClient) -> None:
    """It may have grown since training, but must be the same kind of graph."""
    now, then = graph.summary, export.checkpoint.manifest.job.graph
    if [one.name for one in now.directions] != [one.name for one in then.directions]:
        cause = f"it had the relations {', '.join(one.name for one in then.directions)}"
    elif now.edges < _MIN_EDGE_SHARE * then.edges:
        cause = f"it had {then.edges:,} edges, and this has {now.edges:,}"
    elif then.features and not now.features:
        cause = "it had features"
    elif (
        then.features
        and now.features
        and (
            odd := [
                name
                for name, one in then.features.types.items()
                if name in now.features.types
                and one.means
                and len(now.features.types[name].means) not in (0, len(one.means))
            ]
        )
    ):
        cause = f"its {odd[0]} nodes had {len(then.features.types[odd[0]].means)} dense features"
    else:
        return
    remedy = (
        "Keep the config's files and settings, and name new files with --new_edges and --new_nodes."
    )
    raise UserError(
        export.checkpoint.folder, f"the graph is not the one that was trained: {cause}", remedy
    )


def smoothed(
    export: Export,
    graph: GraphClient,
    before: Callable[[ExportChunk], Floats],
    smooth: Callable[[Floats], Floats],
) -> Iterator[tuple[ExportChunk, Floats]]:
    """`before` has each run of rows, and then `smooth` each slice of columns."""
    inputs = map(before, export.pieces(graph, tables_of(export)))
    outputs = by_columns(inputs, graph.summary.nodes, export.config.embed_size, smooth)
    for values, piece in zip(outputs, export.pieces(graph, tables_of(export)), strict=True):
        yield piece, values


def published(
    export: Export,
    piece: ExportChunk,
    values: Floats,
    labels: Ids | None = None,
    relation: str = "",
) -> Vectors:
    """A new node that nothing known leads to has only zeros, and is left out."""
    values = with_length_power(values, notes_of(export).length_power)
    if piece.node_type in export.config.freeze:
        frozen = piece.tables[KEPT][:, 0] > 0
        values[frozen] = piece.tables[EMBEDDING][frozen]
    if not piece.is_new.any():
        return Vectors(piece.node_type, piece.ids, values, None, labels, relation)
    kept = np.flatnonzero(~piece.is_new | values.any(axis=1))
    return Vectors(
        piece.node_type,
        piece.ids.take(kept),
        values[kept],
        piece.is_new[kept],
        labels and labels.take(kept),
        relation,
    )
