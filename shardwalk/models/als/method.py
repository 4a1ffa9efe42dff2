"""ALS for implicit feedback (Hu, Koren and Volinsky, 2008), for any number of types and relations.

It minimises, over one vector for each node:

    the sum over edges of         weight · (1 - x·y)²
    + the sum over all pairs of   base · share(x) · share(y) · (x·y)²
    + the sum over nodes of       ridge · |x|²

"All pairs" are those of two types that a relation joins. A sweep solves each type in turn, with
the others fixed. In the eigenbasis of their Gram matrix the all-pairs term is diagonal, so a node
costs only as much as its edges.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import Floats, aligned_zeros, padded_width
from shardwalk.config.schema import NodeType, Relation
from shardwalk.config.settings import Config
from shardwalk.machine import instruction_set
from shardwalk.models.dense import gram, in_parallel, product, transform
from shardwalk.models.ranking.matrix import Entries, Factors, GraphMatrix
from shardwalk.models.ranking.method import Method, product_cost
from shardwalk.models.ranking.search import Search, Trial
from shardwalk.models.ranking.split import Split
from shardwalk.models.ranking.state import RankingState
from shardwalk.parallel import as_slice, even_split
from shardwalk.sizing.graph_size import GraphSize

ALL_PAIRS = 15.0
"""A relation's pairs together weigh this many times as much as its edges."""
SHARE_POWER = 0.25
"""A node's share of that weight follows its degree, to this power."""
_SOLVER_STEPS, _EXACT_SOLVER_STEPS = 2, 8
_MAX_DISCOUNT = 0.25
_SEARCH_FACTOR, _SEARCH_STEPS = 1.4, 4
# Tuning seldom gains more than this.
_MAX_TUNING_GAIN = 1.07
# The best of several trials owes this much of its recall to luck.
_LUCK = 1.015


