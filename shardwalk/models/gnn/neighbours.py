"""Samples neighbours, and presents them to a layered encoder as docs/models.md describes."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from shardwalk.arrays import Floats, RowArray
from shardwalk.config.schema import Relation
from shardwalk.graph.client import GraphClient
from shardwalk.models.gnn.blocks import Block
from shardwalk.models.gnn.operations import spmm
from shardwalk.models.gnn.validation_split import ValidationSplit
from shardwalk.parallel import Pool


@dataclass(frozen=True)
class SampledNeighbours:
    """The neighbours that were drawn in one direction, for those nodes that have any."""

    places: RowArray
    """Where those nodes stand among the nodes that were asked about."""
    weighted_degrees: Floats
    neighbours: RowArray
    """One row for each node. The node itself stands in for a neighbour that is held out."""
    is_real: NDArray[np.bool_]


def sample_neighbours(
    graph: GraphClient,
    direction: Relation,
    weighted_degrees: Floats,
    nodes: RowArray,
    fan_out: int,
    split: ValidationSplit | None,
    rng: np.random.Generator,
) -> SampledNeighbours:
    """Draw `fan_out` neighbours of each node by weight. The degrees are the whole source type's."""
    of_type = graph.summary.type(direction.source)
    places = np.flatnonzero((nodes >= of_type.first) & (nodes < of_type.rows.stop))
    degrees = weighted_degrees[nodes[places] - of_type.first]
    places, degrees = places[degrees > 0], degrees[degrees > 0]
    sources = np.repeat(nodes[places], fan_out)
    # Evenly spaced quantiles repeat no neighbour until they must.
    quantiles = (rng.random((len(places), 1)) + np.arange(fan_out)) / fan_out
    drawn = graph.neighbours_at(direction, sources, quantiles.ravel())
    held = split.is_held(direction, sources, drawn) if split else np.zeros(len(drawn), bool)
    drawn[held] = sources[held]
    return SampledNeighbours(
        places.astype(np.uint32), degrees, drawn.reshape(-1, fan_out), ~held.reshape(-1, fan_out)
    )


class Neighbours:
    """One direction's neighbours, as rows of a layer's input. Users' encoders read these names."""

    def __init__(self, drawn: SampledNeighbours, rows: RowArray, inputs: int, pool: Pool) -> None:
        counts = drawn.is_real.sum(axis=1, keepdims=True, dtype=np.float32)
        weights = drawn.is_real / np.maximum(1, counts)
        self.nodes = torch.from_numpy(drawn.places.astype(np.int64))
        self.neighbours = torch.from_numpy(rows.astype(np.int64))
        self.weights = torch.from_numpy(weights)
        self.degrees = torch.from_numpy(drawn.weighted_degrees)
        owners = np.repeat(np.arange(len(rows), dtype=np.uint32), rows.shape[1])
        self._block = Block.of(len(rows), inputs, [(owners, rows.ravel(), weights.ravel())])
        self._pool = pool

    def mean(self, x: torch.Tensor) -> torch.Tensor:
        """Return the mean of each node's neighbours' rows of `x`."""
        return spmm(x, self._block, self._pool)


@dataclass(frozen=True)
class Layer:
    """One layer of a sampled neighbourhood, with the relations kept apart."""

    size: int
    """The layer's output is for this many of its input's first rows."""
    relations: list[Neighbours]
