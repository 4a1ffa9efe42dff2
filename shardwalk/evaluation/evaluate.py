"""Scores an embeddings folder on the config's held-out data."""

from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from shardwalk._native import NO_ROW
from shardwalk.arrays import Floats, RowArray
from shardwalk.config.settings import Config
from shardwalk.csr import Csr
from shardwalk.errors import UserError
from shardwalk.evaluation.baselines import edge_counts, item_to_item, most_popular
from shardwalk.evaluation.labels import score_labels
from shardwalk.evaluation.queries import HeldOutQueries, scored_relation
from shardwalk.evaluation.scores import Baseline, DegreeGroup, EdgeScores, ItemGroup, Scores
from shardwalk.events import log
from shardwalk.formats.embeddings import EmbeddingsReader
from shardwalk.graph.client import GraphClient
from shardwalk.models.export import GraphOpener
from shardwalk.parallel import Pool, as_slice, chunks
from shardwalk.serving.ranking import hits_in, looked_up, places_of, score_lists, top_k

_AUC_COMPARISONS = 400_000
_DEGREE_GROUPS = 5
_FEW_EDGES = 5


def evaluate(
    config: Config,
    folder: Path,
    open_graph: GraphOpener,
    pool: Pool,
    other_ks: Collection[int] = (),
    allow_leak: bool = False,
) -> Scores:
    """Scores a folder. `allow_leak` is for the gate, which a score that is too high cannot harm."""
    if config.eval is None:
        remedy = "Add `eval: {test: held_out.tsv}` to it."
        raise UserError("eval", "the config names no held-out data", remedy)
    with EmbeddingsReader(folder) as stored:
        labels = score_labels(config, stored) if config.eval.labels else None
        if not config.eval.has_edges:
            return Scores(labels=labels)
        log.debug(
            "Scoring on %s", config.eval.test or f"the {config.eval.hold_out:.0%} of edges held out"
        )
        with open_graph() as graph:
            may_leak = config.eval.hold_out and stored.manifest.graph != graph.fingerprint
            if may_leak and not allow_leak:
                cause = (
                    "these vectors were not trained on today's edges with this eval.hold_out, "
                    "so they may have seen the answers"
                )
                raise UserError(folder, cause, "Run `shardwalk run` with this config.")
            return replace(_score_edges(config, stored, graph, pool, other_ks), labels=labels)


def _score_edges(
    config: Config,
    stored: EmbeddingsReader,
    graph: GraphClient,
    pool: Pool,
    other_ks: Collection[int],
) -> Scores:
    """Ranks every destination for each held-out source. A node with no vector is a miss."""
    assert config.eval is not None
    relation, k = scored_relation(config), config.eval.k
    items = stored.read(relation.destination)
    queries = HeldOutQueries.of(config, graph, items.ids)
    values, found = stored.look_up(relation.source, queries.ids)
    numbers = queries.items.positions_of(items.ids)
    places = places_of(numbers, len(queries.items))
    seen, answers = queries.seen.renumbered(places), queries.answers

    best = looked_up(numbers, top_k(values, items.values, seen, max([k, *other_ks]), pool))
    best[~found] = NO_ROW
    everyone = np.arange(len(best))
    recalls = {one: float(_recalls(everyone, best[:, :one], answers).mean()) for one in other_ks}
    best = best[:, :k]
    counts, recent = edge_counts(graph, relation)
    weights = graph.weighted_degrees(relation, incoming=True)
    lists = {"popularity": (everyone, most_popular(weights, queries, k, pool))}
    if recent is not None:
        lists["recent_popularity"] = everyone, most_popular(recent, queries, k, pool)
    lists["item_to_item"] = item_to_item(graph, relation, queries, k, pool)
    degrees = np.zeros(len(queries.items))
    degrees[: len(counts)] = np.maximum(counts, weights > 0)
    catalogue = max(len(items.ids), graph.summary.type(relation.destination).count)

    def ranking(asked: NDArray[np.intp], ranked: RowArray) -> dict[str, float]:
        listed = int(np.count_nonzero(np.bincount(ranked[ranked != NO_ROW])))
        return asdict(score_lists(ranked, answers.take(asked))) | {"coverage": listed / catalogue}

    ours = _recalls(everyone, best, answers)
    baselines = {
        name: Baseline(
            **ranking(asked, ranked), queries=len(asked), vectors_recall=float(ours[asked].mean())
        )
        for name, (asked, ranked) in lists.items()
    }
    theirs = {name: _recalls(asked, ranked, answers) for name, (asked, ranked) in lists.items()}
    known = np.flatnonzero(found)
    figures: dict[str, Any] = ranking(everyone, best)
    edges = EdgeScores(
        **figures,
        queries=len(best),
        etype=str(relation),
        k=k,
        link_auc=_link_auc(
            values[known], items.values, answers.renumbered(places).take(known), seen.take(known)
        ),
        queries_without_vector=len(best) - len(known),
        items_without_vector=len(np.unique(answers.indices[places[answers.indices] == NO_ROW])),
        pairs_in_training=queries.pairs_in_training,
        baselines=baselines,
        by_degree=_by_degree(queries.degrees, ours, theirs),
        by_item_degree=_by_item_degree(degrees, best, answers),
    )
    curves = {
        name: (hits_in(ranked, answers.take(asked)) / answers.sizes[asked, None])
        .mean(axis=0)
        .cumsum()
        .tolist()
        for name, (asked, ranked) in ({"vectors": (everyone, best)} | lists).items()
    }
    return Scores(edges, recalls=recalls, curves=curves)


