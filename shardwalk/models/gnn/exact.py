"""Propagates exactly through the graph's store, one slice of columns at a time."""

import contextlib
import tempfile
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from shardwalk.arrays import Floats
from shardwalk.durable import writing_to
from shardwalk.events import Progress
from shardwalk.graph.client import GraphClient
from shardwalk.graph.spmm_buffers import most_columns
from shardwalk.models.gnn.normalisation import Normalisation
from shardwalk.parallel import chunks


def propagate_exactly(values: Floats, graph: GraphClient, normalisation: Normalisation) -> Floats:
    """Multiply a row for each node by the graph's normalised matrix."""
    factors, scales = normalisation.factors[:, None], list(normalisation.scales.values())
    sums = [
        graph.neighbour_sums(values[:, span.start : span.stop] * factors, scales)
        for span in chunks(0, values.shape[1], most_columns(len(values)))
    ]
    result = sums[0] if len(sums) == 1 else np.hstack(sums or [values])
    result *= factors
    return result


def by_columns(
    pieces: Iterable[Floats], nodes: int, columns: int, change: Callable[[Floats], Floats]
) -> Iterator[Floats]:
    """Apply `change` to each slice of a table's columns, and yield its rows in the same pieces.

    The table waits in temporary files, so that no process holds it.
    """
    slices, sizes = list(chunks(0, columns, most_columns(nodes))), []
    progress = Progress("Propagating")
    with contextlib.ExitStack() as stack:
        with writing_to(tempfile.gettempdir(), "TMPDIR"):
            files = [stack.enter_context(tempfile.TemporaryFile()) for _ in slices]
            for piece in pieces:
                sizes.append(len(piece))
                for span, file in zip(slices, files, strict=True):
                    file.write(piece[:, span.start : span.stop].tobytes())
            for span, file in zip(slices, files, strict=True):
                file.seek(0)
                values = change(np.fromfile(file, np.float32).reshape(-1, len(span)))
                file.seek(0)
                file.write(values.data)
                file.seek(0)
                del values
                progress.update(span.stop / columns, "")
        progress.end()
        for size in sizes:
            yield np.hstack(
                [
                    np.frombuffer(file.read(4 * size * len(span)), np.float32).reshape(
                        -1, len(span)
                    )
                    for span, file in zip(slices, files, strict=True)
                ]
            )
