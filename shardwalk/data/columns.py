"""Chooses the columns of a table that hold the source, the destination and the weight."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from shardwalk.config.reading import Separator
from shardwalk.errors import UserError, excerpt, nearest_hint

SOURCE_NAMES = {"source", "src", "from", "head", "start", "follower"}
DESTINATION_NAMES = {"destination", "dest", "dst", "target", "tgt", "to", "tail", "followee"}
WEIGHT_NAMES = {"weight", "weights", "w", "count", "cnt", "rating", "score", "value"}
TIME_REMEDY = "Write times as numbers, or with the year first, such as 2024-01-31 13:45."
_TYPE_NAMES = {"type", "ntype", "nodetype"}

_TIME_NAME = re.compile(r"(.*_)?(ts|dt|date|datetime|day|timestamp)|.*_at|time|timestamp.*")
_TIME_VALUE = re.compile(
    r"\d{4}[-/.]\d\d?[-/.]\d\d?([T ].*)?|\d\d?[-/.]\d\d?[-/.]\d{2,4}( .*)?|\d\d?:\d\d.*"
    r"|(19|20)\d\d[01]\d[0-3]\d(\d\d){0,3}"  # 20240131, perhaps with the time.
    r"|([5-9]\d{8}|[12]\d{9})(\d{3}){0,3}(\.\d+)?"  # Since 1970, in seconds down to nanoseconds.
    r"|1\.\d+[eE]\+?(09|9|12|15|18)"
)
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|\.\d+)([eE][-+]?\d+)?")
_FLOAT_ID = re.compile(r"-?\d+\.0|-?\d\.\d+[eE]\+\d\d")


@dataclass(frozen=True)
class ColumnSpec:
    """What the config says of one input."""

    key: str
    """The setting that chooses its columns."""
    types: tuple[str, str]
    columns: Sequence[str] = ()
    where: tuple[str, str] | None = None
    is_nodes: bool = False
    time: str | None = None
    takes_features: bool = False

    @property
    def names(self) -> list[str]:
        """The columns that are asked for by name."""
        return [folded(column) for column in self.columns if not column.isdecimal()]


@dataclass(frozen=True)
class Head:
    """A table's names, if it has any, and its first rows."""

    names: Sequence[str]
    rows: Sequence[Sequence[str]]
    width: int
    separator: Separator | None = None

    def values(self, column: int) -> list[str]:
        found = (row[column] for row in self.rows if column < len(row))
        return [value for value in found if value not in ("", "\\N")]

    def label(self, column: int) -> str:
        return excerpt(self.names[column]) if self.names else f"column {column + 1}"


@dataclass(frozen=True)
class Columns:
    """Positions, from 0."""

    source: int
    destination: int
    weight: int | None = None
    where: tuple[int, str] | None = None
    doubts: tuple[str, ...] = ()
    time: int | None = None
    takes_rest: bool = False
    """The destination is all the other columns, joined by tabs."""

    @property
    def used(self) -> list[int]:
        chosen = [
            self.source,
            self.destination,
            self.weight,
            self.where and self.where[0],
            self.time,
        ]
        return [column for column in chosen if isinstance(column, int)]

    def describe(self, head: Head) -> str:
        weight = "no weight" if self.weight is None else f"weight {head.label(self.weight)}"
        ends = f"source {head.label(self.source)}, destination {head.label(self.destination)}"
        return f"{ends}, {weight}"


def folded(name: str) -> str:
    return name.lstrip("#%").strip().casefold()


def stem(name: str) -> str:
    """`user` for `User ID`, `userId` and `user_id`, and `from` for `FromNodeId`."""
    return re.sub(
        r"(?<=.)(node)?(ids?|idx|name)?$", "", re.sub(r"[\W_]", "", folded(name)), count=1
    )


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def is_id_name(name: str) -> bool:
    return bool(re.search(r"(?i:(^|[_ .])id)$|[a-z]I[dD]$", name))


def choose_columns(head: Head, wanted: ColumnSpec, place: str) -> Columns:
    if wanted.is_nodes:
        return _node_columns(head, wanted)
    where = wanted.where and (_find(head, wanted.where[0], "where", place), wanted.where[1])
    time = _find(head, wanted.time, "eval.time_column", place) if wanted.time else None
    doubts: list[str] = []
    if wanted.columns:
        chosen = [_find(head, column, wanted.key, place) for column in wanted.columns]
        if len(set(chosen)) < len(chosen):
            raise UserError(place, f"{wanted.key} names one column twice", "Name each once.")
    else:
        free = [column for column in range(head.width) if column not in (where and where[0], time)]
        chosen, doubts = _guess(head, wanted, free, place)
    for column in chosen[:2]:
        values = head.values(column)
        floats = [value for value in values if _FLOAT_ID.fullmatch(value)]
        if 2 * len(floats) > len(values):
            doubts.append(
                f"the ids in {head.label(column)} look like floats, such as {floats[0]}. They are "
                "kept as written, and large ones may have lost digits. In pandas, give the column "
                "the Int64 type, and in a spreadsheet, format it as text"
            )
    return Columns(
        chosen[0], chosen[1], chosen[2] if chosen[2:] else None, where, tuple(doubts), time
    )


