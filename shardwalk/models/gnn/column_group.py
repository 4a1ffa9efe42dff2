"""Workers that split a table: by rows for what works on rows, and by columns for propagation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as distributed
from torch import Tensor

from shardwalk.arrays import Floats, RowArray
from shardwalk.parallel import even_split
from shardwalk.params.service import ParameterService
from shardwalk.rpc import params_pb2 as pb
from shardwalk.rpc.calls import Endpoint

# For each peer. It bounds the buffers, and the time for which one call blocks.
_CHUNK_VALUES = 1 << 21
Shapes = list[tuple[int, int]]


class ColumnGroup:
    """A team of one exchanges nothing. Every member must make the same calls in the same order."""

    def __init__(
        self, service: ParameterService | None, group: Any = None, halves: bool = False
    ) -> None:
        self.service, self._group = service, group
        self.rank: int = group.rank() if group else 0
        self.size: int = group.size() if group else 1
        self.param_servers: Sequence[Endpoint] = ()
        """The leader's way to every member's rows."""
        self._travels_as = torch.bfloat16 if halves else torch.float32

    def lead(self, lease: pb.Lease) -> None:
        """Has the others do this lease too."""
        if self.size > 1 and self.rank == 0:
            data = torch.frombuffer(bytearray(lease.SerializeToString()), dtype=torch.uint8)
            distributed.broadcast(torch.tensor([len(data)]), 0, self._group)
            distributed.broadcast(data, 0, self._group)

    def follow(self) -> pb.Lease:
        distributed.broadcast(size := torch.tensor([0]), 0, self._group)
        distributed.broadcast(data := torch.empty(int(size), dtype=torch.uint8), 0, self._group)
        return pb.Lease.FromString(data.numpy().tobytes())

    def add_up(self, values: Floats) -> None:
        """In place."""
        if self.size > 1 and values.size:
            distributed.all_reduce(torch.from_numpy(values), group=self._group)

    def meet(self) -> None:
        self.add_up(np.zeros(1, np.float32))

    def to_columns(self, own_rows: Tensor, runs: Sequence[range]) -> Tensor:
        """From all the columns of this member's run of rows, to its columns of all the rows."""
        if self.size == 1:
            return own_rows
        widths = self._widths(own_rows.shape[1])
        coming = [(len(run), widths[self.rank]) for run in runs]
        return torch.cat(_Exchange.apply(self, coming, *torch.split(own_rows, widths, dim=1)))  # type: ignore[no-untyped-call]

    def to_rows(self, own_columns: Tensor, wanted: Sequence[RowArray], columns: int) -> Tensor:
        """From this member's columns of all the rows, to all columns of the rows that it wants."""
        going = own_columns.index_select(
            0, torch.from_numpy(np.concatenate(wanted).astype(np.int64))
        )
        coming = [(len(wanted[self.rank]), width) for width in self._widths(columns)]
        pieces = _Exchange.apply(self, coming, *torch.split(going, [len(rows) for rows in wanted]))  # type: ignore[no-untyped-call]
        return torch.cat(pieces, dim=1)

    def exchange(self, going: Sequence[Tensor], coming: Shapes) -> tuple[Tensor, ...]:
        """Sends piece i to member i, and returns what each has sent to this one."""
        flat = [piece.reshape(-1) for piece in going]
        received = [torch.empty(shape) for shape in coming]
        longest = torch.tensor([max(map(len, flat))])
        distributed.all_reduce(longest, distributed.ReduceOp.MAX, self._group)
        for begin in range(0, int(longest), _CHUNK_VALUES):
            out, into = (
                [one.view(-1)[begin : begin + _CHUNK_VALUES] for one in side]
                for side in (flat, received)
            )
            sizes = [len(one) for one in into]
            buffer = torch.empty(sum(sizes), dtype=self._travels_as)
            distributed.all_to_all_single(
                buffer,
                torch.cat(out).to(self._travels_as),
                sizes,
                [len(one) for one in out],
                self._group,
            )
            for place, piece in zip(into, torch.split(buffer, sizes), strict=True):
                place.copy_(piece)
        return tuple(received)

    def _widths(self, columns: int) -> list[int]:
        return [len(even_split(columns, rank, self.size)) for rank in range(self.size)]


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, team: ColumnGroup, coming: Shapes, *going: Tensor
    ) -> tuple[Tensor, ...]:
        context.team, context.shapes = team, [tuple(piece.shape) for piece in going]
        return team.exchange(going, coming)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *context.team.exchange(gradients, context.shapes)
