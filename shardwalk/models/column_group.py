"""The collective operations of workers that split a table between them (feature split).

Each member holds a range of the rows. For propagation they exchange these for a range of the
columns of all the rows, because propagation treats each column alone.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as distributed
from torch import Tensor

from shardwalk.arrays import Floats, RowArray
from shardwalk.cluster.ranks import PeerLost
from shardwalk.parallel import even_split

# The values that go to one peer at a time. It bounds the buffers, and how long one call blocks.
_CHUNK_VALUES = 1 << 21
Shapes = list[tuple[int, int]]


@contextlib.contextmanager
def reaching_peers() -> Iterator[None]:
    """Wrap calls of torch.distributed, which reports a lost peer as a plain RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        detail = str(error).partition("\n")[0][-200:]
        raise PeerLost(
            "feature split",
            f"another worker has ended, or cannot be reached ({detail})",
            "The same command resumes. If they never met, set GLOO_SOCKET_IFNAME to the "
            "network's interface.",
        ) from None


class ColumnGroup:
    """A torch process group. Every member must make the same calls in the same order.

    With no group there is one member, and nothing is exchanged.
    """

    def __init__(self, group: Any = None, in_bfloat16: bool = False) -> None:
        self._group = group
        self.rank: int = group.rank() if group else 0
        self.size: int = group.size() if group else 1
        self._wire_type = torch.bfloat16 if in_bfloat16 else torch.float32

    @reaching_peers()
    def broadcast(self, data: bytes = b"") -> bytes:
        """Return the data that member 0 passes."""
        distributed.broadcast(size := torch.tensor([len(data)]), 0, self._group)
        shared = bytearray(data or int(size))
        distributed.broadcast(torch.frombuffer(shared, dtype=torch.uint8), 0, self._group)
        return bytes(shared)

    @reaching_peers()
    def all_reduce(self, values: Floats) -> None:
        """Replace the values with their sum over all members."""
        if self.size > 1 and values.size:
            distributed.all_reduce(torch.from_numpy(values), group=self._group)

    def barrier(self) -> None:
        self.all_reduce(np.zeros(1, np.float32))

    def to_columns(self, own_rows: Tensor, row_counts: Sequence[int]) -> Tensor:
        """Exchange all columns of this member's rows for its columns of all the rows."""
        if self.size == 1:
            return own_rows
        widths = self._widths(own_rows.shape[1])
        coming = [(count, widths[self.rank]) for count in row_counts]
        return torch.cat(self._all_to_all(torch.split(own_rows, widths, dim=1), coming))

    def to_rows(self, own_columns: Tensor, wanted: Sequence[RowArray], columns: int) -> Tensor:
        """Exchange this member's columns of all the rows for all columns of `wanted[rank]`."""
        asked = torch.from_numpy(np.concatenate(wanted).astype(np.int64))
        going = torch.split(own_columns.index_select(0, asked), [len(rows) for rows in wanted])
        coming = [(len(wanted[self.rank]), width) for width in self._widths(columns)]
        return torch.cat(self._all_to_all(going, coming), dim=1)

    @reaching_peers()
    def exchange(self, going: Sequence[Tensor], coming: Shapes) -> tuple[Tensor, ...]:
        """Send piece i to member i, and return what each has sent. It records no gradient."""
        flat = [piece.reshape(-1) for piece in going]
        received = [torch.empty(shape) for shape in coming]
        longest = torch.tensor([max(map(len, flat))])
        distributed.all_reduce(longest, distributed.ReduceOp.MAX, self._group)
        for begin in range(0, int(longest), _CHUNK_VALUES):
            out = [piece[begin : begin + _CHUNK_VALUES] for piece in flat]
            into = [piece.view(-1)[begin : begin + _CHUNK_VALUES] for piece in received]
            sizes = [len(piece) for piece in into]
            buffer = torch.empty(sum(sizes), dtype=self._wire_type)
            sent = torch.cat(out).to(self._wire_type)
            distributed.all_to_all_single(buffer, sent, sizes, list(map(len, out)), self._group)
            for place, piece in zip(into, torch.split(buffer, sizes), strict=True):
                place.copy_(piece)
        return tuple(received)

    def _all_to_all(self, going: Sequence[Tensor], coming: Shapes) -> tuple[Tensor, ...]:
        return _AllToAll.apply(self, coming, *going)  # type: ignore[no-untyped-call]

    def _widths(self, columns: int) -> list[int]:
        return [len(even_split(columns, rank, self.size)) for rank in range(self.size)]


class _AllToAll(torch.autograd.Function):
    """`ColumnGroup.exchange` for autograd. Gradients travel back the way that the values came."""

    @staticmethod
    def forward(
        context: Any, group: ColumnGroup, coming: Shapes, *going: Tensor
    ) -> tuple[Tensor, ...]:
        context.group, context.shapes = group, [tuple(piece.shape) for piece in going]
        return group.exchange(going, coming)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *context.group.exchange(gradients, context.shapes)
