"""The interface through which every reader hands its edges, nodes or cells to the rest."""

from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from shardwalk._native import EdgeBatch
from shardwalk.ids import Ids

Cells = Ids | NDArray[np.float32]
"""A column as text, in which a missing value is empty, or as a matrix if it holds vectors."""
LIST_MARK = "\x1f"
"""In Cells, this follows each item of a list from Parquet or JSON. native/cells.h has it too."""


class EdgeSource(Protocol):
    """A stream of one relation's edges that can be read again, and gives the same each time."""

    @property
    def size(self) -> int:
        """The size in any unit. It drives the progress bar and the estimates."""

    def batches(self) -> Iterator[tuple[int, Callable[[], EdgeBatch]]]:
        """Each batch's share of the size, and a call that makes it on any thread."""

    @property
    def weighted(self) -> bool: ...

    @property
    def timed(self) -> bool:
        """Whether each batch has a time for each edge, which is NaN where it is not known."""

    @property
    def left_out(self) -> int:
        """The rows of the last whole pass that had an empty id or a negative weight."""
