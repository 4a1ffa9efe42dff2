"""The encoders that propagate by the graph's one normalised matrix."""

import torch
from torch import Tensor, nn

from shardwalk.models.gnn.blocks import Block
from shardwalk.models.gnn.dropout import DropoutRng
from shardwalk.models.gnn.encoders.base import DecoupledEncoder, EncoderSpec
from shardwalk.models.gnn.operations import spmm, sum_over_layers
from shardwalk.parallel import Pool

_DECOUPLED_ALPHA = 0.15
_LABEL_DROPOUT = 0.5
# Attention logits are limited to ±2, so two weights differ by at most a factor of e⁴.
_MAX_LOGIT = 2


def with_residual(
    h: Tensor, attention: Tensor | None, blocks: list[Block], alpha: float, pool: Pool
) -> Tensor:
    """Propagate as APPNP does: after each layer, a node takes back `alpha` of its row of `h`."""
    z = h
    for block in reversed(blocks):
        if attention is None:
            z = spmm(z, block, pool)
        else:
            weights = attention[: len(z)]
            z = spmm(z * weights, block, pool) / spmm(weights, block, pool).clamp_min(1e-20)
        z = torch.lerp(z, h[: len(z)], alpha)
    return z


class LightGcn(DecoupledEncoder):
    """A node's vector is the mean of its own input and of each layer's sum over its neighbours."""

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec)
        self._alpha, self._keeps_own, self._pool = spec.config.res_alpha, spec.keeps_own, spec.pool

    def propagate(self, h: Tensor, attention: Tensor | None, blocks: list[Block]) -> Tensor:
        pool = self._pool
        if self._alpha is not None:
            return with_residual(h, None, blocks, self._alpha, pool)
        if self._keeps_own:
            return sum_over_layers(h, blocks, pool) / (len(blocks) + 1)
        return spmm(sum_over_layers(h, blocks[1:], pool), blocks[0], pool) / len(blocks)


class DecoupledGcn(DecoupledEncoder):
    """Applies one neural layer to each node alone, and then propagates with a residual."""

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec)
        config = spec.config
        self.linear = nn.Linear(config.embed_size, config.embed_size, bias=False)
        self._alpha = _DECOUPLED_ALPHA if config.res_alpha is None else config.res_alpha
        self._classifies, self._pool = spec.classes > 0, spec.pool

    def transform(self, x: Tensor, dropout: DropoutRng | None) -> tuple[Tensor, Tensor | None]:
        hidden = x.relu()
        if dropout and self._classifies:
            kept = dropout.uniform(len(x), x.shape[1], stream=1) > _LABEL_DROPOUT
            hidden = hidden * kept / (1 - _LABEL_DROPOUT)
        return self.linear(hidden) + (0 if self._classifies else x), None

    def propagate(self, h: Tensor, attention: Tensor | None, blocks: list[Block]) -> Tensor:
        return with_residual(h, attention, blocks, self._alpha, self._pool)


class DecoupledGat(DecoupledGcn):
    """Weighs a node's neighbours by a softmax over a score that depends on the neighbour alone.

    GAT's score also has a term for the attending node. Were it not for GAT's LeakyReLU, that term
    would cancel in the softmax. Without it, no value has to be kept for each edge.
    """

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec)
        self.score = nn.Parameter(torch.zeros(spec.config.embed_size, 1))

    def transform(self, x: Tensor, dropout: DropoutRng | None) -> tuple[Tensor, Tensor | None]:
        h, _ = super().transform(x, dropout)
        return h, (_MAX_LOGIT * (h @ self.score).tanh()).exp()
