"""Dense arithmetic on the job's own threads.

BLAS would start threads of its own beside them, and its results would depend on their number.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import Floats, aligned_zeros, lengths
from shardwalk.machine import instruction_set
from shardwalk.parallel import Pool, as_slice, chunks

Item = TypeVar("Item")
Result = TypeVar("Result")

# Handing a task to a thread takes about as long as passing over a tenth of this many values.
_VALUES_PER_TASK = 1 << 19


def in_parallel(
    pool: Pool, work: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Yield the results in order. A lone task runs on the caller's thread."""
    tasks = list(items)
    return map(work, tasks) if len(tasks) == 1 or pool.threads == 1 else pool.stream(work, tasks)


def by_rows(pool: Pool, table: Floats, work: Callable[[slice], Result]) -> list[Result]:
    """Call `work` on slices of the table's rows. The slices do not depend on the threads."""
    step = max(1, _VALUES_PER_TASK // table.shape[1])
    return list(in_parallel(pool, work, map(as_slice, chunks(0, len(table), step))))


def empty_like(table: Floats) -> Floats:
    return aligned_zeros(len(table), table.shape[1], np.empty)


def product(left: Floats, right: Floats, out: Floats | None = None) -> Floats:
    """Return `left @ right` on this thread. The columns of `right` must be padded."""
    out = aligned_zeros(len(left), right.shape[1], np.empty) if out is None else out
    is_transposed = left.shape[1] > 1 and left.strides[1] != left.itemsize
    _native.multiply_dense(
        left.T if is_transposed else left, is_transposed, right, out, instruction_set()
    )
    return out


def normalise(pool: Pool, table: Floats) -> Floats:
    """Scale each row to length 1 in place, and return the factors. A row of zeros gets 0."""
    scales, kernels = np.empty(len(table), np.float32), instruction_set()
    by_rows(pool, table, lambda at: _native.normalise(table[at], scales[at], kernels))
    return scales


def gram(
    pool: Pool, vectors: Floats, weights: Floats | None = None, others: Floats | None = None
) -> NDArray[np.float64]:
    """Return the weighted sum of each row's outer product with itself, or with that of `others`."""

    def of_rows(at: slice) -> Floats:
        rows = (vectors if others is None else others)[at]
        return product(vectors[at].T, rows if weights is None else rows * weights[at, None])

    total = np.zeros((vectors.shape[1],) * 2)
    for part in by_rows(pool, vectors, of_rows):
        total += part
    return total


def transform(pool: Pool, vectors: Floats, matrix: Floats, out: Floats) -> None:
    """Write `vectors @ matrix` to `out`, which must not overlap them."""
    by_rows(pool, vectors, lambda at: product(vectors[at], matrix, out[at]))


def typical_length(table: Floats) -> float:
    """Return the median length of the rows that are not zeros, or 1 if there are none."""
    found = lengths(table)
    return float(np.median(found[found > 0])) if found.any() else 1.0
