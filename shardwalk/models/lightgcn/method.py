"""LightGCN (He et al., 2020), with a softmax over cosines.

It starts from ALS's vectors, and takes a few large steps on all edges. Propagation is linear and
symmetric, so the backward pass is the same propagation, and no autograd is needed. On a dense
graph each step sees a fresh sample of the edges, and only the export propagates exactly.
"""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from shardwalk.arrays import Floats, padded_width
from shardwalk.config.schema import Relation
from shardwalk.config.settings import Config
from shardwalk.models.als.method import Als
from shardwalk.models.dense import by_rows, gram, normalise, product, transform
from shardwalk.models.ranking.matrix import Factors, GraphMatrix, Sample, sampled_entries
from shardwalk.models.ranking.method import AdamMethod, product_cost
from shardwalk.models.ranking.search import Search, Trial
from shardwalk.models.ranking.softmax import Negatives, SoftmaxLoss
from shardwalk.models.ranking.split import columns_that_fit
from shardwalk.models.ranking.split_loss import split_gradient
from shardwalk.models.ranking.state import RankingState
from shardwalk.parallel import as_slice, chunks
from shardwalk.sizing.graph_size import GraphSize

NEGATIVES, RATE = 512, 0.02
_SOURCE_POWER = 0.5
_MAX_SMALL_EDGES = 3_000_000
# At the default rate, a step moves a row by this share of its length at the start of the job.
_COLD_STEP, _WARM_STEP = 1.0, 0.08
_RESTART_SHARE = 0.2
# Edges that call for a higher temperature are mostly noise, which whitening would amplify.
_WHITENING_FLOOR, _MAX_WHITENED_TEMPERATURE = 1e-3, 0.13
_TRIAL_TEMPERATURE, _TRIAL_NEGATIVES = 0.1, 256
# A whole job ranks about this much better than a trial.
_TRIAL_SHORTFALL = 1.03
_TEMPERATURES = [0.04 * 1.1**step for step in range(20)]
# The softmax over cosines leaves popularity out. It comes back through a vector's own length,
# or through its node's degree, raised to the default powers or one of these pairs.
_POWERS = ((0.1, 0.0), (0.2, 0.08), (0.2, 0.2))
# Lengths say more after a whole job than after a trial, so a small gain over them does not last.
_MIN_POWERS_GAIN = 1.025


