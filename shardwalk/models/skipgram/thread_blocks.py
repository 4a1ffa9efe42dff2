"""Keeps a worker's threads on different rows of a small table.

Threads that write the same cache lines can be slower together than one alone. So a bucket is cut
again into lanes, and in each round the threads take different input and output lanes.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from shardwalk.arrays import Floats, aligned_zeros
from shardwalk.models.skipgram.partition_buffer import LoadedPartition
from shardwalk.parallel import Pool

Result = TypeVar("Result")


@dataclass(frozen=True)
class ThreadBlock:
    """Partition `number` of `count`."""

    number: int
    count: int
    rows: Floats


@contextlib.contextmanager
def split_for_threads(held: LoadedPartition, lanes: int) -> Iterator[list[ThreadBlock]]:
    first, count = held.partition.first_row, held.partition.partitions
    if lanes == 1:
        yield [ThreadBlock(first, count, held.rows)]
        return
    # Rows that lie a power of two apart would use only part of each cache, so they are copied.
    views = [held.rows[lane::lanes] for lane in range(lanes)]
    copies = [aligned_zeros(*view.shape) for view in views]
    for view, copy in zip(views, copies, strict=True):
        copy[...] = view
    yield [
        ThreadBlock(first + count * lane, count * lanes, copy) for lane, copy in enumerate(copies)
    ]
    for view, copy in zip(views, copies, strict=True):
        view[...] = copy


def run_round(lanes: Iterable[Iterable[Callable[[], Result]]], pool: Pool) -> list[Result]:
    """Each thread does the tasks of a lane of its own, and then helps with the others."""
    queues = [deque(tasks) for tasks in lanes]

    def drain(thread: int) -> list[Result]:
        results = []
        for offset in range(len(queues)):
            queue = queues[(thread + offset) % len(queues)]
            while True:
                try:
                    task = queue.popleft()
                except IndexError:
                    break
                results.append(task())
        return results

    return [result for results in pool.stream(drain, range(pool.threads)) for result in results]
