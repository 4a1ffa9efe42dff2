"""Chooses a table's columns, by one set of rules for edges, nodes, labels and names.

The config decides first. Otherwise names decide under a header, and positions without one. What
that leaves open is refused, with the first rows and a line for the config.
"""

import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import yaml

from shardwalk._native import DayOrder
from shardwalk.config.reading import Format
from shardwalk.config.where import Condition
from shardwalk.data import column_names as vocabulary
from shardwalk.data.column_names import direction, family, folded, is_id_name, stem
from shardwalk.data.head import Head
from shardwalk.data.times import TimeSpec, plain_time
from shardwalk.errors import UserError, excerpt, nearest_hint

# As a ColumnSpec's key, this makes refusals suggest flags of `shardwalk init`, not config lines.
INIT_KEY = "--columns"

NO_TIME = TimeSpec()

_GENERIC_TYPES = {"user", "u", "item", "i"}
_YES_AND_NO = ({"yes", "y", "t"}, {"no", "n", "f"})
_BINARY = {"0", "1", "-1", "0.0", "1.0", "-1.0", "true", "false"}


@dataclass(frozen=True)
class ColumnSpec:
    """What the config says about one input."""

    key: str
    """The config key that chooses the columns or, if there is none, that names the input."""
    types: tuple[str, str]
    """The node types of an edge's ends. For values: the node type, and `label` or `name`."""
    columns: Sequence[str] = ()
    where: Sequence[Condition] = ()
    kind: Literal["edges", "nodes", "features", "values", "catalogue", "ids"] = "edges"
    time: TimeSpec = NO_TIME
    format: Format | None = None
    relation: str = ""
    """Set if the config has several relations, so that a suggested line must name this one."""
    is_inherited: bool = False
    """The columns and conditions are another file's, so they hold only where this one has them."""

    @property
    def is_nodes(self) -> bool:
        return self.kind in ("nodes", "features")

    @property
    def names(self) -> list[str]:
        """The columns that are asked for by name."""
        return [folded(column) for column in self.columns if not column.isdecimal()]

    def line(self, key: str, value: object) -> str:
        """The line of YAML that sets `columns`, `where` or `format` for this input."""
        if self.key == INIT_KEY:
            text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
            return f"--{key} {shlex.quote(text)}"
        if self.relation and not (key == "columns" and self.key == "eval.columns"):
            value = {self.relation: value}
        text = yaml.safe_dump({key: value}, default_flow_style=True, allow_unicode=True, width=9999)
        return text.strip()[1:-1]

    def advice(self, head: Head, condition: str, *lines: str) -> str:
        """A remedy that shows the first rows, and the lines to add if `condition` is true."""
        place = "the command" if self.key == INIT_KEY else "the config"
        if self.key == "eval.columns" and lines[0].startswith("columns"):
            place += ", under `eval`"
        added = "".join(f"\n  {line}" for line in lines)
        return f"It starts:{head.shown()}\nIf {condition}, add this to {place}:{added}"

    def adjacency_advice(self, head: Head) -> str:
        condition = "each line is a source and then its destinations"
        return self.advice(head, condition, self.line("format", "adjacency"))

    def columns_line(self, head: Head, columns: Iterable[int]) -> str:
        references = map(head.reference, columns)
        return self.line("columns", [int(one) if one.isdecimal() else one for one in references])


