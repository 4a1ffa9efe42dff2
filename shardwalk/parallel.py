"""Runs native calls on threads. Each call releases the GIL, and works on its own range."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Pool(ThreadPoolExecutor):
    """A thread pool that can map over a long stream of items in bounded memory."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.threads = threads

    def stream(self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Yields results in order. Only a few items run ahead, so Ctrl-C takes effect soon."""
        pending: deque[Future[Result]] = deque()
        try:
            for item in items:
                pending.append(self.submit(work, item))
                if len(pending) > 2 * self.threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        except Exception:
            # Running calls must end first, because the caller may free what they work on.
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
    """Returns one of `parts` nearly equal slices of range(total)."""
    return range(total * part // parts, total * (part + 1) // parts)


def as_slice(rows: range) -> slice:
    return slice(rows.start, rows.stop)
