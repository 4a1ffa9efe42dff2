"""Makes the sources of edges, nodes, labels and names that a config describes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import msgspec
import numpy as np

from shardwalk._native import EdgeBatch
from shardwalk.config.graph import GraphOptions
from shardwalk.config.reading import ReadOptions
from shardwalk.config.schema import NodeType, Relation
from shardwalk.config.where import parse_where
from shardwalk.data import holdout
from shardwalk.data.batches import EdgeSource as EdgeSource
from shardwalk.data.columns import ColumnSpec
from shardwalk.data.files import list_files, version_digest
from shardwalk.data.float_ids import integer_ids
from shardwalk.data.head import Head
from shardwalk.data.shares import ALONE, Readers
from shardwalk.data.tables import TableEdges
from shardwalk.data.times import TimeSpec
from shardwalk.errors import UserError, excerpt, nearest_hint
from shardwalk.formats.summary import digest
from shardwalk.ids import Ids
from shardwalk.parallel import Pool

# Raise this whenever the same files and keys come to give other edges. It is part of the shard
# cache's key, so that a graph that was read by older rules is read again.
_RULES_VERSION = 2


@dataclass(frozen=True)
class Inputs:
    """Everything that one load reads."""

    edges: dict[Relation, EdgeSource]
    nodes: dict[NodeType, EdgeSource] = field(default_factory=dict)
    """Each is read as edges whose sources are the nodes."""
    features: dict[NodeType, EdgeSource] = field(default_factory=dict)
    """Each is read as edges from a node to the rest of its line."""
    held_out: dict[Relation, holdout.Rule] = field(default_factory=dict)
    """Which of a relation's edges stay out of the graph."""


@dataclass(frozen=True)
class Chained:
    """Reads several sources as one."""

    parts: Sequence[EdgeSource]

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def weighted(self) -> bool:
        return any(part.weighted for part in self.parts)

    @property
    def timed(self) -> bool:
        return any(part.timed for part in self.parts)

    @property
    def left_out(self) -> int:
        return sum(part.left_out for part in self.parts)

    def __str__(self) -> str:
        return " and ".join(map(str, self.parts))

    def batches(self) -> Iterator[tuple[int, Callable[[], EdgeBatch]]]:
        for number, part in enumerate(self.parts):
            # Edges with no time count as the newest if they come after those that have one.
            time = np.inf if any(one.timed for one in self.parts[:number]) else np.nan
            for size, make in part.batches():
                yield size, partial(self._completed, part, time, make)

    def _completed(self, part: EdgeSource, time: float, make: Callable[[], EdgeBatch]) -> EdgeBatch:
        """Gives a batch the weights and times that only the other parts have."""
        batch = make()
        if self.weighted and not part.weighted:
            batch.add_weights(np.ones(len(batch), np.float32))
        if self.timed and not len(batch.times()):
            batch.add_times(np.full(len(batch), time))
        return batch


def reading_settings(options: ReadOptions) -> dict[str, str]:
    """Everything that changes how the same files are read."""
    keys = ("format", "encoding", "separator", "header", "columns", "where", "max_bad_lines")
    values = {key: getattr(options, key) for key in (*keys, "time_column")}
    values["reading rules"] = _RULES_VERSION
    if options.eval and options.eval.hold_out:
        values |= {
            f"eval.{key}": getattr(options.eval, key)
            for key in ("hold_out", "time_column", "etype")
        }
    return {
        key: msgspec.json.encode(value, order="sorted").decode() for key, value in values.items()
    }


def edge_source(path: str, options: ReadOptions, relation: str = "") -> EdgeSource:
    """Reads `path` with that relation's columns and rows, by default those of its own relation."""
    own = (name for name, files in options.etype2files.items() if files == path)
    relation = relation or next(own, next(iter(options.etype2files)))
    return TableEdges(path, _spec_of(options, relation), options)


def later_source(path: str, options: ReadOptions, relation: str) -> EdgeSource:
    """Reads edges that came after training, by those of the relation's settings that fit them."""
    spec = _spec_of(options, relation)
    spec = replace(spec, time=replace(spec.time, is_required=False), is_inherited=True)
    return TableEdges(path, spec, options)


def held_out_source(options: GraphOptions, relation: Relation) -> EdgeSource:
    """Held-out edges are read as their relation's are, unless they have columns of their own."""
    assert options.eval is not None
    if options.eval.test is None:
        whole = edge_source(options.etype2files[str(relation)], options, str(relation))
        return holdout.HeldOut(whole, _hold_out_rule(options, whole, ALONE))
    spec = replace(_spec_of(options, str(relation)), key="eval.columns", is_inherited=True)
    spec = replace(spec, time=TimeSpec())
    if options.eval.columns:
        spec = replace(spec, columns=options.eval.columns, where=(), is_inherited=False)
        if spec.format == "adjacency":  # A file that has columns is no adjacency list.
            spec = replace(spec, format=None)
    return TableEdges(options.eval.test, spec, options)


