"""Makes a source's vector from its items, for users and sessions that training never saw.

It needs only the items' published vectors. Training and `infer` weigh edges and lean towards the
latest items with the same functions.
"""

from typing import Literal

import msgspec
import numpy as np

from shardwalk import _native
from shardwalk.arrays import Floats, aligned_zeros, inverse_lengths, padded_width, unit_rows
from shardwalk.csr import Csr, merged
from shardwalk.machine import instruction_set

WeightingKind = Literal["none", "log", "raw"]
MAX_LATER = 255
"""The low byte of an entry's time counts its source's later items, up to this."""
_SOLVER_STEPS = 24
_ALL_PAIRS, _SHARE_POWER = 30.0, 0.25
_GRAM_ROWS = 1 << 16


class Weighting(msgspec.Struct, frozen=True):
    """How far a pair's total weight counts. No weight counts for more than `cap` would."""

    kind: WeightingKind = "raw"
    median: float = 1.0
    cap: float = 1e30

    def apply(self, lists: Csr) -> Csr:
        """The lists must have no repeats."""
        if lists.weights is None or self.kind == "none":
            return Csr(lists.offsets, lists.indices, None, lists.times)
        weights = lists.weights.clip(max=np.float32(self.cap))
        weights /= np.float32(self.median)
        if self.kind == "log":
            np.log2(1 + weights, out=weights)
        return Csr(lists.offsets, lists.indices, weights, lists.times)


class FoldIn(msgspec.Struct, frozen=True):
    """A model's recipe for one relation. By default it is the weighted mean of the items."""

    weighting: Weighting = Weighting()
    mean_degree: float | None = None
    """Of the trained sources. If it is set, the vector is a least-squares fit, as in ALS."""
    lean: float = 0.0
    half_life: float = 4.0
    ridge: float = 0.3
    """Of the fit, as a share of the items' mean eigenvalue."""


def recency_weights(lists: Csr, half_life: float) -> Floats:
    """Return a weight for each entry, which halves for every `half_life` later items."""
    assert lists.times is not None
    return np.exp2((lists.times & MAX_LATER) / np.float32(-half_life))


def weighted_sums(lists: Csr, weights: Floats | None, vectors: Floats) -> Floats:
    """Sum each list's vectors, which must be padded."""
    sums = aligned_zeros(len(lists), vectors.shape[1], np.empty)
    entries = lists.offsets, lists.indices, weights, None, None
    _native.propagate([(entries, vectors)], sums[:0], sums, instruction_set())
    return sums


def leaned(
    sources: Floats, lists: Csr, unit_items: Floats, lean: float, half_life: float
) -> Floats:
    """Turn each source's direction towards its latest items, which count `lean` times as much."""
    latest = weighted_sums(lists, recency_weights(lists, half_life), unit_items)
    return unit_rows(sources) + np.float32(lean) * unit_rows(latest)


