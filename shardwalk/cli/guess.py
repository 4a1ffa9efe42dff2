"""Guesses, from a data file alone, which relations it holds."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np

from shardwalk.config.schema import NodeType, Relation
from shardwalk.data.columns import (
    DESTINATION_NAMES,
    SOURCE_NAMES,
    WEIGHT_NAMES,
    ColumnSpec,
    Head,
    is_id_name,
    is_number,
    is_time,
    stem,
)
from shardwalk.data.sources import plain_reading
from shardwalk.data.tables import TableEdges
from shardwalk.errors import UserError
from shardwalk.ids import Ids

_MAX_EVENTS = 12
_EVENT_NAME = re.compile(r"(event|action|behaviou?r|interaction|relation|edge)?_?(type)?")
_WHO = {"user", "customer", "visitor", "member", "account", "session", "u"}
_WHAT = {"item", "product", "movie", "film", "sku", "track", "video", "article", "i"}


@dataclass(frozen=True)
class Guess:
    relation: Relation
    path: str
    columns: tuple[str, ...]
    where: str | None
    time: str | None


def guess_relations(path: str, encoding: str) -> list[Guess]:
    head = _read(path, encoding, "1", "2").head
    if head is None:
        raise UserError(path, "there is no edge here", "Name a file or a folder that holds some.")
    names = [stem(name) for name in head.names] or [""] * head.width
    # pandas and R write their row numbers in a column with no name.
    free = [
        at
        for at in range(head.width)
        if not head.names or re.sub(r"^Unnamed: 0$|^__index.*", "", head.names[at])
    ]
    event = next((at for at in free if len(free) > 2 and _is_event(head, at)), None)
    time = next((at for at in free if len(free) > 2 and is_time(head, at, by_value=at > 1)), None)
    free = [at for at in free if at not in (event, time)]
    ends = _ends(head, names, free, path)
    weights = [
        at
        for at in free
        if at not in ends and (names[at] in WEIGHT_NAMES or (not head.names and len(free) == 3))
    ]
    weights = [
        at
        for at in weights
        if all(is_number(one) and not one.startswith("-") for one in head.values(at))
    ]

    def column(at: int) -> str:
        return (
            head.names[at]
            if head.names and not head.names[at].isdecimal() and "=" not in head.names[at]
            else str(at + 1)
        )

    relation = _relation(path, [names[at] for at in ends])
    columns, when = (
        tuple(map(column, [*ends, *weights[:1]])),
        None if time is None else column(time),
    )
    if event is None:
        return [Guess(relation, path, columns, None, when)]
    return [
        Guess(
            Relation(relation.source, name_part(value) or "event", relation.destination),
            path,
            columns,
            f"{column(event)}={value}",
            when,
        )
        for value in _events(path, encoding, event, ends[0])
    ]


def name_part(text: str) -> str:
    """What a relation's name can hold of it."""
    return re.sub(r"\W+", "_", text.replace("2", "two")).strip("_")[:60]


def _read(path: str, encoding: str, *columns: str) -> TableEdges:
    return TableEdges(
        path, ColumnSpec("columns", ("user", "item"), columns), plain_reading(encoding)
    )


def _is_event(head: Head, at: int) -> bool:
    values = set(head.values(at))
    if head.names:
        return bool(_EVENT_NAME.fullmatch(head.names[at].lower())) and len(values) <= _MAX_EVENTS
    return (
        at > 1
        and len(values) <= _MAX_EVENTS
        and not any(map(is_number, values))
        and not is_time(head, at, True)
    )


def _ends(head: Head, names: list[str], free: list[int], path: str) -> list[int]:
    if len(free) < 2:
        raise UserError(path, "there is no second column", "An edge needs two ids.")
    ends = [
        next((at for at in free if names[at] in usual), None)
        for usual in (_WHO | SOURCE_NAMES, _WHAT | DESTINATION_NAMES)
    ]
    others = sorted(
        (at for at in free if at not in ends),
        key=lambda at: not (head.names and is_id_name(head.names[at])),
    )
    return [others.pop(0) if end is None else end for end in ends]


def _relation(path: str, names: list[str]) -> Relation:
    """The file's name may say it, or else its header."""
    title = PurePath(path).name.partition(".")[0]
    if "2" in title:
        try:
            return Relation.parse(title)
        except UserError:
            pass
    source, destination = (name_part(name.rstrip("0123456789")) for name in names)
    if source in SOURCE_NAMES or destination in DESTINATION_NAMES:
        source = destination = "node"
    return Relation(NodeType(source or "user"), "", NodeType(destination or "item"))


def _events(path: str, encoding: str, event: int, other: int) -> list[str]:
    """The commonest first. The whole table is read, for it may be sorted by event."""
    counts = Counter[str]()
    for _, make in _read(path, encoding, str(event + 1), str(other + 1)).batches():
        values, places = Ids(*make().ids(0)).distinct()
        counts.update(dict(zip(values, np.bincount(places).tolist(), strict=True)))
    return [value for value, _ in counts.most_common(_MAX_EVENTS)]
