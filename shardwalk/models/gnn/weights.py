"""A network's dense weights as rows of the job's table, where Adam moves them like any others."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from shardwalk.arrays import Floats
from shardwalk.formats.summary import digest
from shardwalk.ids import Ids
from shardwalk.models.gnn.model import EmbeddingModel

Result = TypeVar("Result")
# A weight is this share of its stored value. Adam's steps have one size, which suits a node's row
# and would be too large for a weight that every node depends on. A classifier starts from nothing
# and has few steps, so it takes larger ones. Both are part of the checkpoint format.
_SCALE, _CLASSIFIER_SCALE = 0.05, 0.25


@dataclass(frozen=True)
class WeightSlice:
    """One parameter, which starts on a row of its own."""

    name: str
    shape: tuple[int, ...]
    rows: range


class Weights:
    def __init__(self, network: EmbeddingModel, columns: int) -> None:
        self._network, self._columns = network, columns
        self._scale = _CLASSIFIER_SCALE if network.classifier else _SCALE
        self.blocks: list[WeightSlice] = []
        self.count = 0
        for name, parameter in network.named_parameters():
            rows = range(self.count, self.count + math.ceil(parameter.numel() / columns))
            self.blocks.append(WeightSlice(name, tuple(parameter.shape), rows))
            self.count = rows.stop

    @property
    def ids(self) -> Ids:
        return Ids.of(
            f"{block.name}{list(block.shape)}#{row}"
            for block in self.blocks
            for row in range(len(block.rows))
        )

    @property
    def digest(self) -> str:
        return digest([(block.name, block.shape) for block in self.blocks])

    def first_rows(self) -> Floats:
        rows = torch.zeros(self.count, self._columns)
        for block, parameter in zip(self.blocks, self._network.parameters(), strict=True):
            self._view(rows, block).copy_(parameter.detach() / self._scale)
        return rows.numpy()

    def using(self, rows: Tensor, work: Callable[[], Result]) -> Result:
        """Gradients of what `work` does with the network flow to `rows`."""
        if not self.blocks:
            return work()
        pieces = torch.split(rows * self._scale, [len(block.rows) for block in self.blocks])
        lent = {
            block.name: piece.flatten()[: math.prod(block.shape)].view(block.shape)
            for block, piece in zip(self.blocks, pieces, strict=True)
        }
        for name, parameter in self._network.named_parameters():
            lent[name] = lent[name] if parameter.requires_grad else lent[name].detach()
        return torch.func.functional_call(self._network, lent, (work,))

    @staticmethod
    def _view(rows: Tensor, block: WeightSlice) -> Tensor:
        return (
            rows[block.rows.start : block.rows.stop]
            .flatten()[: math.prod(block.shape)]
            .view(block.shape)
        )
