"""The encoders that propagate by the graph's one normalised matrix."""

import torch
from torch import Tensor, nn

from shardwalk.models.gnn.dropout import DropoutRng
from shardwalk.models.gnn.model import DecoupledEncoder, EncoderSpec
from shardwalk.models.gnn.operations import spread, sum_over_hops
from shardwalk.models.gnn.propagators import Block
from shardwalk.parallel import Pool

_DECOUPLED_ALPHA = 0.15
_LABEL_DROPOUT = 0.5
# No node draws more than e to the power of twice this as much attention as another.
_ATTENTION_REACH = 2


def with_residual(
    h: Tensor, gate: Tensor | None, hops: list[Block], alpha: float, pool: Pool
) -> Tensor:
    z = h
    for hop in reversed(hops):
        if gate is None:
            z = spread(z, hop, pool)
        else:
            z = spread(z * gate[: len(z)], hop, pool) / spread(gate[: len(z)], hop, pool).clamp_min(
                1e-20
            )
        z = torch.lerp(z, h[: len(z)], alpha)
    return z


class LightGcn(DecoupledEncoder):
    """The mean of a node's own input and of each round of its neighbours'."""

    def __init__(self, shape: EncoderSpec) -> None:
        super().__init__()
        self._alpha = shape.config.res_alpha

    def smooth(
        self, h: Tensor, gate: Tensor | None, hops: list[Block], keeps_own: bool, pool: Pool
    ) -> Tensor:
        if self._alpha is not None:
            return with_residual(h, None, hops, self._alpha, pool)
        if keeps_own:
            return sum_over_hops(h, hops, pool) / (len(hops) + 1)
        return spread(sum_over_hops(h, hops[1:], pool), hops[0], pool) / len(hops)


class DecoupledGcn(DecoupledEncoder):
    """A neural layer on each node by itself, and then rounds that keep a share of its output."""

    def __init__(self, shape: EncoderSpec) -> None:
        super().__init__()
        config = shape.config
        self.linear = nn.Linear(config.embed_size, config.embed_size, bias=False)
        self._alpha = _DECOUPLED_ALPHA if config.res_alpha is None else config.res_alpha
        self._classifies = shape.classes > 0

    def before(self, x: Tensor, noise: DropoutRng | None) -> tuple[Tensor, Tensor | None]:
        hidden = x.relu()
        if noise and self._classifies:
            hidden = (
                hidden * (noise.lots(len(x), x.shape[1], 1) > _LABEL_DROPOUT) / (1 - _LABEL_DROPOUT)
            )
        return self.linear(hidden) + (0 if self._classifies else x), None

    def smooth(
        self, h: Tensor, gate: Tensor | None, hops: list[Block], keeps_own: bool, pool: Pool
    ) -> Tensor:
        return with_residual(h, gate, hops, self._alpha, pool)


class DecoupledGat(DecoupledGcn):
    """A node's neighbours share its attention by a softmax over a score that each has of its own.

    GAT also adds a term for the attending node. But for its LeakyReLU, that cancels in the softmax,
    and without it no value is needed for each edge.
    """

    def __init__(self, shape: EncoderSpec) -> None:
        super().__init__(shape)
        self.score = nn.Parameter(torch.zeros(shape.config.embed_size, 1))

    def before(self, x: Tensor, noise: DropoutRng | None) -> tuple[Tensor, Tensor | None]:
        h, _ = super().before(x, noise)
        return h, (_ATTENTION_REACH * (h @ self.score).tanh()).exp()