def _recalls(asked: NDArray[np.intp], ranked: RowArray, answers: Csr) -> NDArray[np.float64]:
    """Returns the recall for each query, or NaN for one that was not asked."""
    recalls = np.full(len(answers), np.nan)
    recalls[asked] = hits_in(ranked, answers.take(asked)).sum(axis=1) / answers.sizes[asked]
    return recalls


def _by_degree(
    degrees: NDArray[np.int64], ours: NDArray[np.float64], theirs: dict[str, NDArray[np.float64]]
) -> list[DegreeGroup]:
    """Splits the queries into groups of similar size, and one for those with no training edge."""
    cuts = np.quantile(
        degrees[degrees > 0] if degrees.any() else degrees,
        np.arange(1, _DEGREE_GROUPS) / _DEGREE_GROUPS,
    )
    numbers = np.searchsorted([0, *cuts], degrees)
    groups = []
    for number in np.unique(numbers):
        within = numbers == number
        others = {
            name: float(np.nanmean(of[within]))
            for name, of in theirs.items()
            if not np.isnan(of[within]).all()
        }
        least, most = int(degrees[within].min()), int(degrees[within].max())
        groups.append(
            DegreeGroup(least, most, int(within.sum()), float(ours[within].mean()), others)
        )
    return groups


def _by_item_degree(degrees: NDArray[np.float64], best: RowArray, answers: Csr) -> list[ItemGroup]:
    """Gives the share of held-out edges that are found, for items with no, few and many edges."""
    groups = np.searchsorted([0, _FEW_EDGES], degrees)
    asked, found, listed = (
        np.bincount(groups[items], minlength=3)
        for items in (answers.indices, best[hits_in(best, answers)], best[best != NO_ROW])
    )
    names = ("none", f"1 to {_FEW_EDGES}", f"over {_FEW_EDGES}")
    return [
        ItemGroup(
            name,
            int(asked[at]),
            float(found[at] / asked[at]),
            float(listed[at] / max(1, listed.sum())),
        )
        for at, name in enumerate(names)
        if asked[at]
    ]


def _link_auc(sources: Floats, items: Floats, answers: Csr, seen: Csr) -> float | None:
    """How often a held-out item outscores a random one that its source has no edge to."""
    if not len(answers.indices):
        return None
    rng = np.random.default_rng(0)
    pairs = rng.integers(len(answers.indices), size=_AUC_COMPARISONS)
    owners, rivals = answers.rows[pairs], rng.integers(len(items), size=len(pairs))
    fair = ~(answers.holds(owners, rivals) | seen.holds(owners, rivals))
    owners, rights, rivals = owners[fair], answers.indices[pairs][fair], rivals[fair]
    signs = 0.0
    for span in chunks(0, len(owners), (1 << 19) // items.shape[1]):
        at = as_slice(span)
        signs += np.sign(
            np.einsum("ij,ij->i", sources[owners[at]], items[rights[at]] - items[rivals[at]])
        ).sum()
    return float(1 + signs / len(owners)) / 2 if len(owners) else None