def inputs_of(options: GraphOptions, whole: bool = False, readers: Readers = ALONE) -> Inputs:
    """With `whole`, no edge is held out. The readers share the search for a cut in time."""
    said = {path: set[str]() for path in options.etype2files.values()}
    edges: dict[Relation, EdgeSource] = {
        Relation.parse(name): TableEdges(path, _spec_of(options, name), options, said[path])
        for name, path in options.etype2files.items()
    }
    if (
        (time := TimeSpec.of(options)).column
        and time.is_used
        and not any(one.timed for one in edges.values())
    ):
        heads = filter(None, (head_of(path, options) for path in options.etype2files.values()))
        if names := [name for head in heads for name in head.all_names]:
            cause = f"no relation has the unused column {excerpt(time.column)}"
            remedy = nearest_hint(time.column, filter(None, [*names[:100], "none"]))
            raise UserError("time_column", cause, remedy)
    held_out = {}
    if options.eval and options.eval.hold_out and not whole:
        rule = _hold_out_rule(options, edges[_scored(options)], readers)
        # Any relation's later edges would give the held-out ones away.
        held_out = dict.fromkeys(edges if options.eval.time_column else [_scored(options)], rule)
    nodes: dict[NodeType, EdgeSource] = {
        NodeType(name): TableEdges(
            path, ColumnSpec("ntype2files", (name, name), kind="nodes"), options
        )
        for name, path in options.ntype2files.items()
    }
    return Inputs(edges, nodes, feature_sources(options), held_out)


def feature_sources(options: GraphOptions) -> dict[NodeType, EdgeSource]:
    files = options.ntype2files if options.has_features else {}
    return {NodeType(name): feature_source(path, name, options) for name, path in files.items()}


def feature_source(path: str, node_type: str, options: ReadOptions) -> EdgeSource:
    spec = ColumnSpec("ntype2files", (node_type, node_type), kind="features")
    return TableEdges(path, spec, options)


def head_of(path: str, options: ReadOptions) -> Head | None:
    """An input's column names and first rows, or None if it has no rows. It chooses no columns."""
    given = next((options.format.get(k) for k, v in options.etype2files.items() if v == path), None)
    return TableEdges(path, ColumnSpec("columns", ("user", "item"), format=given), options).head


def pairs_in(source: EdgeSource) -> tuple[Ids, Ids]:
    """Both ends of each edge, all in memory."""
    batches = (make() for _, make in source.batches())
    ends = [(Ids(*batch.ids(0)), Ids(*batch.ids(1))) for batch in batches]
    return Ids.join([end for end, _ in ends]), Ids.join([end for _, end in ends])


def two_columns(
    path: str, encoding: str, key: str, second: str, node_type: str = "id"
) -> tuple[Ids, Ids]:
    """Reads a file that gives each id a `second` value, which is its `label` or its `name`."""
    spec = ColumnSpec(key, (node_type, second), kind="values")
    ids, values = pairs_in(TableEdges(path, spec, ReadOptions(etype2files={}, encoding=encoding)))
    if not len(ids):
        remedy = f"A line is an id, a tab and its {second}."
        raise UserError(path, f"there is no {second} here", remedy)
    return ids, values


def id_list(path: str, encoding: str, key: str, node_type: str) -> Ids:
    """Reads a file with one id on each line, or the ids of any table."""
    spec = ColumnSpec(key, (node_type, node_type), kind="ids")
    table = TableEdges(path, spec, ReadOptions(etype2files={}, encoding=encoding))
    if table.head is None:
        return Ids.of([])
    (ids,) = table.cells([table.columns.source])
    assert isinstance(ids, Ids)
    return integer_ids(ids.take(np.flatnonzero(np.diff(ids.offsets))), str(table))


def _spec_of(options: ReadOptions, name: str) -> ColumnSpec:
    relation = Relation.parse(name)
    return ColumnSpec(
        "columns",
        (relation.source, relation.destination),
        options.columns.get(name, ()),
        parse_where(options.where.get(name, "")),
        time=TimeSpec.of(options),
        format=options.format.get(name),
        relation=name if len(options.etype2files) > 1 else "",
    )


def _scored(options: ReadOptions) -> Relation:
    assert options.eval is not None
    return Relation.parse(options.eval.etype or next(iter(options.etype2files)))


# Finding a cut in time takes a pass over the files, so the last one is kept.
_last_rule: dict[str, holdout.Rule] = {}


def _hold_out_rule(options: GraphOptions, scored: EdgeSource, readers: Readers) -> holdout.Rule:
    assert options.eval is not None and options.eval.hold_out is not None
    if not options.eval.time_column:
        return holdout.at_random(options.eval.hold_out)
    name = str(_scored(options))
    path = options.etype2files[name]
    key = digest([version_digest(list_files(path)), name, reading_settings(options)])
    # Another reader may not have kept the rule, and would wait for this one.
    if key not in _last_rule or readers.size > 1:
        _last_rule.clear()
        with Pool(options.thread_count) as pool:
            _last_rule[key] = holdout.latest(options.eval.hold_out, scored, pool, readers)
    return _last_rule[key]
