"""Fits the views of a catalogue's rows: their vocabularies, quantiles and principal axes."""

from collections.abc import Iterator

import numpy as np

from shardwalk.serving.features import BINS, VECTOR, Part, Rows, View
from shardwalk.serving.terms import RANKS

_MAX_TERMS = 1 << 16
_MAX_AXES = 256


def parts_of(rows: Rows) -> Iterator[Part]:
    """List the ways in which the columns can be seen, one column at a time."""
    for at, column in enumerate(rows.columns):
        if column.present.any():
            terms, numbers = rows.cut(at)
            yield from ((at, name) for name in terms)
            if column.spec.kind == "vector":
                yield at, VECTOR
            elif numbers is not None and not np.isnan(numbers).all():
                yield at, BINS


def fit_view(rows: Rows, parts: tuple[Part, ...], min_count: int = 1) -> View:
    """Fit a view to some rows. It leaves out the terms that they have under `min_count` times."""
    view = View(parts, {})
    if view.is_dense:
        return _with_axes(view, rows)
    for column, name in parts:
        if name == BINS and (numbers := rows.cut(column)[1]) is not None:
            shares = np.arange(1, RANKS) / RANKS
            view.arrays[f"quantiles {column}"] = np.nanquantile(numbers, shares, method="lower")
    keys, counts = np.unique(view.terms(rows).keys, return_counts=True)
    kept = np.sort(np.argsort(-counts, kind="stable")[:_MAX_TERMS])
    kept = kept[counts[kept] >= min_count]
    # The last entry is for any term that is not in the vocabulary.
    idf = 1 + np.log((1 + rows.count) / (1 + np.append(counts[kept], 1).clip(max=rows.count)))
    view.arrays.update(keys=keys[kept], idf=idf.astype(np.float32))
    return view


def _with_axes(view: View, rows: Rows) -> View:
    """Standardise a vector and turn it to its main axes, on which the solver converges fast."""
    column = rows.columns[view.parts[0][0]]
    given = column.numbers[column.present]
    deviations = given.std(axis=0, dtype=np.float64)
    view.arrays["means"] = given.mean(axis=0, dtype=np.float64)
    view.arrays["deviations"] = np.where(deviations, deviations, 1)
    values = view.standardised(rows)
    span = np.eye(values.shape[1], min(values.shape[1], _MAX_AXES), dtype=np.float32)
    if len(span) > _MAX_AXES:
        sketch = np.random.default_rng(0).standard_normal(span.shape, np.float32)
        span = np.linalg.qr(values.T @ (values @ sketch)).Q
    within = values @ span
    axes = span @ np.linalg.eigh(within.T @ within).eigenvectors
    view.arrays["axes"] = (axes.T / np.sqrt(len(span))).astype(np.float32)
    return view
