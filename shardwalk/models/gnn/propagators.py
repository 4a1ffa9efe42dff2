"""Finds the rows that a batch's vectors depend on, and the matrices that lead to them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from shardwalk import _native
from shardwalk.arrays import Floats, RowArray
from shardwalk.config.schema import Relation
from shardwalk.graph.client import GraphClient
from shardwalk.models.gnn.blocks import Block, Entries, Matrix, Sparse
from shardwalk.models.gnn.exact import propagate_exactly
from shardwalk.models.gnn.neighbours import Layer, Neighbours, SampledNeighbours, sample_neighbours
from shardwalk.models.gnn.normalisation import Normalisation
from shardwalk.models.gnn.validation_split import ValidationSplit
from shardwalk.parallel import Pool


@dataclass(frozen=True)
class Neighbourhood:
    """The part of the graph that some nodes' vectors depend on. Its lists go from them outwards."""

    rows: RowArray
    """Every node in it, once."""
    places: RowArray
    """Where each of the nodes that were asked about stands in `rows`."""
    blocks: list[Block] = field(default_factory=list)
    """One normalised matrix for each layer, for a decoupled encoder."""
    layers: list[Layer] = field(default_factory=list)
    """Each relation's neighbours in each layer, for a layered encoder."""


class Propagator(Protocol):
    """A source of neighbourhoods with a fixed number of layers."""

    def sample(
        self, nodes: RowArray, split: ValidationSplit | None, rng: np.random.Generator
    ) -> Neighbourhood:
        """Return the nodes' neighbourhood, without the edges that the split holds out."""


class SampledPropagator:
    """Samples `fan_outs[i]` neighbours in layer i, for each relation.

    It gives blocks whose sums are unbiased estimates of exact propagation. With `keeps_relations`
    it gives layers instead.
    """

    def __init__(
        self,
        graph: GraphClient,
        normalisation: Normalisation,
        fan_outs: Sequence[int],
        pool: Pool,
        keeps_relations: bool = False,
    ) -> None:
        self._graph, self._normalisation, self._fan_outs = graph, normalisation, fan_outs
        self._pool, self._keeps_relations = pool, keeps_relations

    def sample(
        self, nodes: RowArray, split: ValidationSplit | None, rng: np.random.Generator
    ) -> Neighbourhood:
        seen = _native.RowSet()
        places, blocks, layers = seen.add(nodes), [], []
        for fan_out in self._fan_outs:
            inner, draws = seen.rows(), []
            for direction, degrees in self._normalisation.weighted_degrees.items():
                drawn = sample_neighbours(
                    self._graph, direction, degrees, inner, fan_out, split, rng
                )
                rows = seen.add(drawn.neighbours.ravel()).reshape(-1, fan_out)
                draws.append((direction, drawn, rows))
            outer = len(seen.rows())
            if self._keeps_relations:
                relations = [Neighbours(drawn, rows, outer, self._pool) for _, drawn, rows in draws]
                layers.append(Layer(len(inner), relations))
            else:
                entries = [self._entries(inner, *draw) for draw in draws]
                blocks.append(Block.of(len(inner), outer, entries))
        return Neighbourhood(seen.rows(), places, blocks, layers)

    def _entries(
        self, nodes: RowArray, direction: Relation, drawn: SampledNeighbours, rows: RowArray
    ) -> Entries:
        factors, fan_out = self._normalisation.factors, rows.shape[1]
        scale = np.float32(self._normalisation.scales[direction] / fan_out)
        of_nodes = drawn.weighted_degrees * scale * factors[nodes[drawn.places]]
        values = of_nodes[:, None] * drawn.is_real * factors[drawn.neighbours]
        return np.repeat(drawn.places, fan_out), rows.ravel(), values.ravel()


class FullPropagator:
    """Exact propagation, in which every step touches every row.

    It holds the whole graph's matrix, unless it `streams` the edges from the graph's store.
    """

    def __init__(
        self, graph: GraphClient, normalisation: Normalisation, layers: int, streams: bool = False
    ) -> None:
        self._graph, self._normalisation = graph, normalisation
        self._layers, self._streams = layers, streams
        self._rows = np.arange(graph.summary.nodes, dtype=np.uint32)
        self._built: tuple[ValidationSplit | None, Block] | None = None

    def sample(
        self, nodes: RowArray, split: ValidationSplit | None, rng: np.random.Generator
    ) -> Neighbourhood:
        return Neighbourhood(self._rows, nodes, self.blocks(split))

    def blocks(self, split: ValidationSplit | None = None) -> list[Block]:
        """Return the matrix, without the split's edges, once for each layer."""
        if self._built is None or self._built[0] is not split:
            # The old matrix is freed before the new one is built.
            self._built = None
            self._built = (split, self._streamed(split) if self._streams else self._held(split))
        return [self._built[1]] * self._layers

    def _held(self, split: ValidationSplit | None) -> Block:
        pieces = []
        for direction in self._normalisation.scales:
            sources, targets, values = self._entries(direction)
            kept = ~split.is_held(direction, sources, targets) if split else slice(None)
            pieces.append((sources[kept], targets[kept], values[kept]))
        forth = Sparse.of(len(self._rows), len(self._rows), pieces)
        back = forth if self._graph.summary.is_symmetric else forth.transposed()
        for matrix in {forth.native, back.native}:
            matrix.group_rows()
        return Block(forth, back)

    def _streamed(self, split: ValidationSplit | None) -> Block:
        """Hold only the split's edges, to subtract them. The backward pass needs symmetry."""
        pieces: list[Entries] = [(self._rows[:0], self._rows[:0], np.empty(0, np.float32))]
        for relation, count in split.sources.items() if split else ():
            assert split is not None
            sources, targets, values = self._entries(relation, count)
            held = split.is_held(relation, sources, targets)
            pieces.append((sources[held], targets[held], values[held]))
            # An edge whose other end is among the split's sources has its way back listed already.
            first_target = np.uint32(self._graph.summary.type(relation.destination).first)
            held &= targets - first_target >= split.sources.get(relation.reversed, 0)
            pieces.append((targets[held], sources[held], values[held]))
        left_out = Sparse.of(len(self._rows), len(self._rows), pieces)
        matrix = _StreamedMatrix(self._graph, self._normalisation, left_out)
        return Block(matrix, matrix)

    def _entries(self, direction: Relation, first_sources: int | None = None) -> Entries:
        summary, lists = self._graph.summary, self._graph.lists(direction, first_sources)
        sources = lists.rows + np.uint32(summary.type(direction.source).first)
        targets = lists.indices + np.uint32(summary.type(direction.destination).first)
        factors = self._normalisation.factors
        values = factors[sources] * np.float32(self._normalisation.scales[direction])
        if lists.weights is not None:
            values *= lists.weights
        values *= factors[targets]
        return sources, targets, values


@dataclass(frozen=True)
class _StreamedMatrix:
    """The whole graph's matrix, read from the store each time that it is used, less some edges."""

    graph: GraphClient
    normalisation: Normalisation
    left_out: Matrix

    @property
    def rows(self) -> int:
        return self.graph.summary.nodes

    def times(self, dense: Floats, base: Floats, pool: Pool) -> Floats:
        result = propagate_exactly(dense, self.graph, self.normalisation)
        result -= self.left_out.times(dense, dense[:0], pool)
        result[: len(base)] += base
        return result
