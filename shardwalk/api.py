"""`shardwalk.fit`, which trains in the caller's process. docs/python.md describes it."""

import contextlib
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from shardwalk._native import NO_ROW
from shardwalk.config.loading import locate_input, make_config
from shardwalk.config.schema import Relation
from shardwalk.config.settings import Config
from shardwalk.data.column_names import names_one_type
from shardwalk.data.frames import Matrix, Network, as_edges
from shardwalk.data.sources import edge_source, head_of
from shardwalk.data.staging import Staging, explained, staged
from shardwalk.errors import UserError
from shardwalk.events import log, show_on_console
from shardwalk.formats.folders import named_folder
from shardwalk.formats.histories import EdgeLists
from shardwalk.ids import Ids
from shardwalk.models.registry import model_named, validate
from shardwalk.pipeline import Runner, check_job, run_job
from shardwalk.serving.embeddings import Embeddings
from shardwalk.serving.nodes import Id
from shardwalk.training.export import histories_in
from shardwalk.training.graphs import Graphs

ONE_TYPE, TWO_TYPES = "node2node", "user2item"


def fit(edges: Any, model: str = "auto", *, verbose: bool = True, **settings: Any) -> Embeddings:
    """Trains in this process, and returns the vectors. `settings` are config keys.

    `edges` is a path, a table, an array, a list of pairs or of paths, a matrix or a networkx graph.
    A dict of these names the relations, as in {"user2buy2item": buys}. Nothing is left on disk
    unless `save_dir` or `output_dir` is set.
    """
    if "etype2files" in settings:
        raise UserError("fit", "etype2files is set", "Pass it as the first argument.")
    with staged() as staging, _logging(verbose, staging):
        defaults = {key: str(staging.folder / key) for key in ("save_dir", "output_dir", "log_dir")}
        given = {key: value for key, value in settings.items() if value is not None}
        if "output_dir" not in given:
            defaults["output_format"] = "npy"
        settings = {"model": model, "gate": None} | defaults | staging.with_paths(given)
        return _fit(edges, settings, staging)


def _fit(edges: Any, settings: dict[str, Any], staging: Staging) -> Embeddings:
    def recognised(source: Any, name: str) -> Any:
        columns = settings.get("columns")
        has_columns = name in columns if isinstance(columns, Mapping) else columns is not None
        with explained(source, name):
            return as_edges(source, has_columns)

    if isinstance(edges, Mapping) and _names_relations(edges):
        sources = {name: recognised(source, name) for name, source in edges.items()}
    else:
        name = _relation_in(settings)
        source = recognised(edges, name or TWO_TYPES)
        name = name or (ONE_TYPE if _is_one_type(source, settings, staging) else TWO_TYPES)
        sources = {name: source}
    # The settings are checked first, because writing a large table takes a while.
    document = settings | {"etype2files": dict.fromkeys(sources, "unwritten")}
    config = make_config(document, Path(), lambda _: "fit", check=validate)
    paths: dict[str, str] = {}
    orders: dict[str, Sequence[Any]] = {}
    for name, source in zip(config.etype2files, sources.values(), strict=True):
        relation = Relation.parse(name)
        path = staging.edges_path(source, name, relation, config.symmetry)
        paths[name] = locate_input(path)
        if isinstance(source, Matrix | Network):
            for node_type, ids in source.ids(relation).items():
                orders[node_type] = max(ids, orders.get(node_type, ids), key=len)
    config = replace(config, etype2files=paths)
    check_job(config)
    result = run_job(runner := _FitRunner(config))
    return _OrderedEmbeddings(named_folder(result.embeddings), orders, runner.histories)


def _names_relations(edges: Mapping[Any, Any]) -> bool:
    """Tells a dict of relations from a dict of columns, or of pairs."""
    if not all(isinstance(key, str) for key in edges):
        return False
    are_flat = all(isinstance(v, list) or getattr(v, "ndim", 0) == 1 for v in edges.values())
    return len(edges) < 2 or not are_flat or any(re.search(r"[^\W_]2[^\W_]", key) for key in edges)


def _relation_in(settings: dict[str, Any]) -> str | None:
    """Returns the relation that the other settings expect, if they name it or one of its types."""
    keys = ("columns", "where", "format", "names", "ntype2files", "features", "relation_weights")
    names = [
        name for key in keys if isinstance(settings.get(key), Mapping) for name in settings[key]
    ]
    names += [settings.get(key) for key in ("label_type", "freeze", "meta_path", "target")]
    if isinstance(scoring := settings.get("eval"), Mapping):
        names.append(scoring.get("etype"))
    types = set(re.split(r"[\W2]+", str(names)))
    return ONE_TYPE if "node" in types else TWO_TYPES if types & {"user", "item"} else None


