"""Tries settings on the validation split, one at a time, and keeps those that raise the recall."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from shardwalk.arrays import Floats
from shardwalk.config.settings import Config
from shardwalk.models.ranking.matrix import GraphMatrix
from shardwalk.models.ranking.recency import trend_ratios, unit_items
from shardwalk.models.ranking.state import RankingState
from shardwalk.models.ranking.validation import Validation
from shardwalk.serving.fold_in import leaned

# A smaller gain than this is likely to be noise.
MIN_GAIN = 1.005
_TRENDS, _WINDOWS = (0.3, 0.6, 1.0), (0.02, 0.2)
_LEANS, _HALF_LIVES = (0.5, 1.5, 4.0), (1.0, 16.0)


class Search:
    """The best state so far, and its recall."""

    def __init__(self, state: RankingState, score: Callable[[RankingState], float]) -> None:
        self.state, self.recall, self.score = state, score(state), score

    def improves(self, **changes: Any) -> bool:
        state = replace(self.state, **changes)
        recall = self.score(state)
        if is_better := recall > MIN_GAIN * self.recall:
            self.state, self.recall = state, recall
        return is_better

    def tries(self, key: str, values: Iterable[Any]) -> bool:
        """Try every value, and tell whether any was better."""
        return bool(sum(self.improves(**{key: value}) for value in values))

    def note_gain(self, name: str, before: float) -> None:
        gain = self.recall / before - 1 if before else 0
        self.state = replace(self.state, gains=self.state.gains | {name: gain})

    def tune_time(self, trend_unit: float = 1.0) -> None:
        """An item's trend to the power `trend_unit` scales its probability in proportion."""
        before = self.recall
        if self.tries("trend", [trend_unit * trend for trend in _TRENDS]):
            self.tries("trend_window", _WINDOWS)
        self.note_gain("trend", before)
        before = self.recall
        if self.tries("lean", _LEANS):
            self.tries("half_life", _HALF_LIVES)
        self.note_gain("recency", before)


@dataclass(frozen=True)
class Trial:
    """What each method tunes itself on, once weights and relations have been decided."""

    validation: Validation
    config: Config
    state: RankingState
    graph: GraphMatrix
    als: Floats
    """What ALS makes of the graph by default. All methods share it, so none may change it."""

    @property
    def is_timed(self) -> bool:
        return self.validation.seen.times is not None

    def scorer(self, vectors: Floats) -> Callable[[RankingState], float]:
        """Return a function that scores these vectors with a state's use of time."""
        graph, validation = self.graph, self.validation
        sources = graph.of_type(vectors, graph.target.source)[validation.queries]
        items = graph.of_type(vectors, graph.target.destination)
        ratios, units = (
            cache(partial(trend_ratios, graph)),
            cache(lambda: unit_items(graph, vectors)),
        )

        def score(state: RankingState) -> float:
            left, right = sources, items
            if state.lean:
                left = leaned(left, validation.seen, units(), state.lean, state.half_life)
            if state.trend:
                right = right * ratios(state.trend_window)[:, None] ** np.float32(state.trend)
            return validation.recall(left, right)

        return score
