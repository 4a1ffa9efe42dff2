"""Trains vectors whose dot products reproduce the teacher's list for each source.

On small, dense logs EASE ranks better than any model of 64 dimensions that is fitted to the edges.
But 64 dimensions can hold the top of its lists, if they are trained on those instead.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from shardwalk._native import NO_ROW
from shardwalk.arrays import Floats, lengths, padded_width
from shardwalk.config.schema import NodeType, Relation
from shardwalk.config.settings import Config
from shardwalk.csr import Csr, filtered, grouped, transposed
from shardwalk.models.als.method import Als
from shardwalk.models.dense import normalise
from shardwalk.models.ease.teacher import Teacher, item_count
from shardwalk.models.ranking.edges import Edges
from shardwalk.models.ranking.matrix import GraphMatrix
from shardwalk.models.ranking.method import AdamMethod, rate_share
from shardwalk.models.ranking.recency import apply_time
from shardwalk.models.ranking.search import Search, Trial
from shardwalk.models.ranking.softmax import Negatives, SoftmaxLoss
from shardwalk.models.ranking.split_loss import split_gradient
from shardwalk.models.ranking.state import K, RankingState
from shardwalk.models.seeds import pick_pairs
from shardwalk.parallel import as_slice, even_split
from shardwalk.sizing.graph_size import GraphSize

LIST_LENGTH, NEGATIVES = 80, 1024
_RANK_WEIGHTS = (1 + np.arange(LIST_LENGTH, dtype=np.float32) / 12) ** -2
# A source's own edges count a little too. That keeps an item close to its sources, for fold-in.
_OWN_SHARE = 0.15
_TEMPERATURE = 0.08
_SOURCE_STEP, _ITEM_STEP, _WARM_SHARE = 0.24, 0.12, 0.5
# Without it, noise would build up over many warm jobs in all that the lists leave open.
_WEIGHT_DECAY = 0.03
_UNIFORM_SHARE = 0.15
_LIST_BYTES, _MAX_SOURCES = 90 * LIST_LENGTH, 500_000
# Each member that makes lists must invert the matrix for itself.
_MAX_TEACHERS = 4
_ALS_SHARES = (0.3, 1.0, 3.0)


class Ease(AdamMethod):
    """The target's two types start from ALS, and learn the lists. Other types keep ALS's rows."""

    name, steps, min_warm_steps, trial_steps = "ease", 24, 16, 12
    momentum, square_decay, learns_time = 0.8, 0.95, True
    fold_in_ridge = 0.5

    @staticmethod
    def working_bytes(graph: GraphSize, row: int) -> float:
        sources, items = _ends(graph)
        inverse = 7 * item_count(graph.edges, sources, items) ** 2
        return 2 * graph.nodes * row + max(inverse, _LIST_BYTES * sources)

    @classmethod
    def member_bytes(cls, graph: GraphSize, row: int, members: int, room: float) -> float:
        """Every member has all the lists, and ALS's whole table."""
        return cls.working_bytes(graph, row) + super().member_bytes(graph, row, members, room)

    @staticmethod
    def step_cost(graph: GraphSize, config: Config) -> float:
        """It includes a step's share of the teacher."""
        sources, items = _ends(graph)
        teacher = 0.015 * item_count(graph.edges, sources, items) ** 3
        return 0.09 * padded_width(config.embed_size) * NEGATIVES * sources + teacher / Ease.steps

    @staticmethod
    def suits(target: Relation, counts: Mapping[NodeType, int], row: int, memory: int) -> bool:
        sources = counts[target.source]
        fits = _LIST_BYTES * sources + 2 * row * sum(counts.values()) <= 0.7 * memory
        return target.source != target.destination and sources <= _MAX_SOURCES and fits

    @classmethod
    def tune(cls, trial: Trial, rival: float) -> tuple[RankingState, float]:
        """Score the teacher's own lists, which takes no training. The vectors keep that recall."""
        teacher, validation = Teacher(trial.graph, trial.als), trial.validation
        search = Search(
            replace(trial.state, model=cls.name, als_share=_ALS_SHARES[0]),
            lambda state: validation.recall_of(teacher.best(validation.queries, K, state)),
        )
        if trial.is_timed:
            search.tune_time()
        for share in _ALS_SHARES[1:]:
            if not search.improves(als_share=share):
                break
        return search.state, search.recall

    def start(self, table: Floats) -> None:
        target, split = self.target, self.split
        table[:] = split.own(self._als)
        normalise(self.graph.pool, split.of_type(table, target.source))
        split.of_type(table, target.destination)[:] /= self._item_length

    def step(self, tables: Sequence[Floats], number: int, total: int) -> float:
        rng = np.random.default_rng([self.seed, number])
        # A longer job takes smaller steps, so that it fits the lists more finely.
        shrink, split = np.float32(min(1, self.steps / total)), self.split
        decays = np.minimum(self._rates / 4, _WEIGHT_DECAY) * shrink * rate_share(number, total)
        if self.frozen is not None:
            decays[split.own(self.frozen)] = 0
        np.multiply(tables[0], 1 - decays[:, None], out=tables[0])
        columns, gradient = self._slices
        loss = split_gradient(
            self._loss, split, split.to_columns(tables[0], columns), gradient, rng
        )
        self.apply(tables, split.to_rows(gradient), self._rates * shrink, number, total)
        return loss

    def vectors(self, table: Floats, is_new: NDArray[np.bool_]) -> Floats:
        """Solve new nodes as ALS would, and correct that by a regression on the trained nodes."""
        als = Als.by_default(self.graph, self.config)
        for node_type, rows in 2 * list(self.graph.types.items()):
            new, own = is_new[as_slice(rows)], table[as_slice(rows)]
            if not new.any() or not self.graph.leaving(node_type):
                continue
            solved = table.copy()
            solved[as_slice(rows)] = 0
            als.solve(solved, node_type, solver_steps=8)
            guesses = solved[as_slice(rows)]
            known, wanted = (one[~new][:20_000].astype(np.float64) for one in (guesses, own))
            gram = known.T @ known
            gram[np.diag_indices_from(gram)] += 1e-3 * gram.diagonal().mean() + 1e-30
            own[new] = guesses[new] @ np.linalg.solve(gram, known.T @ wanted)
        return table

    @cached_property
    def _teaching(self) -> tuple[Floats, GraphMatrix]:
        """Return ALS's vectors with time applied, and the teacher's lists as a graph.

        An edge of that weighs more the higher it ranks. A resumed or warm job works both out
        afresh, because its table has moved on.
        """
        graph, target, split = self.graph, self.target, self.split
        als = split.whole(Als.by_default(graph, self.config, split).fit())
        sources = np.arange(len(graph.types[target.source]), dtype=np.uint32)
        rank, teachers = split.group.rank, min(split.group.size, _MAX_TEACHERS)
        best = sources[:0]
        if rank < teachers:
            ours = sources[as_slice(even_split(len(sources), rank, teachers))]
            best = Teacher(graph, als).best(ours, LIST_LENGTH, self.state).ravel()
        best = split.group.concatenate(best).reshape(len(sources), -1)
        apply_time(graph, self.state, als)
        own = self._own_edges()
        sizes = own.sizes.clip(min=1).astype(np.float32)
        # They are never negatives, so their scores would rise without end in a long job.
        share = _OWN_SHARE * min(1, self.steps / (self.config.epochs or self.steps))
        own_weights = share * _RANK_WEIGHTS.sum() / np.sqrt(sizes * sizes.mean())
        rows, ranks = np.nonzero(best != NO_ROW)
        items = np.r_[best[rows, ranks], own.indices]
        weights = np.r_[_RANK_WEIGHTS[ranks], own_weights[own.rows]]
        # Grouping by item and then transposing leaves each source's list sorted.
        by_item = grouped(
            items, np.r_[sources[rows], own.rows], weights, len(graph.types[target.destination])
        )
        lists = transposed(by_item, len(sources))
        edges = Edges.held(graph.edges.counts, {target: lists}, [target])
        plain = RankingState(target=str(target), weighting="raw")
        return als, GraphMatrix(edges, plain, self.config, graph.pool)

    def _own_edges(self) -> Csr:
        """Return the sources' own edges, thinned to about as many as their lists have."""
        graph, target, pieces = self.graph, self.target, []
        share = LIST_LENGTH * len(graph.types[target.source]) / graph.pairs[target]
        for block in graph.blocks(target.source, parts=1):
            lists = graph.lists(target, block)
            is_kept = pick_pairs(lists.rows + block.start, lists.indices, 0, min(share, 1 - 1e-9))
            pieces.append(filtered(Csr(lists.offsets, lists.indices), is_kept))
        return Csr.join(pieces)

    @property
    def _als(self) -> Floats:
        return self._teaching[0]

    @property
    def _lists(self) -> GraphMatrix:
        return self._teaching[1]

    @cached_property
    def _slices(self) -> tuple[Floats, Floats]:
        """Memory is only taken once it is written, so one process does not pay for the first."""
        return self.split.new_slice(), self.split.new_slice()

    @cached_property
    def _loss(self) -> SoftmaxLoss:
        """Negatives are mostly the items of other lists, since those are the ones that intrude."""
        lists, target = self._lists, self.target
        chances = lists.degrees[target.reversed] ** np.float32(0.75)
        chances = (1 - _UNIFORM_SHARE) * chances / chances.sum() + _UNIFORM_SHARE / len(chances)
        size = min(NEGATIVES, len(chances))
        # A group gains nothing by drawing an item twice.
        for _ in range(5):
            chances = np.minimum(chances / chances.sum(), np.float32(1 / size))
        ones = np.ones(lists.nodes, np.float32)
        negatives = {target: Negatives(size, chances)}
        return SoftmaxLoss(lists, lists.factors(ones, ones), negatives, self.graph, _TEMPERATURE)

    @cached_property
    def _item_length(self) -> float:
        """The mean length of a listed item's vector in ALS."""
        target = self.target
        items = lengths(self.graph.of_type(self._als, target.destination))
        return float(np.average(items, weights=self._lists.degrees[target.reversed]))

    @cached_property
    def _rates(self) -> Floats:
        """An item's steps follow its length, so that a rare one is not thrown about."""
        graph, target = self.graph, self.target
        rates = np.zeros(graph.nodes, np.float32)
        items = lengths(graph.of_type(self._als, target.destination)) / self._item_length
        graph.of_type(rates, target.source)[:] = _SOURCE_STEP
        graph.of_type(rates, target.destination)[:] = _ITEM_STEP * items
        return self.split.own(rates) * np.float32(_WARM_SHARE if self.state.row_length else 1)


def _ends(graph: GraphSize) -> tuple[int, int]:
    """Count the sources and the items of the largest relation, which stands for the target."""
    relation = max(graph.relations, key=lambda one: graph.relations[one].edges)
    return graph.types[relation.source], graph.types[relation.destination]