@dataclass(frozen=True)
class Columns:
    """The positions that were chosen in a Head."""

    source: int
    destination: int
    weight: int | None = None
    time: int | None = None
    where: tuple[tuple[int, Condition], ...] = ()
    takes_rest: bool = False
    """The destination is all the other columns, joined by tabs."""
    by_elimination: bool = False
    """An end was chosen only because no other column was left."""
    warnings: tuple[str, ...] = ()
    time_spec: TimeSpec = NO_TIME
    day_order: DayOrder = DayOrder.UNKNOWN

    @property
    def used(self) -> list[int]:
        chosen = [self.source, self.destination, self.weight, self.time]
        return [at for at in chosen if at is not None] + [at for at, _ in self.where]

    def moved(self, move: Callable[[int], int]) -> "Columns":
        return replace(
            self,
            source=move(self.source),
            destination=move(self.destination),
            weight=None if self.weight is None else move(self.weight),
            time=None if self.time is None else move(self.time),
            where=tuple((move(at), condition) for at, condition in self.where),
        )

    def describe(self, head: Head) -> str:
        weight = "no weight" if self.weight is None else f"weight {head.label(self.weight)}"
        ends = f"source {head.label(self.source)}, destination {head.label(self.destination)}"
        orders = {DayOrder.DAY_FIRST: " (day first)", DayOrder.MONTH_FIRST: " (month first)"}
        time = (
            ""
            if self.time is None
            else f", time {head.label(self.time)}{orders.get(self.day_order, '')}"
        )
        return f"{ends}, {weight}{time}"


def choose_columns(head: Head, spec: ColumnSpec, place: str) -> Columns:
    if spec.kind in ("catalogue", "ids"):
        return _Chooser(head, spec, place).ids()
    if head.width + len(head.partition) < 2:
        raise UserError(place, "there is no second column", f"It starts:{head.shown()}")
    chooser = _Chooser(head, spec, place)
    if spec.is_nodes:
        return chooser.nodes()
    return chooser.values() if spec.kind == "values" else chooser.edges()


def find_column(head: Head, column: str, key: str, place: str) -> int:
    """Finds the column that the config names, or gives by its position from 1."""
    names = head.all_names
    if column.isdecimal():
        if len(column) > 9 or not 1 <= int(column) <= head.width:
            cause = f"{key} asks for column {excerpt(column)}, but there are {head.width}"
            raise UserError(place, cause, f"Columns count from 1. It starts:{head.shown()}")
        return int(column) - 1
    searches = (
        [at for at in among if spell(names[at]) == spell(column)]
        for among in (range(head.width), range(head.width, len(names)))
        for spell in (str, folded)
    )
    found: list[int] = next(filter(None, searches), [])
    if len(found) == 1:
        return found[0]
    cause = f"{key} asks for the column {excerpt(column)}, but {len(found) or 'none'} of its "
    cause += "columns have that name" if head.names else "lines is a header with that name"
    remedy = "Choose columns by position, such as [1, 2]."
    if head.names and not found:
        remedy = nearest_hint(column, [name[:80] for name in names[:100]])
    raise UserError(place, cause, f"{remedy} It starts:{head.shown()}")


