"""Chooses which views of a catalogue count, and how much, and fits the model that uses them."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from shardwalk.arrays import Floats
from shardwalk.models.features.ridge import FIRST_PENALTY, PerGroup, Ridge
from shardwalk.models.features.views import fit_view, parts_of
from shardwalk.serving.features import BINS, FeatureModel, Part, Rows, View

# The parts that explain most are also seen in pairs, as a film's genre is with its decade.
_CROSSED_PARTS = 3
_UPDATES = 3
# A view that explains less than this share of the variance is dropped.
_MIN_EXPLAINED = 2e-3


@dataclass(frozen=True)
class Choice:
    """A view that helps, its penalty, and the share of the targets' variance that it explains."""

    parts: tuple[Part, ...]
    penalty: float
    explained: float


def choose_views(rows: Rows, targets: Floats) -> list[Choice]:
    """Tune the penalties of the single parts, and then again together with the best pairs."""
    targets = targets - targets.mean(axis=0)
    singles = _tuned(rows, targets, [Choice((part,), FIRST_PENALTY, 0) for part in parts_of(rows)])
    coarse = [one for one in singles if one.parts[0][1] in (BINS, "categories")]
    best = sorted(coarse, key=lambda one: -one.explained)[:_CROSSED_PARTS]
    pairs = [Choice(a.parts + b.parts, FIRST_PENALTY, 0) for a, b in combinations(best, 2)]
    return _tuned(rows, targets, singles + pairs)


def fit_model(
    rows: Rows, targets: Floats, weights: Floats, choices: list[Choice], metric: Floats
) -> FeatureModel:
    """Fit the chosen views to examples that count by `weights`."""
    available = set(parts_of(rows))
    specs, mean = [column.spec for column in rows.columns], weights @ targets / weights.sum()
    choices = [choice for choice in choices if set(choice.parts) <= available]
    views = [fit_view(rows, choice.parts) for choice in choices]
    penalties, views = _without_empty(choices, views)
    if not views:
        return FeatureModel(specs, mean, metric)
    matrices = _ridge(rows, views, weights).fit(targets - mean, penalties)
    return FeatureModel(specs, mean, metric, views, matrices)


def _tuned(rows: Rows, targets: Floats, choices: list[Choice]) -> list[Choice]:
    # A term that only one row has tells the search nothing, and most terms are such.
    views = [fit_view(rows, choice.parts, min_count=2) for choice in choices]
    penalties, views = _without_empty(choices, views)
    if not views:
        return []
    ridge = _ridge(rows, views, np.ones(rows.count, np.float32))
    tuned = zip(views, *ridge.tune(targets, penalties, _UPDATES), strict=True)
    return [
        Choice(view.parts, penalty, explained)
        for view, penalty, explained in tuned
        if explained > _MIN_EXPLAINED
    ]


def _without_empty(choices: list[Choice], views: list[View]) -> tuple[PerGroup, list[View]]:
    penalties = [choice.penalty for choice, view in zip(choices, views, strict=True) if view.width]
    return np.array(penalties), [view for view in views if view.width]


def _ridge(rows: Rows, views: list[View], weights: Floats) -> Ridge:
    return Ridge([view.features(rows) for view in views], [view.width for view in views], weights)
