"""Answers `recommend`, `similar` and `explain` from a loaded run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwalk._native import NO_ROW
from shardwalk.arrays import Floats, RowArray, unit_rows
from shardwalk.config.schema import Relation
from shardwalk.csr import Csr, empty_lists
from shardwalk.errors import UserError, excerpt
from shardwalk.ids import Ids
from shardwalk.serving.nodes import Id, Nodes, ids_of
from shardwalk.serving.ranking import search
from shardwalk.serving.results import RankedList, RankedLists
from shardwalk.serving.run import LoadedRun

History = Iterable[Id] | Mapping[Id, float]


def candidates_of(
    items: Nodes, only: Iterable[Id] | None, without: Iterable[Id]
) -> RowArray | None:
    """Returns the rows that may be listed, or None for all. Unknown ids are ignored."""
    denied = ids_of(without)
    if only is None and not len(denied):
        return None
    # The last place takes the ids that have no row.
    is_allowed = np.full(len(items) + 1, only is None)
    if only is not None:
        is_allowed[np.minimum(items.rows_of(ids_of(only)), len(items))] = True
    is_allowed[np.minimum(items.rows_of(denied), len(items))] = False
    return np.flatnonzero(is_allowed[:-1]).astype(np.uint32)


@dataclass(frozen=True)
class Recommender:
    """The options of one call of `recommend`."""

    run: LoadedRun
    relation: Relation
    k: int
    candidates: RowArray | None
    keep_seen: bool

    def for_ids(self, ids: Ids) -> RankedLists:
        run, relation = self.run, self.relation
        sources = run.nodes[relation.source]
        rows = sources.rows_of(ids)
        seen = empty_lists(len(ids)) if self.keep_seen else _known_history(run, relation, ids, rows)
        if relation.source == relation.destination:
            seen = seen.with_pairs(np.arange(len(rows)), rows)
        return self._ranked(sources.take(rows), rows == NO_ROW, seen, ids)

    def for_history(self, history: History) -> RankedList:
        lists = _session(self.run.nodes[self.relation.destination], history)
        query = self.run.solver(self.relation).vectors(lists)
        seen = empty_lists(1) if self.keep_seen else lists
        return self._ranked(query, np.array([not query.any()]), seen, [None])[0]

    def _ranked(
        self, queries: Floats, is_unknown: NDArray[np.bool_], seen: Csr, names: Iterable[str | None]
    ) -> RankedLists:
        """An unknown query gets the most popular items."""
        items, candidates = self.run.nodes[self.relation.destination], self.candidates
        k, seen = min(self.k, len(items)), Csr.of_pairs(seen.rows, seen.indices, len(seen))
        best, scores = np.empty((len(seen), k), np.uint32), np.empty((len(seen), k), np.float32)
        known, unknown = np.flatnonzero(~is_unknown), np.flatnonzero(is_unknown)
        if len(known):
            found = search(queries[known], items.values, k, seen.take(known), candidates=candidates)
            best[known], scores[known] = found
        if len(unknown):
            ones = np.ones((len(unknown), 1), np.float32)
            weights = self.run.popularity(self.relation)[:, None]
            found = search(ones, weights, k, seen.take(unknown), candidates=candidates)
            best[unknown], scores[unknown] = found
        lists = RankedLists.of(items.type, items.ids, best, scores, names)
        for at in unknown:
            lists[at].is_popular = True
        return lists


def similar(
    sources: Nodes, items: Nodes, queries: Ids | Floats, k: int, candidates: RowArray | None
) -> RankedLists:
    """Ranks a node's own type by cosine, and another type by dot product."""
    alike, seen = sources is items, None
    names: Iterable[str | None] = [None] * len(queries)
    if isinstance(queries, Ids):
        rows = required_rows(sources, queries)
        seen = Csr.of_sizes(np.ones(len(rows), int), rows) if alike else None
        names, queries = queries, sources.take(rows)
    best, scores = search(
        unit_rows(queries) if alike else queries,
        items.values,
        min(k, len(items)),
        seen,
        candidates=candidates,
        scales=items.inverse_lengths if alike else None,
    )
    return RankedLists.of(items.type, items.ids, best, scores, names)


def explain(
    run: LoadedRun, relation: Relation, source: Ids | None, history: History, item: Ids, k: int
) -> RankedList:
    """Splits an item's score among the items of a source's history, or of the one that is given."""
    items = run.nodes[relation.destination]
    if source is None:
        lists = _session(items, history)
    else:
        rows = required_rows(run.nodes[relation.source], source)
        lists = _known_history(run, relation, source, rows, "history=")
    shares = run.solver(relation).contributions(lists, int(required_rows(items, item)[0]))
    distinct, places = np.unique(lists.indices, return_inverse=True)
    totals = np.bincount(places, shares, len(distinct)).astype(np.float32)
    best = np.argsort(-totals, kind="stable")[None, :k]
    return RankedLists.of(items.type, items.ids, distinct[best], totals[best], source or [None])[0]


def required_rows(nodes: Nodes, ids: Ids) -> RowArray:
    rows = nodes.rows_of(ids)
    for missing in np.flatnonzero(rows == NO_ROW)[:1]:
        raise KeyError(f"there is no vector for the {nodes.type} {ids.at(missing)!r}")
    return rows


def _known_history(
    run: LoadedRun, relation: Relation, ids: Ids, rows: RowArray, choice: str = "keep_seen=True"
) -> Csr:
    for unknown in np.flatnonzero(~run.knows(relation, rows))[:1]:
        raise UserError(
            f"{relation.source} {excerpt(ids.at(unknown))}",
            "these embeddings do not know what it has seen, because histories are private",
            f"Pass the edges, as in load(folder, edges=...), or pass {choice}, or train with "
            "`publish_histories: true`.",
        )
    return run.history(relation, rows)


def _session(items: Nodes, history: Any) -> Csr:
    rows, weights = items.rows_of(ids_of(history)), None
    if isinstance(history, Mapping):
        weights = np.fromiter(history.values(), np.float32)
        if not np.isfinite(weights).all():
            raise ValueError("a weight in the history is not a finite number")
        # As in training, such a row is not an edge.
        rows[weights <= 0] = NO_ROW
        weights = weights[rows != NO_ROW]
    rows = rows[rows != NO_ROW]
    return Csr(np.array([0, len(rows)]), rows, weights)