class _Chooser:
    """Applies the rules to one table. `free` holds the file's columns that have no role yet."""

    def __init__(self, head: Head, spec: ColumnSpec, place: str) -> None:
        self.head, self.spec, self.place = head, spec, place
        self.names = head.all_names
        self.free = head.data_columns
        self.partitions = list(range(head.width, len(self.names)))
        self.warnings: list[str] = []
        self.by_elimination = False

    def edges(self) -> Columns:
        if self.spec.is_inherited:
            self.spec = self._without_absent_columns(self.spec)
        head, spec = self.head, self.spec
        where = [(self._find(one.column, "where"), one) for one in spec.where]
        time = self._named_time()
        if spec.columns:
            chosen = [self._find(column, spec.key) for column in spec.columns]
            if len(set(chosen)) < len(chosen):
                raise UserError(self.place, f"{spec.key} names one column twice", "Name each once.")
        else:
            # A column that is compared, as in `rating>=4`, may still be the weight.
            taken = [time, *(at for at, one in where if one.sign == "=" or not self._may_weigh(at))]
            untaken = [at for at in self.free if at not in taken]
            if head.has_names:
                chosen = self._edges_by_name(untaken)
            else:
                chosen = self._edges_by_position(untaken if len(untaken) > 1 else self.free)
        where += self._outcome([*chosen, *(at for at, _ in where)])
        if spec.format is None and head.holds_lists(chosen[1]):
            cause = f"{head.label(chosen[1])} holds lists"
            if not head.separator:
                remedy = (
                    "Write a row for each id. If each is text and one id, set the `format` key."
                )
                raise self._refusal(cause, remedy)
            cause += " (if each is one id, set `format: text`)"
            raise UserError(self.place, cause, spec.adjacency_advice(head))
        weight = chosen[2] if chosen[2:] else None
        if time in chosen and not spec.time.is_required:
            time = None
        elif spec.time.is_used and not spec.time.column:
            time = plain_time(head, [at for at in self.free + self.partitions if at not in chosen])
        return Columns(
            *(chosen[0], chosen[1], weight, time, tuple(where)),
            by_elimination=self.by_elimination,
            warnings=tuple(self.warnings),
            time_spec=spec.time,
        )

    def nodes(self) -> Columns:
        """A node file is read as edges from each id to itself, where the type is the wanted one."""
        head, node_type = self.head, self.spec.types[0]
        form = "A line is the type, a tab and the id. Under a header, name them `type` and `id`."
        kind = self._named(vocabulary.TYPE_NAMES, self.free + self.partitions)
        if kind is None:
            first, second = (set(head.values(at)) for at in [*self.free, 1][:2])
            is_second = node_type in second - first and len(second) < len(first)
            kind = [*self.free, 1][is_second]
        others = [at for at in self.free if at != kind]
        node = self._id_column(others) if head.has_names else None
        if node is None:
            # After the id come only features, which start with `s ` or `f `.
            later = [value for at in others[1:] for value in head.values(at)]
            is_doubtful = head.has_names or (kind == 1 and head.starts_with_row_numbers())
            if not others or (is_doubtful and any(one[:2] not in ("s ", "f ") for one in later)):
                raise self._refusal("it is not clear which column holds the ids", form)
            node = others[0]
        where = ((kind, Condition(head.reference(kind), "=", node_type)),)
        return Columns(node, node, where=where, takes_rest=self.spec.kind == "features")

    def values(self) -> Columns:
        """A labels file or a names file is read as edges from each id to its value."""
        head, what = self.head, self.spec.types[1]
        form = f"Keep only the id and the {what}, or name those two columns `id` and `{what}`."
        if not head.has_names:
            if len(self.free) > 2 and head.starts_with_row_numbers() and head.integers(0)[0] == 0:
                raise self._refusal("its first column may hold row numbers", form)
            columns = self.free + self.partitions
            return Columns(columns[0], columns[1])
        value = None
        for names in vocabulary.VALUE_NAMES[what]:
            ends_so = [at for at in self.free if set(vocabulary.words(self.names[at])[-1:]) & names]
            is_so = [at for at in self.free + self.partitions if folded(self.names[at]) in names]
            if found := is_so or ends_so:
                value = _only(found)
                break
        node = self._id_column([at for at in self.free if at != value])
        others = [at for at in self.free if at not in (node, value)]
        if len(others) == (node is None) + (value is None):
            node = others.pop(0) if node is None else node
            value = others.pop(0) if value is None else value
        if node is None or value is None:
            cause = f"its names do not say which columns hold the id and the {what}"
            raise self._refusal(cause, form)
        return Columns(node, value)

    def ids(self) -> Columns:
        """Finds the ids in a table that has a row for each node."""
        head, spec, node = self.head, self.spec, None
        if spec.columns:
            node = self._find(spec.columns[0], spec.key)
        elif head.has_names and len(self.free) > 1:
            node = self._id_column(self.free)
            # pandas writes a Series after its row numbers.
            is_series = len(self.names) == 2 and vocabulary.is_index_name(self.names[0])
            node = int(spec.kind == "ids") if node is None and is_series else node
        else:
            node = self.free[0]
        if node is not None:
            return Columns(node, node)
        cause = "its names do not say which column holds the ids"
        if spec.kind == "ids":
            raise self._refusal(cause, "Keep only the ids, or name their column `id`.")
        first = next((at for at in self.free if is_id_name(self.names[at])), 0)
        line = spec.line("feature_columns", {spec.types[0]: {head.reference(first): "id"}})
        raise UserError(self.place, cause, spec.advice(head, f"{head.label(first)} does", line))

    def _named_time(self) -> int | None:
        """A relation need not have the config's time column, unless edges are held out by it."""
        time = self.spec.time
        if not time.column:
            return None
        try:
            column = self._find(time.column, "eval.time_column")
        except UserError:
            if time.is_required:
                raise
            return None
        # A position can only be a time in a table that has two more columns.
        return column if time.is_required or len(self.names) > 2 else None

    def _edges_by_name(self, untaken: list[int]) -> list[int]:
        candidates = [at for at in untaken if not self._has_other_role(at)]
        ends = self._ends_by_type()
        if None in ends:
            ends = self._ends_by_direction(ends, candidates)
        weights = self._weights([at for at in untaken + self.partitions if at not in ends])
        source, destination = ends
        if source is None or destination is None:
            cause = "its names do not say which columns hold the source and the destination"
            raise self._unclear(cause, self._likely_ends(ends, candidates) + weights[:1])
        if len(weights) > 1:
            cause = f"{' or '.join(map(self.head.label, weights))} may be the weight"
            raise self._unclear(cause, [source, destination, weights[0]])
        others = [at for at in candidates if at not in ends and not is_id_name(self.names[at])]
        others = [at for at in others if not self.head.holds_times(at)]
        if len(self.free) == 3 and others and not weights and self.head.holds_numbers(others[0]):
            self._warn_of_no_weight("has no weight's name", [source, destination], others[0])
        return [source, destination, *weights]

    def _ends_by_type(self) -> list[int | None]:
        """Finds the columns that are named after the node types, or after a user or an item."""
        types = [stem(name) for name in self.spec.types]
        if types[0] == types[1]:
            return [None, None]
        ends = []
        for node_type, other in (types, types[::-1]):
            alike = (family(node_type) or set()) - {other}
            if family(node_type) is family(other):
                alike = set()
            elif node_type not in _GENERIC_TYPES:
                alike &= _GENERIC_TYPES
            searches = (
                self._all_named(names, among)
                for names in ({node_type}, alike)
                for among in (self.free, self.partitions)
            )
            ends.append(_only(next(filter(None, searches), [])))
        return ends

    def _ends_by_direction(self, ends: list[int | None], free: list[int]) -> list[int | None]:
        """Completes `ends` from names such as `source`, or else from the only two candidates."""
        types, names = self.spec.types, self.names
        for among in (free, free + self.partitions):
            if pair := vocabulary.ordered_pair([names[at] for at in among]):
                found: list[int | None] = [among[at] for at in pair]
                # A partition such as `source=web` is not an end beside two other columns.
                is_apt = among is free or (len(free) == 1 and free[0] in found)
                if is_apt and all(end in (None, at) for end, at in zip(ends, found, strict=True)):
                    return found
        ids = [at for at in self.partitions if is_id_name(names[at]) or family(names[at])]
        candidates = sorted({*free, *ids, *(end for end in ends if end is not None)})
        if len(candidates) == 2:
            forwards, backwards = (
                sum(self._fit(at, end) for end, at in enumerate(order))
                for order in (candidates, candidates[::-1])
            )
            if forwards != backwards or types[0] == types[1]:
                self.by_elimination = True
                return [*(candidates if forwards >= backwards else candidates[::-1])]
        if types[0] == types[1]:
            own = self._named({stem(types[0])}, free)
            return [own, self._named(vocabulary.PEER_NAMES - {stem(types[0])}, free)]
        if ends == [None, None] and not any(map(family, types)):
            return [
                self._named(one, free) for one in (vocabulary.USER_NAMES, vocabulary.ITEM_NAMES)
            ]
        return ends

    def _fit(self, column: int, end: int) -> int:
        """How strongly the column's name speaks for that end."""
        name, node_type = self.names[column], self.spec.types[end]
        is_alike = family(name) is not None and family(name) is family(node_type)
        has_word = stem(node_type) == vocabulary.noun(name)
        return 3 * (stem(name) == stem(node_type)) + is_alike + has_word + (direction(name) == end)

    def _weights(self, among: list[int]) -> list[int]:
        ranks = (
            [at for at in columns if vocabulary.is_weight_name(self.names[at], rank)]
            for columns in ([at for at in among if at < self.head.width], among)
            for rank in range(len(vocabulary.WEIGHT_NAMES))
        )
        return next(filter(None, ranks), [])

    def _may_weigh(self, column: int) -> bool:
        if self.head.has_names:
            return vocabulary.is_weight_name(self.names[column])
        return self.head.holds_numbers(column)

    def _has_other_role(self, column: int) -> bool:
        name = self.names[column]
        is_outcome = self._positive(column) is not None
        return is_outcome or vocabulary.is_weight_name(name) or vocabulary.is_time_name(name)

    def _likely_ends(self, ends: list[int | None], candidates: list[int]) -> list[int]:
        """The ends to suggest in a refusal. Nothing is read by them."""
        others = sorted(
            (at for at in self.free + self.partitions if at not in ends),
            key=lambda at: (
                at not in candidates,
                not family(self.names[at]),
                not is_id_name(self.names[at]),
            ),
        )
        return [others.pop(0) if end is None else end for end in ends]

    def _edges_by_position(self, free: list[int]) -> list[int]:
        head = self.head
        ends = self._ends_by_type()
        if ends != [None, None] or len(free) < 2:
            # A partition column is named after one of the ends.
            likely = self._likely_ends(ends, free)
            if len(free) != ends.count(None):
                raise self._unclear("it has no header, and is partitioned by an id", likely)
            return likely
        times = [at for at in free[2:] if head.holds_times(at)]
        chosen = [at for at in free if at not in times]
        if free[:3] == [0, 1, 2] and head.holds_indexed_pairs():
            raise self._unclear("its first column may hold row numbers", [1, 2])
        if len(chosen) > 3:
            cause = f"it has {head.width} columns and no header"
            if head.separator:
                cause += (
                    f" (for lists of neighbours, set `{self.spec.line('format', 'adjacency')}`)"
                )
            raise self._unclear(cause, chosen[:2])
        if len(chosen) == 3 and not head.holds_numbers(chosen[2]):
            cause = (
                f"{head.label(chosen[2])} holds text such as {excerpt(head.values(chosen[2])[0])}"
            )
            is_triple = 2 * len(set(head.values(chosen[1]))) < len(set(head.values(chosen[2])))
            raise self._unclear(cause, [chosen[0], chosen[1 + is_triple]])
        if chosen == [0, 1, 2] and head.holds_triples():
            raise self._unclear("its rows may be triples of node, relation and node", [0, 2])
        # The log names a column that is taken as the time, so that needs no warning.
        is_taken = self.spec.time.is_used and plain_time(head, times) is not None
        if len(chosen) == 2 and times and not is_taken:
            self._warn_of_no_weight("looks like a time", chosen, times[0])
        return chosen

    def _outcome(self, used: list[int]) -> list[tuple[int, Condition]]:
        """Keeps only the positive rows of an impression log, unless the config chose otherwise."""
        found = [(at, one) for at in self.free if (one := self._positive(at)) is not None]
        mentioned = {folded(condition.column) for condition in self.spec.where}
        if not found or any(at in used or folded(self.names[at]) in mentioned for at, _ in found):
            return []
        line = self.spec.line("where", " and ".join(map(str, [*self.spec.where, found[0][1]])))
        labels = " and ".join(self.head.label(at) for at, _ in found)
        if self.spec.columns and self.spec.key == "columns":
            self.warnings.append(
                f"every row is an edge, whatever it has in {labels}. To take only the positive "
                f"rows, add `{line}`"
            )
            return []
        if len(found) > 1 and self.spec.key != INIT_KEY:
            remedy = self.spec.advice(self.head, "the first is meant", line)
            raise UserError(self.place, f"{labels} each say whether a row is an edge", remedy)
        return found[:1]

    def _positive(self, column: int) -> Condition | None:
        """The condition for a positive row, if the column holds an outcome such as a click."""
        if not vocabulary.is_outcome_name(self.names[column]):
            return None
        values, name = sorted(set(self.head.values(column))), self.head.reference(column)
        seen = {value.lower() for value in values}
        if seen and seen <= _BINARY:
            return Condition(name, ">", "0")
        if seen and seen <= set.union(*_YES_AND_NO):
            return Condition(
                name, "=" if values[-1].lower() in _YES_AND_NO[0] else "!=", values[-1]
            )
        return None

    def _id_column(self, among: list[int]) -> int | None:
        node_type = stem(self.spec.types[0])
        searches = (
            self._all_named({node_type}, among),
            self._all_named(vocabulary.NODE_NAMES, among),
            self._all_named(family(node_type) or set(), among),
            [at for at in among if is_id_name(self.names[at]) and family(self.names[at])],
            [at for at in among if is_id_name(self.names[at])],
            [at for at in among if family(self.names[at])],
        )
        return _only(next(filter(None, searches), []))

    def _all_named(self, stems: set[str], among: list[int]) -> list[int]:
        found = [at for at in among if stem(self.names[at]) in stems]
        # `product_id` wins over `product_name`.
        return [at for at in found if not folded(self.names[at]).endswith("name")] or found

    def _named(self, stems: set[str], among: list[int]) -> int | None:
        own = self._all_named(stems, [at for at in among if at < self.head.width])
        return _only(own or self._all_named(stems, among))

    def _without_absent_columns(self, spec: ColumnSpec) -> ColumnSpec:
        known = {*map(folded, self.names), *(str(at + 1) for at in range(self.head.width))}
        columns = [column for column in spec.columns if folded(column) in known]
        has_time = folded(spec.time.column or "") in known
        return replace(
            spec,
            columns=columns if columns[:2] == list(spec.columns[:2]) else (),
            where=[condition for condition in spec.where if folded(condition.column) in known],
            time=spec.time if has_time else TimeSpec(spec.time.is_used),
        )

    def _find(self, column: str, key: str) -> int:
        return find_column(self.head, column, key, self.place)

    def _warn_of_no_weight(self, reason: str, ends: list[int], column: int) -> None:
        agree, weigh = (self.spec.columns_line(self.head, one) for one in (ends, [*ends, column]))
        self.warnings.append(
            f"{self.head.label(column)} {reason}, so it is not taken as the weight. Set `{agree}` "
            f"to agree, or `{weigh}` to weigh by it"
        )

    def _unclear(self, cause: str, likely: list[int]) -> UserError:
        roles = zip(("source", "destination", "weight"), likely, strict=False)
        reading = " and ".join(f"{self.head.label(at)} is the {role}" for role, at in roles)
        lines = [self.spec.columns_line(self.head, likely)]
        outcomes = [one for at in self.free if (one := self._positive(at)) is not None]
        if outcomes and self.spec.key == "columns" and not self.spec.where:
            lines.append(self.spec.line("where", str(outcomes[0])))
        return UserError(self.place, cause, self.spec.advice(self.head, reading, *lines))

    def _refusal(self, cause: str, remedy: str) -> UserError:
        return UserError(self.place, cause, f"It starts:{self.head.shown()}\n{remedy}")


def _only(found: list[int]) -> int | None:
    return found[0] if len(found) == 1 else None
