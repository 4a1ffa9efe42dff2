"""Ridge regression on groups of features, each of which has its own penalty.

The penalties maximise the marginal likelihood, by MacKay's fixed-point updates. So a group that
says nothing gets a huge penalty, however many groups there are, and no example is set aside.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import Floats
from shardwalk.csr import Csr
from shardwalk.serving.features import multiply

PerGroup = NDArray[np.float64]
FIRST_PENALTY, _MIN_PENALTY = 10.0, 0.1
_ITERATIONS_PER_UPDATE, _MAX_ITERATIONS, _TOLERANCE = 8, 40, 0.02
# The updates converge slowly, so each is lengthened by this power.
_OVERSHOOT = 1.5
# The search fits this many main axes of the targets, and as many random probes.
_AXES = 16


class Ridge:
    """The features of some examples. The targets that it is given must have a mean of 0."""

    def __init__(
        self, groups: Sequence[Csr | Floats], widths: Sequence[int], weights: Floats
    ) -> None:
        self._roots, self._widths = np.sqrt(weights / weights.mean())[:, None], widths
        self._spans = [slice(*ends) for ends in pairwise([0, *np.cumsum(widths)])]
        self._diagonal = np.zeros((sum(widths), 1), np.float32)
        self._dense: list[tuple[slice, Floats]] = []
        rows, columns, values = [np.empty(0, np.uint32)], [np.empty(0, np.uint32)], [weights[:0]]
        for group, span in zip(groups, self._spans, strict=True):
            if isinstance(group, Csr):
                assert group.weights is not None
                rows.append(group.rows)
                columns.append(group.indices + np.uint32(span.start))
                values.append(group.weights * self._roots[rows[-1], 0])
                self._diagonal[span, 0] = np.bincount(
                    group.indices, values[-1] ** 2, span.stop - span.start
                )
            else:
                self._dense.append((span, group * self._roots))
                self._diagonal[span, 0] = np.square(self._dense[-1][1]).sum(axis=0)
        entries = (np.concatenate(rows), np.concatenate(columns), np.concatenate(values))
        self._sparse = _native.SparseMatrix(len(weights), sum(widths), *entries)
        self._transposed = self._sparse.transposed()

    def fit(self, targets: Floats, penalties: PerGroup) -> list[Floats]:
        """Return each group's weights."""
        weights = np.zeros((len(self._diagonal), targets.shape[1]), np.float32)
        self._solve(targets * self._roots, penalties, weights, _MAX_ITERATIONS)
        return [weights[span] for span in self._spans]

    def tune(self, targets: Floats, penalties: PerGroup, updates: int) -> tuple[PerGroup, PerGroup]:
        """Return better penalties, and the share of the variance that each group explains."""
        targets, count = targets * self._roots, len(targets)
        targets = targets @ np.linalg.eigh(targets.T @ targets).eigenvectors[:, -_AXES:]
        # How well a group fits random signs tells how many parameters it has in effect.
        probes = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (count, _AXES))
        both, axes = np.hstack([targets, probes]), targets.shape[1]
        weights = np.zeros((len(self._diagonal), both.shape[1]), np.float32)
        probed = self._transposed_times(probes)
        for _ in range(updates):
            self._solve(both, penalties, weights, _ITERATIONS_PER_UPDATE)
            effective = self._sums(probed * weights[:, axes:]).clip(1e-9) / _AXES
            errors = np.square(targets - self._times(weights)[:, :axes]).sum()
            noise = errors / max(1.0, count - effective.sum())
            wanted = effective * noise / self._sums(np.square(weights[:, :axes])).clip(1e-30)
            change = (wanted / penalties).clip(0.1, 10) ** _OVERSHOOT
            penalties = (penalties * change).clip(_MIN_PENALTY)
        fitted = self._sums(self._transposed_times(targets) * weights[:, :axes])
        # Each effective parameter would fit this much by chance.
        return penalties, (fitted - effective * noise) / max(1e-30, np.square(targets).sum())

    def _solve(
        self, targets: Floats, penalties: PerGroup, weights: Floats, iterations: int
    ) -> None:
        """Improve the weights in place, by conjugate gradients with a Jacobi preconditioner."""
        penalty = np.repeat(penalties, self._widths).astype(np.float32)[:, None]
        inverse = 1 / (self._diagonal + penalty)
        residual = self._transposed_times(targets - self._times(weights)) - penalty * weights
        direction = residual * inverse
        size = _dots(residual, direction)
        enough = _TOLERANCE**2 * size.sum()
        for _ in range(iterations):
            if size.sum() <= enough:
                break
            moved = self._transposed_times(self._times(direction)) + penalty * direction
            step = size / _dots(direction, moved)
            weights += step * direction
            residual -= step * moved
            scaled = residual * inverse
            size, last_size = _dots(residual, scaled), size
            direction *= size / last_size
            direction += scaled

    def _times(self, weights: Floats) -> Floats:
        total = multiply(self._sparse, weights)
        for span, features in self._dense:
            total += features @ weights[span]
        return total

    def _transposed_times(self, values: Floats) -> Floats:
        result = multiply(self._transposed, values)
        for span, features in self._dense:
            result[span] = features.T @ values
        return result

    def _sums(self, values: Floats) -> PerGroup:
        return np.array([values[span].sum(dtype=np.float64) for span in self._spans])


def _dots(left: Floats, right: Floats) -> Floats:
    """Return the dot product of each pair of columns, kept above 0 so that it can divide."""
    return np.maximum(np.einsum("ij,ij->j", left, right), np.float32(1e-30))
