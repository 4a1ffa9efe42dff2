"""Starts skip-gram from the leading eigenvectors of the walk's transition matrix.

Skip-gram factorises a function of that matrix, and from random vectors it spends much of a job on
finding those directions. A few rounds of subspace iteration find them at a far lower cost. One
worker does that with the whole graph, so large graphs go without.
"""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import Floats, aligned_zeros, padded_width
from shardwalk.config.schema import Relation
from shardwalk.config.settings import Config
from shardwalk.csr import Csr
from shardwalk.graph.client import GraphClient
from shardwalk.machine import instruction_set
from shardwalk.models.dense import by_rows, gram, normalise, transform
from shardwalk.models.skipgram.planning import WalkJob
from shardwalk.parallel import Pool, as_slice

# Costs are counted in pairs of training that take as long.
_MAX_ROUND_PAIRS, _FREE_PAIRS, _PAIRS_A_SECOND = 1 << 23, 1 << 21, 1 << 24
_USUAL_SHARE, _MAX_SHARE = 0.04, 0.15
_MIN_ROUNDS, _MAX_ROUNDS = 5, 16
# Without this share of the mean added to each degree, small components would take every column.
_EXTRA_DEGREE = 0.3
_MIN_DEGREE, _LENGTH = 1e-9, 0.8


def start_rounds(config: Config, job: WalkJob, stored_edges: int) -> int:
    """Return the rounds that a job can spare, or 0. The cluster's shape plays no part in that."""
    if not (config.spectral_start and config.symmetry):
        return 0
    cost = stored_edges / 4 + job.nodes * (4 + job.columns / 9)
    pairs = min(job.pairs, _PAIRS_A_SECOND * (config.max_time or math.inf))
    if cost > _MAX_ROUND_PAIRS or _MIN_ROUNDS * cost > max(_FREE_PAIRS, _MAX_SHARE * pairs):
        return 0
    rounds = int(max(_FREE_PAIRS, _USUAL_SHARE * pairs) / cost)
    return min(max(rounds, _MIN_ROUNDS), _MAX_ROUNDS)


def spectral_vectors(
    graph: GraphClient,
    rates: Mapping[Relation, float],
    columns: int,
    rounds: int,
    seed: int,
    pool: Pool,
) -> Floats:
    """Return a vector for each node. `rates` says how often walks cross each direction's edges."""
    summary = graph.summary
    rows = {of_type.name: as_slice(of_type.rows) for of_type in summary.types}
    lists, degrees = _scaled_lists(graph, rates)
    walked = sorted({direction.source for direction in lists})
    vectors = aligned_zeros(summary.nodes, padded_width(columns))
    for name in walked:
        degrees[rows[name]] += _EXTRA_DEGREE * degrees[rows[name]].mean() + _MIN_DEGREE
        _native.randomise_rows(vectors[rows[name]], rows[name].start, seed, 1)
        vectors[rows[name]] /= np.sqrt(degrees[rows[name], None])

    spare = aligned_zeros(*vectors.shape)
    for number in range(rounds):
        if 0 < number < rounds - 1:
            transform(pool, vectors, _whitening(gram(pool, vectors, degrees)), spare)
            vectors, spare = spare, vectors
        # Types take turns. If users and items moved at once, they would never share coordinates.
        for name in walked:
            means, own = spare[rows[name]], degrees[rows[name]]
            terms = [(lists[d], vectors[rows[d.destination]]) for d in lists if d.source == name]
            _sum_neighbours(pool, terms, np.reciprocal(own), means)
            # The very first eigenvector is constant, and tells no nodes apart.
            np.subtract(means, np.einsum("i,ij->j", own / own.sum(), means), vectors[rows[name]])
    normalise(pool, vectors)
    return _LENGTH * vectors[:, :columns]


def _scaled_lists(
    graph: GraphClient, rates: Mapping[Relation, float]
) -> tuple[dict[Relation, Csr], Floats]:
    """Return the lists, weighted by how often edges are crossed, and degrees with a mean of 1."""
    # A pair is trained both ways round, whichever way the walk went.
    directions = sorted({*rates, *(one.reversed for one in rates)})
    scales = {one: np.float64(rates.get(one, 0) + rates.get(one.reversed, 0)) for one in directions}
    degrees = np.zeros(graph.summary.nodes)
    for one, scale in scales.items():
        sources = as_slice(graph.summary.type(one.source).rows)
        degrees[sources] += scale * graph.weighted_degrees(one)
    lists, mean = {}, degrees.mean()
    for one, scale in scales.items():
        found = graph.lists(one)
        weights = np.empty(len(found.indices), np.float32)
        np.multiply(1 if found.weights is None else found.weights, scale / mean, weights)
        lists[one] = Csr(found.offsets, found.indices, weights)
    return lists, (degrees / mean).astype(np.float32)


def _sum_neighbours(
    pool: Pool, terms: list[tuple[Csr, Floats]], factors: Floats, out: Floats
) -> None:
    """Each term has a direction's lists, and its destinations' vectors."""
    kernels = instruction_set()

    def add(at: slice) -> None:
        ends = slice(at.start, at.stop + 1)
        blocks = [
            ((lists.offsets[ends], lists.indices, lists.weights, factors[at], None), vectors)
            for lists, vectors in terms
        ]
        _native.propagate(blocks, out[:0], out[at], kernels)

    by_rows(pool, out, add)


def _whitening(products: NDArray[np.float64]) -> Floats:
    """Return the matrix that makes columns orthonormal, even if they outnumber the nodes."""
    ridge = 1e-4 * products.diagonal().mean() or 1.0
    factor = np.linalg.cholesky(products + ridge * np.eye(len(products)))
    return np.ascontiguousarray(np.linalg.inv(factor).T, np.float32)
