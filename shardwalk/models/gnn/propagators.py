"""Which rows a batch's vectors depend on, and through which matrices."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import Floats, RowArray, aligned_zeros
from shardwalk.config.schema import Relation
from shardwalk.graph.client import GraphClient
from shardwalk.machine import instruction_set
from shardwalk.models.gnn.exact import spread_exactly
from shardwalk.models.gnn.normalisation import Normalisation
from shardwalk.models.gnn.validation_split import ValidationSplit
from shardwalk.parallel import Pool

Entries = tuple[RowArray, RowArray, Floats]


class Matrix(Protocol):
    @property
    def rows(self) -> int: ...

    def times(self, dense: Floats, base: Floats, pool: Pool) -> Floats:
        """base + self · dense. `base` may have fewer rows than the result."""


@dataclass(frozen=True)
class Sparse:
    native: _native.SparseMatrix

    @property
    def rows(self) -> int:
        return self.native.rows

    def times(self, dense: Floats, base: Floats, pool: Pool) -> Floats:
        result = aligned_zeros(self.rows, dense.shape[1], np.empty)
        parts, kernels = 2 * pool.threads, instruction_set()
        if result.size:
            pool.each(
                lambda part: self.native.multiply(dense, base, result, part, parts, kernels),
                range(parts),
            )
        return result


@dataclass(frozen=True)
class Block:
    """Sums a wider set of nodes into a narrower one, which is the first rows of the wider."""

    matrix: Matrix
    transposed: Matrix

    @staticmethod
    def of(rows: int, columns: int, pieces: list[Entries]) -> "Block":
        matrix = _matrix(rows, columns, pieces)
        return Block(Sparse(matrix), Sparse(matrix.transposed()))


def _matrix(rows: int, columns: int, pieces: list[Entries]) -> _native.SparseMatrix:
    owners, members, values = (np.concatenate(side) for side in zip(*pieces, strict=True))
    return _native.SparseMatrix(rows, columns, owners, members, values)


@dataclass(frozen=True)
class Neighbourhood:
    rows: RowArray
    """Each node once."""
    places: RowArray
    """Where each of the nodes asked about stands in `rows`."""
    hops: list[Any]
    """From those nodes outwards, of the kind that the model's encoder takes."""


class Propagator(Protocol):
    def around(
        self, nodes: RowArray, layers: int, split: ValidationSplit | None, rng: np.random.Generator
    ) -> Neighbourhood:
        """The split's edges are left out."""


@dataclass(frozen=True)
class _Streamed:
    """The whole graph's matrix, read from the store as it is used, less some edges."""

    graph: GraphClient
    normalisation: Normalisation
    left_out: Matrix

    @property
    def rows(self) -> int:
        return self.graph.summary.nodes

    def times(self, dense: Floats, base: Floats, pool: Pool) -> Floats:
        result = spread_exactly(dense, self.graph, self.normalisation)
        result -= self.left_out.times(dense, dense[:0], pool)
        result[: len(base)] += base
        return result


class FullPropagator:
    """Exact. Every step touches every row and, unless it `streams`, it holds the whole graph."""

    def __init__(
        self, graph: GraphClient, normalisation: Normalisation, streams: bool = False
    ) -> None:
        self._graph, self._normalisation, self._streams = graph, normalisation, streams
        self._rows = np.arange(graph.summary.nodes, dtype=np.uint32)
        self._built: tuple[ValidationSplit | None, Block] | None = None

    def around(
        self, nodes: RowArray, layers: int, split: ValidationSplit | None, rng: np.random.Generator
    ) -> Neighbourhood:
        if self._built is None or self._built[0] is not split:
            self._built = None
            self._built = (split, self._streamed(split) if self._streams else self._held(split))
        return Neighbourhood(self._rows, nodes, [self._built[1]] * layers)

    def _held(self, split: ValidationSplit | None) -> Block:
        pieces = []
        for direction in self._normalisation.scales:
            owners, members, values = self._entries(direction)
            kept = ~split.is_held(direction, owners, members) if split else slice(None)
            pieces.append((owners[kept], members[kept], values[kept]))
        forth = _matrix(len(self._rows), len(self._rows), pieces)
        back = forth if self._graph.summary.is_symmetric else forth.transposed()
        for matrix in {forth, back}:
            matrix.group_rows()
        return Block(Sparse(forth), Sparse(back))

    def _streamed(self, split: ValidationSplit | None) -> Block:
        """For a symmetric graph."""
        pieces: list[Entries] = [(self._rows[:0], self._rows[:0], np.empty(0, np.float32))]
        for relation, sources in split.sources.items() if split else ():
            assert split is not None
            owners, members, values = self._entries(relation, sources)
            held = split.is_held(relation, owners, members)
            pieces.append((owners[held], members[held], values[held]))
            # An edge whose other end is among these sources too has its way back listed already.
            held &= (relation.reversed not in split.sources) | (
                members - np.uint32(self._graph.summary.type(relation.destination).first)
                >= split.sources.get(relation.reversed, 0)
            )
            pieces.append((members[held], owners[held], values[held]))
        left_out = Sparse(_matrix(len(self._rows), len(self._rows), pieces))
        matrix = _Streamed(self._graph, self._normalisation, left_out)
        return Block(matrix, matrix)

    def _entries(self, direction: Relation, sources: int | None = None) -> Entries:
        summary, lists = self._graph.summary, self._graph.lists(direction, sources)
        owners = lists.rows + np.uint32(summary.type(direction.source).first)
        members = lists.indices + np.uint32(summary.type(direction.destination).first)
        factors = self._normalisation.factors
        values = factors[owners] * np.float32(self._normalisation.scales[direction])
        if lists.weights is not None:
            values *= lists.weights
        values *= factors[members]
        return owners, members, values


