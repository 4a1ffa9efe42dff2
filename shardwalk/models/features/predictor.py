"""Fits one node type's feature model to its trained vectors, and calibrates it."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from shardwalk._native import NO_ROW
from shardwalk.arrays import Floats, lengths
from shardwalk.data.catalogue import Catalogue
from shardwalk.ids import Ids
from shardwalk.models.features.calibration import Lists, best_even_degree, score_metric
from shardwalk.models.features.edge_sample import HELD_EVERY, SAMPLED_NODES, EdgeSample
from shardwalk.models.features.regression import Choice, choose_views, fit_model
from shardwalk.serving.features import FeatureModel, Rows, in_pieces

# A trained vector with this many edges counts half as much in the fit as one with very many.
_HALF_TRUSTED_DEGREE = 20
# The fit takes the nodes with most edges, within these limits. The text's grows with the table.
_MAX_EXAMPLES, _MIN_EXAMPLES = 200_000, 1000
_TEXT_BYTES, _TEXT_SHARE, _NUMBER_BYTES = 4 << 20, 0.02, 32 << 20
_SEARCH_EXAMPLES, _SCORED = 6000, 500
_MIN_HELD, _MAX_COLD_SAMPLE = 10, 20_000


@dataclass(frozen=True)
class Predictor:
    """A calibrated feature model, and the degree at which it counts as much as a node's edges."""

    model: FeatureModel
    even_degree: float
    choices: list[Choice]


def fit_predictor(
    catalogue: Catalogue,
    edges: EdgeSample,
    ids: Ids,
    vectors: Floats,
    partners: Floats,
    cold_rows: NDArray[np.intp],
    choices: list[Choice] | None = None,
) -> Predictor:
    """Fit the catalogue to the `vectors` of `ids`.

    `partners` has a vector for each of `edges.partner_ids`. `cold_rows` are the catalogue's rows
    that have no vector. With `choices`, the search for views and penalties is skipped.
    """
    columns, metric = catalogue.columns, score_metric(partners)
    vector_rows, catalogue_rows = ids.positions_of(edges.ids), catalogue.ids.positions_of(edges.ids)
    nodes = np.flatnonzero((vector_rows != NO_ROW) & (catalogue_rows != NO_ROW))
    # A walk model's scores lie far below 0, and its best ones near 0.
    scores = partners[:_SCORED] @ vectors[:_SCORED].T
    is_centred = bool(scores.mean() < -scores.std() / 2)

    def fitted(some: NDArray[np.intp], chosen: list[Choice]) -> FeatureModel:
        weights = edges.degrees[some] / (edges.degrees[some] + _HALF_TRUSTED_DEGREE) + 1e-6
        rows, targets = Rows(columns, catalogue_rows[some]), vectors[vector_rows[some]]
        return replace(fit_model(rows, targets, weights, chosen, metric), is_centred=is_centred)

    by_degree = nodes[np.argsort(-edges.degrees[nodes], kind="stable")]
    examples = by_degree[: _affordable_examples(catalogue)]
    # The search gives all examples one weight, so it leaves out those whose vectors say little.
    searched = np.sort(examples[: max(len(examples) // 2, _MIN_EXAMPLES)])[:_SEARCH_EXAMPLES]
    if choices is None:
        targets = vectors[vector_rows[searched]] @ metric
        choices = choose_views(Rows(columns, catalogue_rows[searched]), targets)
    model = fitted(examples, choices)

    held = nodes[(nodes < SAMPLED_NODES) & (nodes % HELD_EVERY == 0)]
    others = np.setdiff1d(examples, held)[: max(_SEARCH_EXAMPLES, len(examples) // 4)]
    if min(len(held), len(others)) < _MIN_HELD:
        held, others = searched, searched
    # Moving all vectors alike changes no list, so the scale is found about the centre.
    centre, unaware = model.centre, fitted(others, choices)
    predicted = unaware.predict(Rows(columns, catalogue_rows[held])) - unaware.centre
    own = vectors[vector_rows[held]] - centre
    own_size, size = (np.median(lengths(one @ metric)) for one in (own, predicted))
    scale, even_degree = float(own_size / size) if size else 1.0, 0.0
    if held is not others:
        if choices:
            even_degree = best_even_degree(
                centre + scale * predicted, edges.held_edges.take(held), partners, metric
            )
        if edges.is_ranked:
            sampled = vector_rows[:SAMPLED_NODES]
            sample = vectors[np.where(sampled == NO_ROW, 0, sampled)] - centre
            sample[sampled == NO_ROW] = 0
            lists = Lists(partners[: len(edges.seen)], sample, edges.seen, len(edges.ids))
            scale = lists.fair_scale(predicted) or scale
            if count := math.ceil(len(cold_rows) * len(sample) / len(edges.ids)):
                count = min(count, _MAX_COLD_SAMPLE)
                some = np.random.default_rng(0).choice(cold_rows, count, replace=False)
                cold = np.vstack(
                    [model.predict(Rows(columns, one)) for one in in_pieces(columns, some)]
                )
                scale = min(scale, lists.max_scale(cold - centre) or scale)
    return Predictor(replace(model, scale=scale), even_degree, choices)


def _affordable_examples(catalogue: Catalogue) -> int:
    text = 1 + sum(len(column.texts.text) for column in catalogue.columns)
    numbers = 1 + sum(column.numbers.nbytes for column in catalogue.columns)
    share = min(max(_TEXT_BYTES / text, _TEXT_SHARE), _NUMBER_BYTES / numbers)
    return int(np.clip(share * len(catalogue.ids), _MIN_EXAMPLES, _MAX_EXAMPLES))
