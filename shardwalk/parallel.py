"""Threads for native calls, which release the GIL and work on one range each."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Pool(ThreadPoolExecutor):
    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.threads = threads

    def stream(self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Results in order. Only a few run ahead, so memory is bounded and Ctrl-C is prompt."""
        pending: deque[Future[Result]] = deque()
        try:
            for item in items:
                pending.append(self.submit(work, item))
                if len(pending) > 2 * self.threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        except Exception:
            # The caller may free or reuse what the running calls work on.
            wait([future for future in pending if not future.cancel()])
            raise
        finally:
            for future in pending:
                future.cancel()

    def each(self, work: Callable[[Item], object], items: Iterable[Item]) -> None:
        for _ in self.stream(work, items):
            pass


def chunks(begin: int, end: int, step: int) -> Iterator[range]:
    return (range(first, min(first + step, end)) for first in range(begin, end, step))


def even_split(total: int, part: int, parts: int) -> range:
    """One of `parts` nearly equal runs of range(total)."""
    return range(total * part // parts, total * (part + 1) // parts)
