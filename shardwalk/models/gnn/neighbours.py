"""Sampled neighbours, relation by relation, as an encoder sees them. docs/models.md has more."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from shardwalk import _native
from shardwalk.arrays import RowArray
from shardwalk.graph.client import GraphClient
from shardwalk.models.gnn import operations
from shardwalk.models.gnn.normalisation import Normalisation
from shardwalk.models.gnn.propagators import Block, Neighbourhood, SampledNeighbours, draw
from shardwalk.models.gnn.validation_split import ValidationSplit
from shardwalk.parallel import Pool


class Neighbours:
    """Those of one direction. Every number is a row of the layer's input."""

    def __init__(
        self, drawn: SampledNeighbours, members: RowArray, inputs: int, pool: Pool
    ) -> None:
        weights = drawn.is_real / np.maximum(
            1, drawn.is_real.sum(axis=1, keepdims=True, dtype=np.float32)
        )
        self.nodes = torch.from_numpy(drawn.places.astype(np.int64))
        self.neighbours = torch.from_numpy(members.astype(np.int64))
        self.weights = torch.from_numpy(weights)
        self.degrees = torch.from_numpy(drawn.strengths)
        owners = np.repeat(np.arange(len(members), dtype=np.uint32), members.shape[1])
        self._hop, self._pool = (
            Block.of(len(members), inputs, [(owners, members.ravel(), weights.ravel())]),
            pool,
        )

    def mean(self, x: torch.Tensor) -> torch.Tensor:
        return operations.spread(x, self._hop, self._pool)


@dataclass(frozen=True)
class Layer:
    size: int
    """The layer's output is for this many of its input's first rows."""
    relations: list[Neighbours]


class NeighbourSampler:
    def __init__(
        self, graph: GraphClient, normalisation: Normalisation, fan_outs: Sequence[int], pool: Pool
    ) -> None:
        self._graph, self._normalisation, self._fan_outs, self._pool = (
            graph,
            normalisation,
            fan_outs,
            pool,
        )

    def around(
        self, nodes: RowArray, layers: int, split: ValidationSplit | None, rng: np.random.Generator
    ) -> Neighbourhood:
        seen = _native.RowSet()
        places, hops = seen.add(nodes), []
        for layer in range(layers):
            inner, fan_out = seen.rows(), self._fan_outs[min(layer, len(self._fan_outs) - 1)]
            draws = [
                draw(self._graph, self._normalisation, one, inner, fan_out, split, rng)
                for one in self._normalisation.scales
            ]
            members = [seen.add(one.members.ravel()).reshape(-1, fan_out) for one in draws]
            inputs = len(seen.rows())
            hops.append(
                Layer(
                    len(inner),
                    [
                        Neighbours(*one, inputs, self._pool)
                        for one in zip(draws, members, strict=True)
                    ],
                )
            )
        return Neighbourhood(seen.rows(), places, hops)
