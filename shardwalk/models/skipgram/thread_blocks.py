"""Keeps a worker's threads on different rows of a small table.

Hogwild threads that write the same cache lines can be slower together than one alone. So each
partition is cut again into blocks, and in each round the threads take different blocks.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from shardwalk.arrays import aligned_zeros
from shardwalk.models.work import TablePartition
from shardwalk.parallel import Pool

Result = TypeVar("Result")


@contextlib.contextmanager
def split_for_threads(partition: TablePartition, blocks: int) -> Iterator[list[TablePartition]]:
    """Cut a partition into finer ones, and copy their changes back at the end."""
    if blocks == 1:
        yield [partition]
        return
    # Rows that lie a power of two apart would use only part of each cache, so they are copied.
    views = [partition.rows[block::blocks] for block in range(blocks)]
    copies = [aligned_zeros(*view.shape) for view in views]
    for view, copy in zip(views, copies, strict=True):
        copy[...] = view
    yield [
        TablePartition(partition.number + partition.count * block, partition.count * blocks, copy)
        for block, copy in enumerate(copies)
    ]
    for view, copy in zip(views, copies, strict=True):
        view[...] = copy


def run_round(blocks: Iterable[Iterable[Callable[[], Result]]], pool: Pool) -> list[Result]:
    """Run each block's tasks. A thread starts with its own block, and then helps with others."""
    queues = [deque(tasks) for tasks in blocks]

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