def _node_columns(head: Head, wanted: ColumnSpec) -> Columns:
    """A node file is read as edges from each id to itself, where the type is the wanted one."""
    type_is_second = wanted.types[0] in set(head.values(1)) - set(head.values(0))
    named = (at for at, name in enumerate(head.names) if stem(name) in _TYPE_NAMES)
    kind = next(named, int(type_is_second and len(set(head.values(1))) < len(set(head.values(0)))))
    others = [at for at in range(max(2, head.width)) if at != kind]
    node = next((at for at in others if head.names[at:] and is_id_name(head.names[at])), others[0])
    return Columns(node, node, None, (kind, wanted.types[0]), takes_rest=wanted.takes_features)


def _find(head: Head, column: str, key: str, place: str) -> int:
    if column.isdecimal():
        if len(column) > 9 or not 1 <= int(column) <= head.width:
            cause = f"{key} asks for column {excerpt(column)}, but there are {head.width}"
            raise UserError(place, cause, "Columns count from 1.")
        return int(column) - 1
    found = [at for at, name in enumerate(head.names) if name == column] or [
        at for at, name in enumerate(head.names) if folded(name) == folded(column)
    ]
    if len(found) == 1:
        return found[0]
    cause = f"{key} asks for the column {excerpt(column)}, but {len(found) or 'none'} of its "
    remedy = "Choose columns by position, such as [1, 2]."
    if head.names and not found:
        remedy = nearest_hint(column, [name[:80] for name in head.names[:100]])
    cause += "columns have that name" if head.names else "lines is a header with that name"
    raise UserError(place, cause, remedy)


def _guess(
    head: Head, wanted: ColumnSpec, free: list[int], place: str
) -> tuple[list[int], list[str]]:
    def unclear(cause: str) -> UserError:
        remedy = f"Choose them with `{wanted.key}: [source, destination]`, by name or position."
        return UserError(place, f"{cause}, so it is not clear which columns hold the edges", remedy)

    if head.names:
        # pandas and R write their row numbers in a column with no name.
        free = [at for at in free if not re.fullmatch(r"|Unnamed: 0|__index.*", head.names[at])]
    if len(free) < 2:
        raise UserError(place, "there is no second column", "An edge needs two ids.")
    names = {at: stem(head.names[at]) if head.names else "" for at in free}
    weight = next((at for at in free if names[at] in WEIGHT_NAMES and len(free) > 2), None)
    ends = _named_ends(names, wanted.types)
    others = [at for at in free if at not in ends and at != weight]
    missing = ends.count(None)
    # Without a name to say so, large numbers at the front are ids rather than times.
    times = [at for at in others if is_time(head, at, by_value=at not in others[:missing])]
    if len(others) - len(times) < missing:
        times = []
    others = [at for at in others if at not in times]
    if len(others) > missing and missing:
        in_order = all(end in (None, at) for end, at in zip(ends, free, strict=False))
        third_is_last = len(others) == missing + 1 and weight is None
        if not (in_order and others[0] in free[:2] and (third_is_last or weight == free[2])):
            raise unclear(f"it has {head.width} columns")
    chosen = [others.pop(0) if end is None else end for end in ends]

    if weight is None and len(others) == 1:
        third, values = others[0], head.values(others[0])
        numeric = 2 * sum(map(is_number, values)) >= len(values)
        if not head.names and not numeric:
            raise unclear(f"{head.label(third)} holds text such as {excerpt(values[0])}")
        if not head.names or (values and numeric and not is_id_name(head.names[third])):
            weight = third
    doubts = []
    if weight is None and times:
        doubts.append(
            f"{head.label(times[0])} looks like a time, so it is not taken as the weight. Set "
            f"`{wanted.key}: [{chosen[0] + 1}, {chosen[1] + 1}]` to agree, or add "
            f"{times[0] + 1} to weigh by it"
        )
    return chosen if weight is None else [*chosen, weight], doubts


def _named_ends(names: dict[int, str], types: tuple[str, str]) -> list[int | None]:
    """The source's and the destination's columns, where a name picks out just one."""
    ends: list[int | None] = []
    for node_type, usual in zip(types, (SOURCE_NAMES, DESTINATION_NAMES), strict=True):
        own = [at for at in names if names[at] == stem(node_type) and types[0] != types[1]]
        found = own or [at for at in names if names[at] in usual]
        ends.append(found[0] if len(found) == 1 and found[0] not in ends else None)
    return ends


def is_time(head: Head, column: int, by_value: bool) -> bool:
    if head.names and _TIME_NAME.fullmatch(folded(head.names[column])):
        return True
    values = head.values(column)
    return by_value and 2 * sum(bool(_TIME_VALUE.fullmatch(one)) for one in values) > len(values)
