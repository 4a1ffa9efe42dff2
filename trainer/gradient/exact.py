"""Exact propagation for infer, a slice of columns at a time, so that no process holds the table."""

import contextlib
import tempfile
from collections.abc import Iterator

import numpy as np

from graph_server.client import Graph
from graph_server.uploads import most_columns
from shardwalk_core.arrays import Floats
from shardwalk_core.checkpoint import Checkpoint, PartRows
from shardwalk_core.durable import writing_to
from shardwalk_core.errors import UserError
from shardwalk_core.events import Progress
from shardwalk_core.parallel import spans
from shardwalk_core.settings import differences
from trainer.gradient.normalisation import Normalisation
from trainer.gradient.tables import EMBEDDING


def layer_means(
    checkpoint: Checkpoint, graph: Graph, layers: int
) -> Iterator[tuple[PartRows, Floats]]:
    """Each part, with the mean over its nodes' layers."""
    trained = checkpoint.manifest.job
    if graph.fingerprint != trained.graph.fingerprint:
        changes = differences(
            graph.summary.contents(), trained.graph.contents(), "in the checkpoint"
        )
        cause = f"the graph is not the one that was trained: {changes or 'its settings differ'}"
        raise UserError(
            checkpoint.folder, cause, "Point the config at the same edges, or train again."
        )
    columns = next(table.columns for table in trained.layout.tables if table.name == EMBEDDING)
    slices = list(spans(0, columns, most_columns(graph.summary.nodes)))
    normalisation, progress = Normalisation.of(graph), Progress("Propagating")
    with contextlib.ExitStack() as stack:
        with writing_to(tempfile.gettempdir(), "TMPDIR"):
            files = [stack.enter_context(tempfile.TemporaryFile()) for _ in slices]
            for rows in checkpoint:
                for span, file in zip(slices, files, strict=True):
                    file.write(rows.tables[EMBEDDING][:, span.start : span.stop].tobytes())
            for span, file in zip(slices, files, strict=True):
                file.seek(0)
                values = np.fromfile(file, np.float32).reshape(-1, len(span))
                file.seek(0)
                file.write(_propagate(values, graph, normalisation, layers).data)
                file.seek(0)
                progress.update(span.stop / columns, "")
        progress.end()
        for rows in checkpoint:
            pieces = [
                np.frombuffer(file.read(4 * len(rows.ids) * len(span)), np.float32).reshape(
                    -1, len(span)
                )
                for span, file in zip(slices, files, strict=True)
            ]
            yield rows, np.hstack(pieces)


def _propagate(total: Floats, graph: Graph, normalisation: Normalisation, layers: int) -> Floats:
    factors, layer = normalisation.factors[:, None], total.copy()
    for _ in range(layers):
        layer *= factors
        layer = graph.neighbour_sums(layer, list(normalisation.scales.values()))
        layer *= factors
        total += layer
    total /= layers + 1
    return total
