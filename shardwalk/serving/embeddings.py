"""`shardwalk.load`, and the Embeddings that it returns. docs/serving.md describes them."""

import copy
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shardwalk._native import NO_ROW
from shardwalk.config.settings import OutputFormat
from shardwalk.formats.embeddings import read_manifest
from shardwalk.formats.folders import named_folder
from shardwalk.formats.histories import EdgeLists
from shardwalk.ids import Ids
from shardwalk.serving import queries
from shardwalk.serving.nodes import Id, ids_of
from shardwalk.serving.queries import History, candidates_of, required_rows
from shardwalk.serving.results import RankedList
from shardwalk.serving.run import LoadedRun
from shardwalk.serving.saving import save_run

Location = str | os.PathLike[str]


class Embeddings:
    """A vector for each node, and the queries on them. `fit` and `load` return one.

    Any number of threads may query it at once. Each call sees one run, even during `reload`.
    """

    def __init__(
        self, folder: Path, edges: Any = None, histories: Mapping[str, EdgeLists] | None = None
    ) -> None:
        self._folder, self._edges = folder, edges
        self._run = replace(self._read(), edges=histories) if histories else self._read()

    @property
    def types(self) -> list[str]:
        return list(self._run.nodes)

    @property
    def scores(self) -> dict[str, float]:
        """The scores on the held-out data of the `eval` setting, such as `recall@20`."""
        return dict(self._run.manifest.scores)

    def ids(self, node_type: str) -> list[str]:
        """Lists a type's ids, in the order of the rows of `vectors(node_type)`."""
        return list(self._run.of(node_type).ids)

    def relations(self, node_type: str) -> list[str]:
        """Lists the relations for which the model, such as GATNE, gave a type further vectors."""
        return [relation for name, relation in self._run.by_relation if name == node_type]

    def vectors(
        self, node_type: str, ids: Iterable[Id] | None = None, *, relation: str | None = None
    ) -> NDArray[np.float32]:
        """Returns a row for each id, by default all. An id with no vector raises KeyError."""
        run = self._run
        nodes = run.of(node_type) if relation is None else run.of_relation(node_type, relation)
        return nodes.values if ids is None else nodes.take(required_rows(nodes, ids_of(ids)))

    def __getitem__(self, node: tuple[str, Id]) -> NDArray[np.float32]:
        return self.vectors(node[0], [node[1]])[0]

    def __contains__(self, node: tuple[str, Id]) -> bool:
        nodes = self._run.nodes.get(node[0])
        return nodes is not None and bool(nodes.rows_of(ids_of([node[1]]))[0] != NO_ROW)

    def recommend(
        self,
        node_type: str,
        ids: Id | Iterable[Id] | None = None,
        k: int = 10,
        *,
        history: History | None = None,
        among: str | None = None,
        only: Iterable[Id] | None = None,
        without: Iterable[Id] = (),
        keep_seen: bool = False,
    ) -> Any:
        """Ranks items for each of some ids, or for one history with its oldest item first.

        It returns a list for each id, or just one list for a single id or a history. What has been
        seen is left out unless `keep_seen` is set. An unknown id or an empty history gets the most
        popular items, in a list whose `is_popular` is true.
        """
        run, k = self._run, _checked(k)
        if (ids is None) == (history is None):
            raise TypeError("pass either ids or a history")
        relation = run.ranking(node_type, among)
        candidates = candidates_of(run.of(relation.destination), only, without)
        recommender = queries.Recommender(run, relation, k, candidates, keep_seen)
        if history is not None:
            return recommender.for_history(history)
        asked, is_one = _one_or_many(ids)
        lists = recommender.for_ids(asked)
        return lists[0] if is_one else lists

    def similar(
        self,
        node_type: str,
        id: Any,
        k: int = 10,
        *,
        among: str | None = None,
        only: Iterable[Id] | None = None,
        without: Iterable[Id] = (),
    ) -> Any:
        """Finds the nearest nodes of the same type by cosine, or of `among` by dot product.

        `id` is an id or a vector, which gives one list, or a batch of either, which gives several.
        """
        run, k = self._run, _checked(k)
        sources, items = run.of(node_type), run.of(among or node_type)
        asked, is_one = _as_vectors(id, run.manifest.dim) or _one_or_many(id)
        lists = queries.similar(sources, items, asked, k, candidates_of(items, only, without))
        return lists[0] if is_one else lists

    def explain(
        self,
        node_type: str,
        id: Id | None = None,
        item: Id | None = None,
        k: int = 5,
        *,
        history: History | None = None,
        among: str | None = None,
    ) -> RankedList:
        """Lists the items of a node's history, or of the given one, that add most to a score."""
        run = self._run
        if item is None or (id is None and history is None):
            raise TypeError("pass an id or a history, and the item to explain")
        source = ids_of([id]) if history is None else None
        relation, past = run.ranking(node_type, among), () if history is None else history
        return queries.explain(run, relation, source, past, ids_of([item]), _checked(k))

    def fold_in(
        self, edges: Any = None, *, features: Mapping[str, Any] | None = None, **reading: Any
    ) -> Self:
        """Returns embeddings with vectors for the sources of these edges, new or known.

        `edges` is anything that `fit` takes, and is read as the training edges were, unless keys
        such as `columns` say otherwise. `features` gives a type's new rows of its feature table.
        """
        from shardwalk.serving.new_rows import read_edges, with_features

        run = self._run
        for node_type, table in (features or {}).items():
            run = with_features(run, node_type, table)
        if edges is not None:
            run = run.with_edges(read_edges(edges, run.manifest, reading))
        folded = copy.copy(self)
        folded._run = run
        return folded

    def reload(self) -> bool:
        """Moves to the run that the folder now holds, and says whether that is another.

        Queries use the old run until the new one is ready. What was folded in is dropped.
        """
        if read_manifest(self._folder) == self._run.manifest:
            return False
        self._run = self._read().warmed_like(self._run)
        return True

    def save(self, folder: Location, format: OutputFormat = "npy") -> None:
        """Writes an embeddings folder, whole or not at all. It may be a URL."""
        save_run(self._run, named_folder(os.fspath(folder)), format)

    def __repr__(self) -> str:
        run = self._run
        counts = ", ".join(f"{len(nodes):,} {name}" for name, nodes in run.nodes.items())
        return f"<Embeddings of {counts}: {run.manifest.model}, {run.manifest.dim} values each>"

    def _read(self) -> LoadedRun:
        run = LoadedRun.read(self._folder)
        if self._edges is None:
            return run
        from shardwalk.serving.new_rows import read_edges

        return replace(run, edges=read_edges(self._edges, run.manifest, {}))


