"""The interface through which every reader hands its edges or nodes to a load."""

from collections.abc import Callable, Iterator
from typing import Generic, Protocol, TypeVar

from shardwalk._native import EdgeBatch, NodeBatch

Batch = TypeVar("Batch", EdgeBatch, NodeBatch, covariant=True)


class Source(Protocol, Generic[Batch]):
    """A stream of batches that can be read again, and gives the same each time."""

    @property
    def size(self) -> int:
        """The size in any unit. It drives the progress bar and the estimates."""

    def batches(self) -> Iterator[tuple[int, Callable[[], Batch]]]:
        """Each batch's share of the size, and a call that makes it on any thread."""


class EdgeSource(Source[EdgeBatch], Protocol):
    """A source of one relation's edges."""

    @property
    def weighted(self) -> bool: ...

    @property
    def timed(self) -> bool:
        """Whether each batch has a time for each edge, which is NaN where it is not known."""

    @property
    def left_out(self) -> int:
        """The rows of the last whole pass that had an empty id or a negative weight."""