def _is_one_type(source: Any, settings: dict[str, Any], staging: Staging) -> bool:
    """Decides whether edges that came without a relation's name join nodes of one type."""
    if isinstance(source, Network):
        return not source.is_bipartite
    document = settings | {"etype2files": {TWO_TYPES: "unwritten"}}
    config = make_config(document, Path(), lambda _: "fit", warn=lambda _: None)
    model = model_named(config.model, "fit")
    if model.family == "ranking":
        return False
    if isinstance(source, Matrix):
        is_adjacency = source.is_symmetric and not source.has_diagonal
        return is_adjacency or (source.is_square and model.family == "walk")
    path = locate_input(staging.path_of(source, "edges"))
    config = replace(config, etype2files={TWO_TYPES: path})
    head = head_of(path, config)
    if head and head.has_names:
        chosen = config.columns.get(TWO_TYPES, [])[:2]
        by_position = {str(at): name for at, name in enumerate(head.names, 1)}
        return names_one_type([by_position.get(one, one) for one in chosen] or head.names)
    # A model whose walks take any edge is one for graphs of one type, unless the ids say otherwise.
    if model.walks.follows_metapaths or not _ends_share_ids(config):
        return False
    if isinstance(source, str | os.PathLike):
        raise UserError(
            path,
            "it has no header, and some ids are in both columns, so it may have one type or two",
            f"Pass {{{ONE_TYPE!r}: path}} for one, or {{{TWO_TYPES!r}: path}} for users and items.",
        )
    return True


def _ends_share_ids(config: Config) -> bool:
    """Whether any id is both a source and a destination in the first batch of edges."""

    def mute(_: logging.LogRecord) -> bool:
        return False

    # The real load will say how the input is read.
    log.addFilter(mute)
    try:
        for _, make in edge_source(config.etype2files[TWO_TYPES], config).batches():
            if len(batch := make()):
                sources, _ = Ids(*batch.ids(0)).distinct()
                return bool(np.any(sources.positions_of(Ids(*batch.ids(1))) != NO_ROW))
    finally:
        log.removeFilter(mute)
    return False


@dataclass(frozen=True)
class _FitRunner(Runner):
    """Runs the job in this process, and gives its advice in terms of `fit`."""

    histories: dict[str, EdgeLists] = field(default_factory=dict)

    def finish(self, graphs: Graphs) -> None:
        with graphs.whole() as graph:
            self.histories.update(histories_in(graph))

    @property
    def publish_anyway(self) -> str:
        return "the same fit(), with gate=None"


class _OrderedEmbeddings(Embeddings):
    """Embeddings that list a matrix's rows, or a graph's nodes, in the caller's own order.

    A node with no edge gets a row of zeros there, so that the rows after it stay in their places.
    """

    def __init__(
        self, folder: Path, orders: Mapping[str, Sequence[Any]], histories: Mapping[str, EdgeLists]
    ) -> None:
        super().__init__(folder, histories=histories)
        self._orders = dict(orders)

    def ids(self, node_type: str) -> list[str]:
        trained = super().ids(node_type)
        if node_type not in self._orders:
            return trained
        # Another relation, or a node file, may have brought further nodes. They come last.
        return list(dict.fromkeys([*map(str, self._orders[node_type]), *trained]))

    def vectors(
        self, node_type: str, ids: Iterable[Id] | None = None, *, relation: str | None = None
    ) -> NDArray[np.float32]:
        values = super().vectors(node_type, ids, relation=relation)
        if ids is not None or node_type not in self._orders:
            return values
        listed = Ids.of(self.ids(node_type))
        ordered = np.zeros((len(listed), values.shape[1]), np.float32)
        ordered[listed.positions_of(Ids.of(super().ids(node_type)))] = values
        return ordered


@contextlib.contextmanager
def _logging(verbose: bool, staging: Staging) -> Iterator[None]:
    """Shows our log on standard error, and afterwards leaves the logger as the caller had it."""

    def reword(record: logging.LogRecord) -> bool:
        record.msg, record.args = staging.in_users_words(record.getMessage()), ()
        # A file in the scratch folder is gone by the time that anyone could look for it.
        return record.levelno > logging.INFO or str(staging.folder) not in record.msg

    level, propagates, handlers = log.level, log.propagate, list(log.handlers)
    show_on_console(supervised=False).setLevel(logging.INFO if verbose else logging.WARNING)
    log.propagate = False
    log.addFilter(reword)
    try:
        yield
    finally:
        log.removeFilter(reword)
        for added in set(log.handlers) - set(handlers):
            added.close()
        log.handlers, log.propagate = handlers, propagates
        log.setLevel(level)