class FoldInSolver:
    """One recipe with one table of items. It never changes, so threads may share it."""

    def __init__(self, fold_in: FoldIn, items: Floats, degrees: Floats | None = None) -> None:
        self._fold_in, self._items, self._size = fold_in, items, items.shape[1]
        width = padded_width(self._size)
        self._gram = np.zeros(width, np.float32)
        self._basis = np.eye(self._size, width, dtype=np.float32)
        if fold_in.mean_degree is not None:
            # Rows are in random order, so the first are a fair sample.
            sample = items[:_GRAM_ROWS].astype(np.float64)
            shares = (
                np.ones(len(sample)) if degrees is None else degrees[:_GRAM_ROWS] ** _SHARE_POWER
            )
            gram = (sample.T * (shares / shares.sum())) @ sample
            values, self._basis[:, : self._size] = np.linalg.eigh(gram)
            self._gram[: self._size] = values.clip(min=0)
        self._ridge = fold_in.ridge * float(self._gram.sum()) / self._size + 1e-30

    def vectors(self, histories: Csr, priors: Floats | None = None) -> Floats:
        """Return a vector for each history, whose items come oldest first and may repeat.

        A prior is a vector that the source had before, or zeros. A longer history outweighs it.
        """
        return self.vectors_of_pairs(_pairs(histories), priors)

    def vectors_of_pairs(self, lists: Csr, priors: Floats | None = None) -> Floats:
        """Do the same for lists that are already merged, and have their times if they are known."""
        recipe = self._fold_in
        lists, items = self._gathered(lists)
        vectors = self._fitted(lists, items)
        if priors is not None:
            shares = (lists.sizes / (lists.sizes + (recipe.mean_degree or 10)))[:, None]
            vectors = shares * unit_rows(vectors) + (1 - shares) * unit_rows(priors @ self._basis)
            vectors = vectors.astype(np.float32)
        if recipe.lean and lists.times is not None:
            vectors = leaned(vectors, lists, unit_rows(items), recipe.lean, recipe.half_life)
        elif recipe.mean_degree is not None:
            vectors = unit_rows(vectors)
        found: Floats = vectors @ self._basis.T
        return found if priors is None else np.where(lists.sizes[:, None] > 0, found, priors)

    def contributions(self, history: Csr, item: int) -> Floats:
        """Split one history's score of an item among its entries. Repeats share theirs equally."""
        recipe, pairs = self._fold_in, _pairs(history)
        lists, items = self._gathered(pairs)
        assert lists.weights is not None
        # Column i is what the pair i adds to the source's vector.
        parts = items.T * lists.weights.astype(np.float64)
        if recipe.mean_degree is not None:
            diagonal = self._masses(lists)[0] * (self._gram + self._ridge)
            parts = np.linalg.solve(parts @ items + np.diag(diagonal), parts)
        if recipe.lean or recipe.mean_degree is not None:
            parts *= inverse_lengths(parts.sum(axis=1)[None].astype(np.float32))
        if recipe.lean:
            latest = unit_rows(items).T * recency_weights(lists, recipe.half_life)
            parts += recipe.lean * latest * inverse_lengths(latest.sum(axis=1)[None])
        places = np.searchsorted(pairs.indices, history.indices)
        scores = (self._items[item] @ self._basis) @ parts / np.bincount(places)
        return np.asarray(scores[places], np.float32)

    def _gathered(self, lists: Csr) -> tuple[Csr, Floats]:
        """Return the lists with their final weights, and their own small table of rotated items."""
        weights = self._fold_in.weighting.apply(lists).weights
        weights = np.ones(len(lists.indices), np.float32) if weights is None else weights
        # The weights of a mean add up to 1, and those of a fit average 1.
        totals = np.bincount(lists.rows, weights, len(lists)).clip(min=1e-30)
        wanted = 1 if self._fold_in.mean_degree is None else lists.sizes
        weights = (weights * (wanted / totals)[lists.rows]).astype(np.float32)
        rows, places = np.unique(lists.indices, return_inverse=True)
        items = aligned_zeros(len(rows), len(self._gram), np.empty)
        np.matmul(self._items[rows], self._basis, out=items)
        return Csr(lists.offsets, places.astype(np.uint32), weights, lists.times), items

    def _fitted(self, lists: Csr, items: Floats) -> Floats:
        if self._fold_in.mean_degree is None or not len(items):
            return weighted_sums(lists, lists.weights, items)
        vectors, masses = aligned_zeros(len(lists), items.shape[1]), self._masses(lists)
        ones = np.ones(len(lists), np.float32), np.ones(len(items), np.float32)
        terms = [((lists.offsets, lists.indices, lists.weights, *ones), items)]
        ridges = masses * np.float32(self._ridge)
        _native.solve_least_squares(
            terms, self._gram, masses, ridges, _SOLVER_STEPS, vectors, instruction_set()
        )
        return vectors

    def _masses(self, lists: Csr) -> Floats:
        """What all items together weigh for each source, beside its own."""
        mean = self._fold_in.mean_degree or 1
        masses = _ALL_PAIRS * mean * (lists.sizes.clip(min=1) / mean) ** _SHARE_POWER
        return np.asarray(masses, np.float32)


def _pairs(histories: Csr) -> Csr:
    """Sort and merge histories, and note for each item how many others came after it."""
    rows, indices = histories.rows, histories.indices
    order = np.lexsort((indices, rows))
    is_last = np.ones(len(order), bool)
    is_last[order[:-1]] = (np.diff(rows[order]) != 0) | (np.diff(indices[order]) != 0)
    so_far = np.cumsum(is_last)
    later = (so_far[histories.offsets[1:][rows] - 1] - so_far).clip(max=MAX_LATER)
    weights = None if histories.weights is None else histories.weights[order]
    return merged(Csr(histories.offsets, indices[order], weights, later[order].astype(np.uint16)))
