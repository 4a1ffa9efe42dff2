"""Stores a model's dense weights as rows of the job's table, where Adam updates them like nodes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shardwalk.arrays import Floats
from shardwalk.formats.summary import digest
from shardwalk.ids import Ids
from shardwalk.models.gnn.model import EmbeddingModel
from shardwalk.models.work import DenseRows

# A weight is this share of its stored value. Adam's steps have one size, which suits a node's row
# and would be too large for a weight that every node depends on. A classifier starts from nothing
# and has few steps, so it takes larger ones. Both numbers are part of the checkpoint format.
_SCALE, _CLASSIFIER_SCALE = 0.05, 0.25


class Weights:
    """Copies between a model's parameters and rows. Each parameter starts on a row of its own."""

    def __init__(self, model: EmbeddingModel) -> None:
        self._parameters = dict(model.named_parameters())
        self._columns = model.spec.config.embed_size
        self._scale = _CLASSIFIER_SCALE if model.classifier else _SCALE
        self._rows: dict[str, range] = {}
        self.count = 0
        for name, parameter in self._parameters.items():
            first = self.count
            self.count += math.ceil(parameter.numel() / self._columns)
            self._rows[name] = range(first, self.count)
        self._trained = [name for name, one in self._parameters.items() if one.requires_grad]

    @property
    def ids(self) -> Ids:
        """The rows' ids in a checkpoint. They name the shape, so no other shape matches them."""
        return Ids.of(
            f"{name}{list(parameter.shape)}#{row}"
            for name, parameter in self._parameters.items()
            for row in range(len(self._rows[name]))
        )

    @property
    def digest(self) -> str:
        """A digest of the parameters' names and shapes."""
        return digest([(name, tuple(one.shape)) for name, one in self._parameters.items()])

    @property
    def trained(self) -> list[Tensor]:
        """The parameters that take gradients."""
        return [self._parameters[name] for name in self._trained]

    def placed_at(self, rows: range) -> DenseRows:
        """Describe the weights to the tables, given the rows that hold them."""
        matrices = [
            (rows[self._rows[name].start : self._rows[name].stop], parameter.shape[-1])
            for name, parameter in self._parameters.items()
            if parameter.dim() > 1
        ]
        return DenseRows(rows, tuple(matrices))

    def to_rows(self) -> Floats:
        """Return the parameters' present values as rows."""
        rows = torch.zeros(self.count, self._columns)
        for name, parameter in self._parameters.items():
            self._view(rows, name).copy_(parameter.detach() / self._scale)
        return rows.numpy()

    @torch.no_grad()
    def load(self, rows: Floats) -> None:
        """Set the parameters from rows."""
        values = torch.from_numpy(rows) * self._scale
        for name, parameter in self._parameters.items():
            parameter.copy_(self._view(values, name))

    def row_gradients(self, gradients: Sequence[Tensor]) -> Floats:
        """Turn the gradients of the `trained` parameters into gradients of the rows."""
        rows = torch.zeros(self.count, self._columns)
        for name, gradient in zip(self._trained, gradients, strict=True):
            self._view(rows, name).copy_(gradient)
        return rows.mul_(self._scale).numpy()

    def _view(self, rows: Tensor, name: str) -> Tensor:
        own, parameter = self._rows[name], self._parameters[name]
        return rows[own.start : own.stop].flatten()[: parameter.numel()].view(parameter.shape)