class SampledPropagator:
    """Draws neighbours by weight on the graph servers, scaled so that their sum has no bias."""

    def __init__(
        self, graph: GraphClient, normalisation: Normalisation, fan_outs: Sequence[int]
    ) -> None:
        self._graph, self._normalisation, self._fan_outs = graph, normalisation, fan_outs

    def around(
        self, nodes: RowArray, layers: int, split: ValidationSplit | None, rng: np.random.Generator
    ) -> Neighbourhood:
        seen = _native.RowSet()
        places, hops = seen.add(nodes), []
        for layer in range(layers):
            inner, pieces = seen.rows(), []
            fan_out = self._fan_outs[min(layer, len(self._fan_outs) - 1)]
            for direction in self._normalisation.scales:
                owners, members, values = self._draw(direction, inner, fan_out, split, rng)
                pieces.append((owners, seen.add(members), values))
            hops.append(Block.of(len(inner), len(seen.rows()), pieces))
        return Neighbourhood(seen.rows(), places, hops)

    def _draw(
        self,
        direction: Relation,
        nodes: RowArray,
        fan_out: int,
        split: ValidationSplit | None,
        rng: np.random.Generator,
    ) -> Entries:
        """Gives places in `nodes`, and the rows of their neighbours."""
        drawn, factors = (
            draw(self._graph, self._normalisation, direction, nodes, fan_out, split, rng),
            self._normalisation.factors,
        )
        scale = np.float32(self._normalisation.scales[direction] / fan_out)
        values = (
            (drawn.strengths * scale * factors[nodes[drawn.places]])[:, None]
            * drawn.is_real
            * factors[drawn.members]
        )
        return np.repeat(drawn.places, fan_out), drawn.members.ravel(), values.ravel()


@dataclass(frozen=True)
class SampledNeighbours:
    """For those of some nodes that have an edge in one direction."""

    places: RowArray
    strengths: Floats
    members: RowArray
    """A row of neighbours for each. The node itself stands in for one that is held out."""
    is_real: NDArray[np.bool_]


def draw(
    graph: GraphClient,
    normalisation: Normalisation,
    direction: Relation,
    nodes: RowArray,
    fan_out: int,
    split: ValidationSplit | None,
    rng: np.random.Generator,
) -> SampledNeighbours:
    of_type = graph.summary.type(direction.source)
    places = np.flatnonzero((nodes >= of_type.first) & (nodes < of_type.rows.stop))
    strengths = normalisation.strengths[direction][nodes[places] - of_type.first]
    places, strengths = places[strengths > 0], strengths[strengths > 0]
    sources = np.repeat(nodes[places], fan_out)
    # Evenly spaced quantiles repeat no neighbour until they must.
    quantiles = (rng.random((len(places), 1)) + np.arange(fan_out)) / fan_out
    members = graph.neighbours_at(direction, sources, quantiles.ravel())
    held = split.is_held(direction, sources, members) if split else np.zeros(len(members), bool)
    members[held] = sources[held]
    return SampledNeighbours(
        places.astype(np.uint32),
        strengths,
        members.reshape(-1, fan_out),
        ~held.reshape(-1, fan_out),
    )
