"""The encoders that have a neural layer for each relation at each depth."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardwalk.models.gnn.model import EncoderSpec
from shardwalk.models.gnn.neighbours import Layer, Neighbours

_ALPHA = 0.3
_HEADS = 4


def passing_through(dim: int) -> nn.Linear:
    """It starts as the identity, so that an untrained model already smooths over the graph."""
    linear = nn.Linear(dim, dim, bias=False)
    nn.init.eye_(linear.weight)
    return linear


class MeanConv(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.linear = passing_through(dim)

    def forward(self, x: Tensor, around: Neighbours) -> Tensor:
        return self.linear(around.mean(x))


class GatConv(nn.Module):
    """Each head attends with its own share of the columns."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self._heads = _HEADS if dim % _HEADS == 0 else 1
        self.own, self.other = (nn.Linear(dim, self._heads, bias=False) for _ in range(2))
        self.linear = passing_through(dim)

    def forward(self, x: Tensor, around: Neighbours) -> Tensor:
        (nodes, fan_out), heads = around.neighbours.shape, self._heads
        others = (
            self.other(x).index_select(0, around.neighbours.flatten()).view(nodes, fan_out, heads)
        )
        scores = functional.leaky_relu(
            self.own(x.index_select(0, around.nodes))[:, None] + others, 0.2
        )
        is_real = around.weights[:, :, None] > 0
        attention = scores.masked_fill(~is_real, -1e9).softmax(dim=1) * is_real
        picks = (around.neighbours[:, None] * heads + torch.arange(heads)[:, None]).flatten(0, 1)
        weights = attention.transpose(1, 2).flatten(0, 1)
        summed = functional.embedding_bag(
            picks, x.reshape(len(x) * heads, -1), per_sample_weights=weights, mode="sum"
        )
        return self.linear(summed.view(nodes, x.shape[1]))


class GinConv(nn.Module):
    """An MLP over the node and the sum of as many neighbours as it has, up to the fan-out."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.epsilon = nn.Parameter(torch.zeros(()))
        self.mlp = nn.Sequential(
            nn.Linear(dim, 2 * dim, bias=False), nn.ReLU(), nn.Linear(2 * dim, dim, bias=False)
        )
        # relu(x) - relu(-x) is x, so the MLP starts as a plain scale.
        both_ways = torch.cat([torch.eye(dim), -torch.eye(dim)])
        with torch.no_grad():
            for parameter, first in zip(
                self.mlp.parameters(), (both_ways, both_ways.T / 4), strict=True
            ):
                parameter.copy_(first)

    def forward(self, x: Tensor, around: Neighbours) -> Tensor:
        counts = around.degrees.clamp(1, around.neighbours.shape[1])[:, None]
        return self.mlp(
            (1 + self.epsilon) * x.index_select(0, around.nodes) + counts * around.mean(x)
        )


class Layered(nn.Module):
    """Each layer sums its relations' outputs, and keeps `res_alpha` of the first input."""

    conv: type[nn.Module]

    def __init__(self, shape: EncoderSpec) -> None:
        super().__init__()
        dim, alpha = shape.config.embed_size, shape.config.res_alpha
        self._alpha = _ALPHA if alpha is None else alpha
        self.convs = nn.ModuleList(
            nn.ModuleList(self.conv(dim) for _ in shape.graph.directions)
            for _ in range(shape.layers)
        )

    def forward(self, x: Tensor, layers: Sequence[Layer]) -> Tensor:
        h = x
        for depth, layer in enumerate(layers):
            out = self.combine(depth, h, layer)
            if depth + 1 < len(layers):
                out = functional.leaky_relu(out, 0.5)
            own = x[: layer.size]
            h = torch.lerp(out, own if out.dim() == 2 else own[:, None], self._alpha)
        return h

    def combine(self, depth: int, h: Tensor, layer: Layer) -> Tensor:
        out = h.new_zeros(layer.size, h.shape[1])
        for around, output in self.outputs(depth, h, layer):
            out.index_add_(0, around.nodes, output)
        return out

    def outputs(self, depth: int, h: Tensor, layer: Layer) -> list[tuple[Neighbours, Tensor]]:
        convs: Any = self.convs[depth]
        return [
            (around, conv(h, around)) for conv, around in zip(convs, layer.relations, strict=True)
        ]


class GraphSage(Layered):
    conv = MeanConv

    def __init__(self, shape: EncoderSpec) -> None:
        super().__init__(shape)
        dim = shape.config.embed_size
        self.own = nn.ModuleList(nn.Linear(dim, dim, bias=False) for _ in range(shape.layers))
        for parameter in self.own.parameters():
            nn.init.zeros_(parameter)

    def combine(self, depth: int, h: Tensor, layer: Layer) -> Tensor:
        return super().combine(depth, h, layer) + self.own[depth](h[: layer.size])


class Gat(Layered):
    conv = GatConv


class Gin(Layered):
    conv = GinConv


class Gatne(Layered):
    """The last layer gives a vector for each relation, by attention over the relations' outputs."""

    conv = MeanConv

    def __init__(self, shape: EncoderSpec) -> None:
        super().__init__(shape)
        dim, views = shape.config.embed_size, len(shape.graph.relations)
        self.keys = nn.Linear(dim, dim // 4 + 1)
        self.queries = nn.Linear(dim // 4 + 1, views, bias=False)
        self.mixes = nn.Parameter(torch.eye(dim).repeat(views, 1, 1))

    def combine(self, depth: int, h: Tensor, layer: Layer) -> Tensor:
        if depth + 1 < len(self.convs):
            return super().combine(depth, h, layer)
        outputs = self.outputs(depth, h, layer)
        stacked = torch.stack(
            [
                h.new_zeros(layer.size, h.shape[1]).index_copy(0, one.nodes, out)
                for one, out in outputs
            ],
            dim=1,
        )
        has_it = torch.zeros(layer.size, len(outputs), 1, dtype=torch.bool)
        for number, (around, _) in enumerate(outputs):
            has_it[around.nodes, number] = True
        attention = (
            self.queries(self.keys(stacked).tanh()).masked_fill(~has_it, -1e9).softmax(dim=1)
        )
        return torch.einsum("nvd,vde->nve", attention.transpose(1, 2) @ stacked, self.mixes)