def load(folder: Location, *, edges: Any = None) -> Embeddings:
    """Opens an embeddings folder of any format. It may be a URL.

    `edges` is anything that `fit` takes. It tells `recommend` and `explain` what was seen.
    """
    return Embeddings(named_folder(os.fspath(folder)), edges)


def _checked(k: int) -> int:
    if k < 1:
        raise ValueError(f"k is {k}, and must be 1 or more")
    return k


def _one_or_many(given: Any) -> tuple[Ids, bool]:
    is_one = isinstance(given, str) or not isinstance(given, Iterable)
    return ids_of([given] if is_one else given), is_one


def _as_vectors(given: Any, dim: int) -> tuple[NDArray[np.float32], bool] | None:
    """Takes fractions, or a matrix of numbers, as vectors. Returns None for ids."""
    values = np.asarray(given) if isinstance(given, np.ndarray | list | tuple) else np.empty(0)
    if not values.size or values.dtype.kind not in ("fiu" if values.ndim == 2 else "f"):
        return None
    # pandas makes floats of integer ids.
    if values.ndim < 2 and values.size != dim and not np.any(values % 1):
        return None
    if values.ndim > 2 or values.shape[-1] != dim or not np.isfinite(values).all():
        raise ValueError(f"a vector has {dim} finite values, and this has the shape {values.shape}")
    return np.ascontiguousarray(np.atleast_2d(values), np.float32), values.ndim == 1