class LightGcn(AdamMethod):
    """A node's vector is the mean of its neighbours' rows over several rounds of propagation."""

    name, steps, min_warm_steps, trial_steps = "lightgcn", 24, 6, 8
    momentum, square_decay, propagates = 0.5, 0.99, True
    fold_in_ridge, starts_untuned = 0.7, True

    @staticmethod
    def working_bytes(graph: GraphSize, row: int) -> float:
        sampled = sampled_entries(graph.nodes)
        # A sample's entry raises the measured peak by 10 bytes. A weight takes 4 more.
        entry = 10 + 4 * any(one.weighted or one.timed for one in graph.relations.values())
        halves = max(graph.types.values()) * row / 2
        return 3 * graph.nodes * row + halves + entry * sampled * (graph.stored_edges > sampled)

    @classmethod
    def member_bytes(cls, graph: GraphSize, row: int, members: int, room: float) -> float:
        starting = max(
            Als.member_bytes(graph, row, members - 1, room), min(2 * graph.nodes * row, room)
        )
        return max(starting, super().member_bytes(graph, row, members, room))

    @staticmethod
    def step_cost(graph: GraphSize, config: Config) -> float:
        size = padded_width(config.embed_size)
        share = min(1, sampled_entries(graph.nodes) / graph.stored_edges)
        one_product = 0.3 * product_cost(graph, config, share) + 0.8 * size * graph.nodes
        scores = (config.neg_num or NEGATIVES) * sum(d.sources for d in graph.directions.values())
        return (1 + 2 * _layers(config)) * one_product + size * (0.04 * scores + 5 * graph.nodes)

    @staticmethod
    def fixed_cost(graph: GraphSize, config: Config) -> float:
        start = Als.steps * Als.step_cost(graph, config)
        return start + _layers(config) * product_cost(graph, config)

    @classmethod
    def steps_for(cls, edges: int) -> int:
        """A large graph gets half. Fewer negatives or layers would lose more recall for less."""
        return min(cls.steps, max(cls.steps // 2, cls.steps * _MAX_SMALL_EDGES // edges))

    @classmethod
    def defaults(cls, graph: GraphMatrix, config: Config, state: RankingState) -> RankingState:
        layers = state.layers if config.num_layers is None else config.num_layers
        # Without its own row in the mean, a node cannot learn its edges by heart as easily.
        keeps_own = layers < 2 or graph.target.source == graph.target.destination
        temperature = config.temperature or state.temperature
        return replace(state, layers=layers, keeps_own=keeps_own, temperature=temperature)

    @classmethod
    def tune(cls, trial: Trial, rival: float) -> tuple[RankingState, float]:
        """Train briefly. Whitening suits predictable edges, as in most large catalogues.

        If the fitted temperature says that this guess was wrong, the other way is tried too.
        """
        whitens = (Als.by_default(trial.graph, trial.config).state.degree_discount or 0) > 0.1
        search = cls._trained(trial, whitens)
        if whitens != (search.state.temperature < _MAX_WHITENED_TEMPERATURE):
            search = max(search, cls._trained(trial, not whitens), key=lambda one: one.recall)
        state, recall = search.state, search.recall
        for length_power, degree_power in _POWERS:
            search.improves(length_power=length_power, degree_power=degree_power)
        if search.recall < _MIN_POWERS_GAIN * recall:
            search.state, search.recall = state, recall
        if trial.is_timed:
            # A logit is a cosine over the temperature, and the best cosines are about a half.
            search.tune_time(trend_unit=2 * search.state.temperature)
        return search.state, _TRIAL_SHORTFALL * search.recall

    @classmethod
    def _trained(cls, trial: Trial, whitens: bool) -> Search:
        """Make one trial. The best temperature hardly depends on the one that it used."""
        config, temperature = trial.config, _TRIAL_TEMPERATURE
        state = replace(trial.state, model=cls.name, temperature=temperature, whitens=whitens)
        state = cls.defaults(trial.graph, config, state)
        negatives = min(config.neg_num or NEGATIVES, _TRIAL_NEGATIVES)
        model = cls(trial.graph, replace(config, neg_num=negatives), state)
        tables = model.new_tables()
        tables[0][:] = trial.als
        model.start_from_als(tables[0])
        for number in range(cls.trial_steps):
            model.step(tables, number, cls.trial_steps)
        units, scales = model.unit_vectors(tables[0])

        def score(state: RankingState) -> float:
            return trial.scorer(units * _lengths(trial.graph, scales, state)[:, None])(state)

        temperature = config.temperature or _fitted_temperature(trial, units)
        return Search(replace(state, temperature=temperature), score)

    def start(self, table: Floats) -> None:
        self.start_from_als(Als.by_default(self.graph, self.config, self.split).fit(table))

    def start_from_als(self, table: Floats) -> None:
        # ALS can leave a tiny component at zero, from where no gradient would move it.
        is_zero, size = normalise(self.graph.pool, table) == 0, self.config.embed_size
        rng = np.random.default_rng([self.config.seed, self.split.group.rank])
        table[is_zero, :size] = rng.normal(0, size**-0.5, (is_zero.sum(), size))

    def restart(self, table: Floats) -> None:
        """Move the rows a part of the way back to a cold start, rotated into their coordinates.

        Steps add up from night to night, and the edges would otherwise be learnt by heart.
        """
        pool, fresh = self.graph.pool, self.new_tables()[0]
        self.start(fresh)
        left, _, right = np.linalg.svd(self.split.group.sum(gram(pool, fresh, others=table)))
        rotation = (left @ right * (self.state.row_length or 1)).astype(np.float32)
        # Rounding must not leak into the padding.
        rotation[:, self.config.embed_size :] = 0
        share = _RESTART_SHARE * min(1, (self.config.lr or RATE) / RATE)
        shares = np.full((len(table), 1), share, np.float32)
        if self.frozen is not None:
            shares[self.split.own(self.frozen)] = 0

        def mix(at: slice) -> None:
            table[at] += shares[at] * (product(fresh[at], rotation) - table[at])

        by_rows(pool, table, mix)

    def step(self, tables: Sequence[Floats], number: int, total: int) -> float:
        rng = np.random.default_rng([self.seed, number])
        # The rows have been propagated by the time that their array is needed for the gradient.
        columns = self.split.to_columns(tables[0], self._of_units)
        sample = self.graph.sample(self.seed, number) if columns.size else None
        gradient, loss = self.gradient(columns, rng, sample)
        del sample
        gradient, length = self.split.to_rows(gradient), self.state.row_length
        # A job of very few steps has no time to settle after large ones.
        step = _WARM_STEP * length if length else _COLD_STEP * min(1, total / self.trial_steps)
        rates = np.full(len(gradient), step * (self.config.lr or RATE) / RATE, np.float32)
        gradient = self._whitened(gradient) if self.state.whitens else gradient
        self.apply(tables, gradient, rates, number, total)
        return loss

    def gradient(
        self, table: Floats, rng: "np.random.Generator", sample: Sample | None = None
    ) -> tuple[Floats, float]:
        """Return a slice's gradient, which lasts until the next call, and the mean loss."""
        split, of_units = self.split, self._of_units
        units, scales = self.unit_vectors(table, sample)
        loss = split_gradient(self._loss, split, units, of_units, rng, sample)
        if self.frozen is not None:
            scales[self.frozen] = 0
        split.normalise_backward(self.graph.pool, units, scales, of_units)
        return self._propagate(of_units, sample), loss

    def vectors(self, table: Floats, is_new: NDArray[np.bool_]) -> Floats:
        """A table that is too large for memory is propagated in place, a slice at a time."""
        if (step := columns_that_fit(*table.shape)) == table.shape[1]:
            units, scales = self.unit_vectors(table)
        else:
            for at in map(as_slice, chunks(0, table.shape[1], step)):
                table[:, at] = self._smoothed(np.ascontiguousarray(table[:, at]))
            units, scales = table, normalise(self.graph.pool, table)
        units *= _lengths(self.graph, scales, self.state)[:, None]
        return units

    def unit_vectors(self, table: Floats, sample: Sample | None = None) -> tuple[Floats, Floats]:
        """Return a slice of the vectors at length 1, and the reciprocals of their lengths."""
        vectors = self._smoothed(table, sample)
        return vectors, self.split.normalise(self.graph.pool, vectors)

    def _smoothed(self, table: Floats, sample: Sample | None = None) -> Floats:
        vectors = self._propagate(table, sample)
        if self.frozen is not None:
            vectors[self.frozen] = table[self.frozen]
        return vectors

    def _whitened(self, gradient: Floats) -> Floats:
        """Give the gradient the same size in every direction, within each type.

        Propagation amplifies what many rows share. A few such directions would otherwise take up
        the whole step, and overshoot.
        """
        graph, split = self.graph, self.split
        out = split.spare(1, *gradient.shape)
        grams = np.stack([gram(graph.pool, split.of_type(gradient, one)) for one in graph.types])
        for node_type, of_type in zip(graph.types, split.group.sum(grams), strict=True):
            sizes, basis = np.linalg.eigh(of_type)
            factors = (sizes / max(sizes.mean(), 1e-300) + _WHITENING_FLOOR) ** -0.5
            matrix = ((basis * factors) @ basis.T).astype(np.float32)
            # Rounding must not leak into the padding.
            matrix[:, self.config.embed_size :] = 0
            transform(
                graph.pool,
                split.of_type(gradient, node_type),
                matrix,
                split.of_type(out, node_type),
            )
        return out

    def _propagate(self, rows: Floats, sample: Sample | None) -> Floats:
        """Evaluate the polynomial in the normalised adjacency matrix by Horner's rule."""
        state, alpha, total = self.state, self.config.res_alpha, rows
        result = self.split.spare(2, *rows.shape)
        if not state.layers:
            np.copyto(result, rows)
        for layer in reversed(range(state.layers if rows.size else 0)):
            out = self.split.spare(1, *rows.shape) if layer % 2 else result
            if alpha is not None:
                base = np.multiply(rows, np.float32(alpha), out=out)
                total = self.graph.multiply(self._adjacency(1 - alpha), total, out, base, sample)
            elif layer or state.keeps_own:
                total = self.graph.multiply(self._adjacency(1), total, out, rows, sample)
            else:
                total = self.graph.multiply(
                    self._adjacency(1 / state.layers), total, out, None, sample
                )
        return result

    def _adjacency(self, share: float) -> Factors:
        roots = np.reciprocal(np.sqrt(self.graph.total_degrees))
        return self.graph.factors(roots * np.float32(share), roots)

    @cached_property
    def _of_units(self) -> Floats:
        return self.split.new_slice()

    @cached_property
    def _loss(self) -> SoftmaxLoss:
        """Both ends of an edge must pick each other. A busy source's edges each count for less."""
        graph = self.graph

        def discounts(direction: Relation) -> Floats:
            is_source = (direction in graph.edges.declared) - (
                direction.reversed in graph.edges.declared
            )
            degrees = graph.of_type(graph.total_degrees, direction.source)
            return degrees ** np.float32(-_SOURCE_POWER * (1 + is_source) / 2)

        factors = {
            direction: (np.float32(scale) * discounts(direction), discounts(direction.reversed))
            for direction, scale in graph.scales.items()
        }
        negatives = dict.fromkeys(factors, Negatives(self.config.neg_num or NEGATIVES))
        return SoftmaxLoss(graph, factors, negatives, graph, self.state.temperature)


def _layers(config: Config) -> int:
    return RankingState().layers if config.num_layers is None else config.num_layers


def _lengths(graph: GraphMatrix, scales: Floats, state: RankingState) -> Floats:
    """Return the lengths that unit vectors are given, so that dot products rank."""
    own = scales.clip(min=1e-30) ** -np.float32(state.length_power)
    return own * graph.total_degrees ** np.float32(state.degree_power)


def _fitted_temperature(trial: Trial, units: Floats) -> float:
    """Return the temperature at which a sample of the held-out edges is likeliest."""
    validation, rng, target = trial.validation, np.random.default_rng(0), trial.graph.target
    sources, items = (
        trial.graph.of_type(units, end) for end in (target.source, target.destination)
    )
    held = validation.held
    picked = rng.integers(len(held), size=1024)
    queries = sources[validation.queries[picked]]
    positives = items[held.indices[held.offsets[picked] + rng.integers(held.sizes[picked])]]
    margins = product(queries, items[rng.integers(len(items), size=1024)].T.copy())
    margins -= np.einsum("ij,ij->i", queries, positives)[:, None]

    def loss(temperature: float) -> float:
        return float(np.log(np.exp(margins / np.float32(temperature)).sum(axis=1)).mean())

    # The loss is convex in 1 / temperature, so the best is where it stops falling.
    best = bisect_left(
        range(len(_TEMPERATURES) - 1),
        True,
        key=lambda i: loss(_TEMPERATURES[i + 1]) > loss(_TEMPERATURES[i]),
    )
    return _TEMPERATURES[best]
