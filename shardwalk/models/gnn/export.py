"""The steps of exporting a gradient model that need no torch."""

from collections.abc import Callable, Iterator

import numpy as np

from shardwalk.arrays import Floats
from shardwalk.errors import UserError
from shardwalk.formats.embeddings import Vectors
from shardwalk.formats.summary import GraphSummary
from shardwalk.graph.client import GraphClient
from shardwalk.ids import Ids
from shardwalk.models.export import Export, ExportChunk
from shardwalk.models.gnn.exact import by_columns
from shardwalk.models.gnn.schedule import TrainState
from shardwalk.models.gnn.tables import EMBEDDING
from shardwalk.models.gnn.validation import with_length_power
from shardwalk.models.warm_start import KEPT

# With a smaller share of the trained edges than this, the old nodes' vectors would be spoilt.
_MIN_EDGE_SHARE = 0.8


def state_of(export: Export) -> TrainState:
    return TrainState.decode(export.checkpoint.manifest.position.notes)


def tables_of(export: Export) -> list[str]:
    """Name the tables that an export reads."""
    return [EMBEDDING, *([KEPT] if export.config.freeze else [])]


def check_graph(export: Export, graph: GraphClient) -> None:
    """Refuse a graph that is not the trained one. It may have grown since."""
    if cause := _mismatch(graph.summary, export.checkpoint.manifest.job.graph):
        raise UserError(
            export.checkpoint.folder,
            f"the graph is not the one that was trained: {cause}",
            "Keep the config's files and settings, and name new files with --new_edges and "
            "--new_nodes.",
        )


def _mismatch(now: GraphSummary, then: GraphSummary) -> str | None:
    if [one.name for one in now.directions] != [one.name for one in then.directions]:
        return f"it had the relations {', '.join(one.name for one in then.directions)}"
    if now.edges < _MIN_EDGE_SHARE * then.edges:
        return f"it had {then.edges:,} edges, and this has {now.edges:,}"
    if not then.features:
        return None
    if not now.features:
        return "it had features"
    for name, trained in then.features.types.items():
        width = len(now.features.types[name].means) if name in now.features.types else 0
        if trained.means and width not in (0, len(trained.means)):
            return f"its {name} nodes had {len(trained.means)} dense features"
    return None


def propagated(
    export: Export,
    graph: GraphClient,
    transform: Callable[[ExportChunk], Floats],
    propagate: Callable[[Floats], Floats],
) -> Iterator[tuple[ExportChunk, Floats]]:
    """Apply `transform` to each chunk of rows, and then `propagate` to each slice of columns."""
    inputs = map(transform, export.chunks(graph, tables_of(export)))
    outputs = by_columns(inputs, graph.summary.nodes, export.config.embed_size, propagate)
    for values, chunk in zip(outputs, export.chunks(graph, tables_of(export)), strict=True):
        yield chunk, values


def published(
    export: Export,
    chunk: ExportChunk,
    values: Floats,
    labels: Ids | None = None,
    relation: str = "",
) -> Vectors:
    """Finish a chunk's vectors. A new node that got only zeros is left out."""
    values = with_length_power(values, state_of(export).length_power)
    if chunk.node_type in export.config.freeze:
        frozen = chunk.tables[KEPT][:, 0] > 0
        values[frozen] = chunk.tables[EMBEDDING][frozen]
    if not chunk.is_new.any():
        return Vectors(chunk.node_type, chunk.ids, values, None, labels, relation)
    kept = np.flatnonzero(~chunk.is_new | values.any(axis=1))
    ids, labels = chunk.ids.take(kept), labels and labels.take(kept)
    return Vectors(chunk.node_type, ids, values[kept], chunk.is_new[kept], labels, relation)
