"""Which rows a batch's vectors depend on, and through which matrices."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from graph_server.client import Graph
from shardwalk_core import _native
from shardwalk_core.arrays import Floats, RowArray
from shardwalk_core.schema import Relation
from trainer.gradient.normalisation import Normalisation
from trainer.gradient.split import Split

Entries = tuple[RowArray, RowArray, Floats]


@dataclass(frozen=True)
class Hop:
    """Sums a wider set of nodes into a narrower one, which is the first rows of the wider."""

    matrix: _native.SparseMatrix
    transposed: _native.SparseMatrix


@dataclass(frozen=True)
class Neighbourhood:
    rows: RowArray
    """Each node once."""
    places: RowArray
    """Where each of the nodes asked about stands in `rows`."""
    hops: list[Hop]
    """From those nodes outwards."""


class Propagator(Protocol):
    def around(
        self, nodes: RowArray, layers: int, split: Split | None, chance: np.random.Generator
    ) -> Neighbourhood:
        """The split's edges are left out."""


def _matrix(rows: int, columns: int, pieces: list[Entries]) -> _native.SparseMatrix:
    owners, members, values = (np.concatenate(side) for side in zip(*pieces, strict=True))
    return _native.SparseMatrix(rows, columns, owners, members, values)


class FullPropagator:
    """Exact. It holds the whole graph, and every step touches every row."""

    def __init__(self, graph: Graph, normalisation: Normalisation) -> None:
        self._graph, self._normalisation = graph, normalisation
        self._rows = np.arange(graph.summary.nodes, dtype=np.uint32)
        self._built: tuple[Split | None, Hop] | None = None

    def around(
        self, nodes: RowArray, layers: int, split: Split | None, chance: np.random.Generator
    ) -> Neighbourhood:
        if self._built is None or self._built[0] is not split:
            self._built = None
            directions, count = self._normalisation.scales, len(self._rows)
            matrix = _matrix(count, count, [self._entries(one, split) for one in directions])
            self._built = (
                split,
                Hop(matrix, matrix if self._graph.summary.is_symmetric else matrix.transposed()),
            )
        return Neighbourhood(self._rows, nodes, [self._built[1]] * layers)

    def _entries(self, direction: Relation, split: Split | None) -> Entries:
        summary, lists = self._graph.summary, self._graph.lists(direction)
        owners = lists.owners + np.uint32(summary.type(direction.source).first)
        members = lists.members + np.uint32(summary.type(direction.destination).first)
        factors = self._normalisation.factors
        values = factors[owners] * np.float32(self._normalisation.scales[direction])
        if lists.weights is not None:
            values *= lists.weights
        values *= factors[members]
        kept = ~split.is_held(direction, owners, members) if split else slice(None)
        return owners[kept], members[kept], values[kept]


class SampledPropagator:
    """Draws neighbours by weight on the graph servers, scaled so that their sum has no bias."""

    def __init__(self, graph: Graph, normalisation: Normalisation, fan_outs: Sequence[int]) -> None:
        self._graph, self._normalisation, self._fan_outs = graph, normalisation, fan_outs

    def around(
        self, nodes: RowArray, layers: int, split: Split | None, chance: np.random.Generator
    ) -> Neighbourhood:
        seen = _native.RowSet()
        places, hops = seen.add(nodes), []
        for layer in range(layers):
            inner, pieces = seen.rows(), []
            fan_out = self._fan_outs[min(layer, len(self._fan_outs) - 1)]
            for direction in self._normalisation.scales:
                owners, members, values = self._draw(direction, inner, fan_out, split, chance)
                pieces.append((owners, seen.add(members), values))
            matrix = _matrix(len(inner), len(seen.rows()), pieces)
            hops.append(Hop(matrix, matrix.transposed()))
        return Neighbourhood(seen.rows(), places, hops)

    def _draw(
        self,
        direction: Relation,
        nodes: RowArray,
        fan_out: int,
        split: Split | None,
        chance: np.random.Generator,
    ) -> Entries:
        """Gives places in `nodes`, and the rows of their neighbours."""
        of_type, factors = self._graph.summary.type(direction.source), self._normalisation.factors
        places = np.flatnonzero((nodes >= of_type.first) & (nodes < of_type.rows.stop))
        strengths = self._normalisation.strengths[direction][nodes[places] - of_type.first]
        places, strengths = places[strengths > 0], strengths[strengths > 0]
        scale = np.float32(self._normalisation.scales[direction] / fan_out)
        values = np.repeat(strengths * scale * factors[nodes[places]], fan_out)
        sources = np.repeat(nodes[places], fan_out)
        # Evenly spaced quantiles repeat no neighbour until they must.
        quantiles = (chance.random((len(places), 1)) + np.arange(fan_out)) / fan_out
        members = self._graph.neighbours_at(direction, sources, quantiles.ravel())
        if split:
            held = np.flatnonzero(split.is_held(direction, sources, members))
            members[held], values[held] = sources[held], 0
        return np.repeat(places.astype(np.uint32), fan_out), members, values * factors[members]