class Als(Method):
    """A step is one sweep. More sweeps than the default overfit."""

    name, steps, min_warm_steps, trial_steps = "als", 4, 1, 16

    @staticmethod
    def working_bytes(graph: GraphSize, row: int) -> float:
        return graph.nodes * row

    @classmethod
    def member_bytes(cls, graph: GraphSize, row: int, members: int, room: float) -> float:
        return 2 * graph.nodes * row / members + min(graph.nodes * row, room / 2)

    @staticmethod
    def step_cost(graph: GraphSize, config: Config) -> float:
        size = padded_width(config.embed_size)
        solving = size * (0.28 * graph.stored_edges + (8 + 0.15 * size) * graph.nodes)
        return product_cost(graph, config) + solving

    @classmethod
    def defaults(cls, graph: GraphMatrix, config: Config, state: RankingState) -> RankingState:
        """Choose the two settings from how evenly the target's edges fall on its items."""
        target = graph.target
        items = graph.degrees[target.reversed].astype(np.float64)
        # A catalogue of this many equally popular items would give as many chance matches.
        catalogue = items.sum() ** 2 / (items * items).sum()
        # The ridge removes singular values below it. Those of pure noise end near this one.
        ends = graph.types[target.source], graph.types[target.destination]
        noise = sum(math.sqrt(len(rows) / graph.pairs[target]) for rows in ends)
        regularization = min(0.6 * noise, 0.35, max(0.13, 6 / math.sqrt(catalogue)))
        # In a large catalogue, the popular items would otherwise use up all the dimensions.
        discount = _MAX_DISCOUNT * min(1, max(0, math.log(catalogue / 1500, 6)))
        return replace(
            state,
            regularization=config.regularization or state.regularization or regularization,
            degree_discount=discount if state.degree_discount is None else state.degree_discount,
        )

    @classmethod
    def tune(cls, trial: Trial, rival: float) -> tuple[RankingState, float]:
        """Choose the use of time, and then move each setting for as long as the recall rises."""
        graph, config = trial.graph, trial.config
        first = cls.defaults(graph, config, replace(trial.state, model=cls.name))
        search = Search(first, trial.scorer(trial.als))
        if trial.is_timed:
            search.tune_time()
        if search.recall * _MAX_TUNING_GAIN < rival:
            return search.state, search.recall
        search.score = lambda state: trial.scorer(cls(graph, config, state).fit())(state)
        for factor in () if config.regularization else (_SEARCH_FACTOR, 1 / _SEARCH_FACTOR):
            for _ in range(_SEARCH_STEPS):
                if not search.improves(regularization=factor * (search.state.regularization or 0)):
                    break
            if search.state.regularization != first.regularization:
                break
        search.improves(degree_discount=abs((first.degree_discount or 0) - _MAX_DISCOUNT / 2))
        return search.state, search.recall / _LUCK

    @classmethod
    def by_default(cls, graph: GraphMatrix, config: Config, split: Split | None = None) -> "Als":
        """Return the ALS that the other models start from."""
        return cls(graph, config, cls.defaults(graph, config, RankingState()), split=split)

    def fit(self, table: Floats | None = None) -> Floats:
        """Make all the sweeps of a cold job, in a table of random rows."""
        table = self.new_tables()[0] if table is None else table
        for number in range(self.steps):
            self.step([table], number, self.steps)
        return table

    def step(self, tables: Sequence[Floats], number: int, total: int) -> float:
        losses = [self.solve(tables[0], node_type, self.frozen) for node_type in self._order]
        return float(self.split.group.sum(np.array([sum(losses)]))[0]) / sum(
            self.graph.pairs.values()
        )

    def vectors(self, table: Floats, is_new: NDArray[np.bool_]) -> Floats:
        """Solve the new nodes alone. A second sweep reaches those with only new neighbours."""
        for node_type in 2 * self._order:
            if is_new[as_slice(self.graph.types[node_type])].any():
                self.solve(table, node_type, ~is_new, _EXACT_SOLVER_STEPS)
        return table

    def solve(
        self,
        table: Floats,
        node_type: NodeType,
        fixed: NDArray[np.bool_] | None = None,
        solver_steps: int = _SOLVER_STEPS,
    ) -> float:
        """Improve one type's rows, but not the `fixed`. Return their part of the loss before."""
        graph, split, kernels = self.graph, self.split, instruction_set()
        diagonal, basis = self._eigenbasis(table, node_type)
        back, others = basis.T.copy(), self._bases[node_type]
        for other in others:
            transform(
                graph.pool, split.of_type(table, other), basis, split.of_type(self._rotated, other)
            )
        values, rotated = (split.of_type(one, node_type) for one in (table, self._rotated))
        first = split.share[node_type].start

        def solve_block(rows: range, terms: list[tuple[Entries, Floats]]) -> float:
            at = slice(rows.start - first, rows.stop - first)
            nodes = as_slice(graph.types[node_type][as_slice(rows)])
            own = product(values[at], basis, None if node_type in others else rotated[at])
            loss = _native.solve_least_squares(
                terms,
                diagonal,
                self._shares[nodes],
                self._ridges[nodes],
                solver_steps,
                own,
                kernels,
            )
            if node_type in others:
                # Neighbours that all moved at once would overshoot, so each goes half the way.
                own += rotated[at]
                own /= 2
            if fixed is None:
                product(own, back, values[at])
            else:
                np.copyto(values[at], product(own, back), where=~fixed[nodes, None])
            return loss

        if not split.is_whole and table.itemsize * table.shape[1] * graph.nodes > split.room / 2:
            return sum(solve_block(*block) for block in self._fetched_blocks(node_type))
        whole = {other: split.whole_type(self._rotated, other, self._whole) for other in others}

        def solve_with_whole(rows: range) -> float:
            terms = [
                (graph.entries(one, rows, self._factors), whole[one.destination])
                for one in graph.leaving(node_type)
            ]
            return solve_block(rows, terms)

        blocks = graph.blocks(node_type, within=split.share[node_type])
        return sum(in_parallel(graph.pool, solve_with_whole, blocks))

    def _fetched_blocks(
        self, node_type: NodeType
    ) -> Iterator[tuple[range, list[tuple[Entries, Floats]]]]:
        """Where a member has no room for whole types, fetch only each block's neighbours."""
        graph, split, leaving = self.graph, self.split, self.graph.leaving(node_type)
        # A row is held as it is, and twice more on its way.
        most = split.room / 2 / (3 * self._rotated.itemsize * self._rotated.shape[1])
        count = math.ceil(sum(graph.pairs[one] for one in leaving) / split.group.size / most)
        share = split.share[node_type]
        for rows in (share[as_slice(even_split(len(share), n, count))] for n in range(count)):
            terms: list[tuple[Entries, Floats]] = []
            for direction in leaving:
                offsets, columns, weights, left, right = graph.entries(
                    direction, rows, self._factors
                )
                assert right is not None
                wanted, places = np.unique(columns, return_inverse=True)
                vectors = split.some_of_type(self._rotated, direction.destination, wanted)
                entries = offsets, places.astype(np.uint32), weights, left, right[wanted]
                terms.append((entries, vectors))
            if rows:
                yield rows, terms

    def _eigenbasis(self, table: Floats, node_type: NodeType) -> tuple[Floats, Floats]:
        """Diagonalise the all-pairs term of a type. The padding is left as it is."""
        split, width, size = self.split, table.shape[1], self.config.embed_size
        total = np.zeros((width, width))
        for other, base in self._bases[node_type].items():
            shares = self.graph.of_type(self._shares, other)[as_slice(split.share[other])]
            total += base * gram(self.graph.pool, split.of_type(table, other), shares)
        split.group.sum(total)
        # Another processor may give an eigenvector another sign, so all take member 0's.
        both = np.zeros((width + 1, width), np.float32)
        values, basis = both[0], both[1:]
        if split.group.rank == 0:
            np.fill_diagonal(basis, 1)
            values[:size], basis[:size, :size] = np.linalg.eigh(total[:size, :size])
        split.group.sum(both)
        return values.clip(min=0), basis

    @cached_property
    def _order(self) -> list[NodeType]:
        first = self.target.source
        return sorted(filter(self.graph.leaving, self.graph.types), key=lambda name: name != first)

    @cached_property
    def _rotated(self) -> Floats:
        return self.split.new_rows()

    @cached_property
    def _whole(self) -> Floats:
        """Where a member receives the others' rotated rows."""
        count = 0 if self.split.is_whole else self.graph.nodes
        return aligned_zeros(count, self._rotated.shape[1], np.empty)

    @cached_property
    def _factors(self) -> Factors:
        discounts = self.graph.total_degrees.clip(min=1) ** -np.float32(self.state.degree_discount)
        return self.graph.factors(discounts, discounts)

    @cached_property
    def _edge_weights(self) -> dict[Relation, Floats]:
        return {one: self.graph.row_sums(one, self._factors) for one in self.graph.scales}

    @cached_property
    def _shares(self) -> Floats:
        """They have a mean of 1 within each type."""
        shares = self.graph.total_degrees ** np.float32(SHARE_POWER)
        for node_type in self._order:
            of_type = self.graph.of_type(shares, node_type)
            of_type /= of_type.mean()
        return shares

    @cached_property
    def _bases(self) -> dict[NodeType, dict[NodeType, float]]:
        """The mean weight of a pair, for each two types that a relation joins."""
        types = self.graph.types
        bases: dict[NodeType, dict[NodeType, float]] = {name: {} for name in types}
        for direction, weights in self._edge_weights.items():
            ours, other = bases[direction.source], direction.destination
            base = ALL_PAIRS * float(weights.mean(dtype=float)) / len(types[other])
            ours[other] = ours.get(other, 0) + base
        return bases

    @cached_property
    def _ridges(self) -> Floats:
        """A node's ridge follows its total weight, so one setting suits graphs of any size."""
        graph, totals = self.graph, np.zeros(self.graph.nodes, np.float32)
        for direction, weights in self._edge_weights.items():
            shares = graph.of_type(self._shares, direction.source)
            graph.of_type(totals, direction.source)[:] += (
                weights + ALL_PAIRS * weights.mean() * shares
            )
        return (totals * np.float32(self.state.regularization) / (1 + ALL_PAIRS)).clip(min=1e-30)
