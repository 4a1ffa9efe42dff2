"""The interface through which every reader hands its edges, nodes or cells to the rest."""

from collections.abc import Callable, Iterator
from typing import Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardwalk._native import EdgeBatch, NodeBatch
from shardwalk.ids import Ids

Cells = Ids | NDArray[np.float32]
"""A column as text, in which a missing value is empty, or as a matrix if it holds vectors."""
LIST_MARK = "\x1f"
"""In Cells, this follows each item of a list from Parquet or JSON. native/cells.h has it too."""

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
