"""The encoders that have a neural layer for each relation at each depth."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardwalk.models.gnn.encoders.base import Encoder, EncoderSpec
from shardwalk.models.gnn.neighbours import Layer, Neighbours

_ALPHA = 0.3
_HEADS = 4


def identity_linear(dim: int) -> nn.Linear:
    """Make a linear map that starts as the identity, so that an untrained model already smooths."""
    linear = nn.Linear(dim, dim, bias=False)
    nn.init.eye_(linear.weight)
    return linear


class MeanConv(nn.Module):
    """Applies a linear map to the mean of a node's neighbours."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.linear = identity_linear(dim)

    def forward(self, x: Tensor, sampled: Neighbours) -> Tensor:
        return self.linear(sampled.mean(x))


class GatConv(nn.Module):
    """Attends over a node's neighbours. Each head has its own share of the columns."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self._heads = _HEADS if dim % _HEADS == 0 else 1
        self.own, self.other = (nn.Linear(dim, self._heads, bias=False) for _ in range(2))
        self.linear = identity_linear(dim)

    def forward(self, x: Tensor, sampled: Neighbours) -> Tensor:
        (nodes, fan_out), heads = sampled.neighbours.shape, self._heads
        others = (
            self.other(x).index_select(0, sampled.neighbours.flatten()).view(nodes, fan_out, heads)
        )
        scores = functional.leaky_relu(
            self.own(x.index_select(0, sampled.nodes))[:, None] + others, 0.2
        )
        is_real = sampled.weights[:, :, None] > 0
        attention = scores.masked_fill(~is_real, -1e9).softmax(dim=1) * is_real
        picks = (sampled.neighbours[:, None] * heads + torch.arange(heads)[:, None]).flatten(0, 1)
        weights = attention.transpose(1, 2).flatten(0, 1)
        summed = functional.embedding_bag(
            picks, x.reshape(len(x) * heads, -1), per_sample_weights=weights, mode="sum"
        )
        return self.linear(summed.view(nodes, x.shape[1]))


class GinConv(nn.Module):
    """Applies an MLP to a node plus its neighbours' sum, counting no more than the fan-out."""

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

    def forward(self, x: Tensor, sampled: Neighbours) -> Tensor:
        counts = sampled.degrees.clamp(1, sampled.neighbours.shape[1])[:, None]
        return self.mlp(
            (1 + self.epsilon) * x.index_select(0, sampled.nodes) + counts * sampled.mean(x)
        )


class Layered(Encoder):
    """Each layer sums its relations' outputs, and keeps `res_alpha` of the first input."""

    conv: type[nn.Module]

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec)
        dim, alpha = spec.config.embed_size, spec.config.res_alpha
        self._alpha = _ALPHA if alpha is None else alpha
        self.convs = nn.ModuleList(
            nn.ModuleList(self.conv(dim) for _ in spec.graph.directions) for _ in range(spec.layers)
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
        """Merge the relations' outputs into one row for each of the layer's nodes."""
        out = h.new_zeros(layer.size, h.shape[1])
        for sampled, output in self.outputs(depth, h, layer):
            out.index_add_(0, sampled.nodes, output)
        return out

    def outputs(self, depth: int, h: Tensor, layer: Layer) -> list[tuple[Neighbours, Tensor]]:
        convs: Any = self.convs[depth]
        return [
            (sampled, conv(h, sampled))
            for conv, sampled in zip(convs, layer.relations, strict=True)
        ]


class GraphSage(Layered):
    """GraphSAGE with the mean aggregator, and a linear map of the node itself."""

    conv = MeanConv

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec)
        dim = spec.config.embed_size
        self.own = nn.ModuleList(nn.Linear(dim, dim, bias=False) for _ in range(spec.layers))
        for parameter in self.own.parameters():
            nn.init.zeros_(parameter)

    def combine(self, depth: int, h: Tensor, layer: Layer) -> Tensor:
        return super().combine(depth, h, layer) + self.own[depth](h[: layer.size])


class Gat(Layered):
    """The graph attention network."""

    conv = GatConv


class Gin(Layered):
    """The graph isomorphism network."""

    conv = GinConv


class Gatne(Layered):
    """GATNE. Its last layer gives a vector for each relation, by attention over all of them."""

    conv = MeanConv

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec)
        dim, views = spec.config.embed_size, len(spec.graph.relations)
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
        has_edges = torch.zeros(layer.size, len(outputs), 1, dtype=torch.bool)
        for number, (sampled, _) in enumerate(outputs):
            has_edges[sampled.nodes, number] = True
        attention = (
            self.queries(self.keys(stacked).tanh()).masked_fill(~has_edges, -1e9).softmax(dim=1)
        )
        return torch.einsum("nvd,vde->nve", attention.transpose(1, 2) @ stacked, self.mixes)
