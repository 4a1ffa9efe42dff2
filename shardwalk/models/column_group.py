"""The exchanges of workers that split a gradient model's table between them (feature split).

Each member holds a range of the rows. For propagation they exchange these for a range of the
columns of all the rows, because propagation treats each column alone.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwalk.arrays import RowArray
from shardwalk.parallel import even_split
from shardwalk.params.group import Group

Shapes = list[tuple[int, int]]


class ColumnGroup:
    """A model's view of a `Group`, in tensors and with gradients. It outlasts changes of group."""

    def __init__(self) -> None:
        self.members = Group()

    @property
    def rank(self) -> int:
        return self.members.rank

    @property
    def size(self) -> int:
        return self.members.size

    def to_columns(self, own_rows: Tensor, row_counts: Sequence[int]) -> Tensor:
        """Exchange all columns of this member's rows for its columns of all the rows."""
        if self.size == 1:
            return own_rows
        widths = self._widths(own_rows.shape[1])
        coming = [(count, widths[self.rank]) for count in row_counts]
        going = torch.split(own_rows, widths, dim=1)
        return torch.cat(self._all_to_all(going, coming, sum(row_counts) * sum(widths)))

    def to_rows(self, own_columns: Tensor, wanted: Sequence[RowArray], columns: int) -> Tensor:
        """Exchange this member's columns of all the rows for all columns of `wanted[rank]`."""
        asked = torch.from_numpy(np.concatenate(wanted).astype(np.int64))
        going = torch.split(own_columns.index_select(0, asked), [len(rows) for rows in wanted])
        coming = [(len(wanted[self.rank]), width) for width in self._widths(columns)]
        return torch.cat(self._all_to_all(going, coming, len(asked) * columns), dim=1)

    def _all_to_all(self, going: Sequence[Tensor], coming: Shapes, values: int) -> list[Tensor]:
        """`values` counts what all the members send."""
        apply: Any = _AllToAll.apply
        return list(apply(self.members, 4 * values // self.size, coming, *going))

    def _widths(self, columns: int) -> list[int]:
        return [len(even_split(columns, rank, self.size)) for rank in range(self.size)]


class _AllToAll(torch.autograd.Function):
    """Sends piece i to member i. Gradients travel back the way that the values came."""

    @staticmethod
    def forward(
        context: Any, group: Group, size: int, coming: Shapes, *going: Tensor
    ) -> tuple[Tensor, ...]:
        context.way_back = group, size, [tuple(piece.shape) for piece in going]
        return _exchange(group, size, coming, going)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        group, size, shapes = context.way_back
        return None, None, None, *_exchange(group, size, shapes, gradients)


def _exchange(
    group: Group, size: int, coming: Shapes, going: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    received = [np.empty(shape, np.float32) for shape in coming]
    sent = [[piece.detach().contiguous().numpy()] for piece in going]
    group.exchange(sent, [[one] for one in received], size, group.encoding)
    return tuple(map(torch.from_numpy, received))
