"""Works out, for `shardwalk init`, what each data file is and which relations it holds.

The readers' rules choose the columns. This adds the node types, the event column and the time.
"""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

import numpy as np

from shardwalk._native import NO_ROW
from shardwalk.config.reading import Format, ReadOptions
from shardwalk.config.schema import NodeType, Relation
from shardwalk.config.where import Condition
from shardwalk.data import column_names as vocabulary
from shardwalk.data.archives import list_parts
from shardwalk.data.column_names import ITEM_NAMES, USER_NAMES, family, is_id_name, stem, words
from shardwalk.data.columns import INIT_KEY, ColumnSpec, choose_columns
from shardwalk.data.head import Head, is_number
from shardwalk.data.tables import TableEdges
from shardwalk.data.times import TimeSpec
from shardwalk.errors import UserError
from shardwalk.ids import Ids

Role = Literal["edges", "test", "labels", "names", "features", "unused"]

_MAX_EVENTS = 12
_MAX_TABLES = 50
_SAMPLE_BATCHES = 40
_EVENT_NAME = re.compile(r"(event|action|behaviou?r|interaction|relation|edge)?(type|name)?")
_NOT_TABLES = (".py", ".ipynb", ".sh", ".yaml", ".yml", ".toml", ".pdf", ".png", ".jpg", ".html")
# The first word of a file's name that is found here gives its role.
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("valid", "validation", "val", "dev", "split", "feature"), "unused"),
    **dict.fromkeys(("nodes", "schema"), "unused"),
    **dict.fromkeys(("test", "held", "heldout", "holdout"), "test"),
    **dict.fromkeys(("label", "labels"), "labels"),
    **dict.fromkeys(("names", "titles"), "names"),
    **dict.fromkeys(("features", "meta", "metadata", "catalog", "catalogue"), "features"),
}
# These name a kind of code, which makes a poor name for a node type.
_TYPE_OF_CODE = {"u": "user", "cust": "customer"} | dict.fromkeys(
    ("i", "sku", "asin", "isbn", "stock", "stockcode", "prod"), "item"
)


@dataclass(frozen=True)
class Guess:
    """One relation, with the settings that read it."""

    relation: Relation
    path: str
    spec: ColumnSpec
    time: str | None


@dataclass(frozen=True)
class Inspector:
    """Looks into files, with the reading flags of the command."""

    options: ReadOptions
    columns: Sequence[str] = ()
    format: Format | None = None

    def tables_in(self, path: str) -> list[str]:
        """Splits a folder or a zip file that holds several tables. A table's parts stay one."""
        parts = [part.path for part in list_parts(path, self.format)]
        if len(parts) < 2 or not all(part.startswith(path) for part in parts):
            return [path]
        folder = parts[0]
        while not all(part.startswith(f"{folder}/") for part in parts):
            folder = folder.rpartition("/")[0]
        names = sorted({part[len(folder) + 1 :].partition("/")[0] for part in parts})
        if len(names) > _MAX_TABLES or any("=" in name for name in names):
            return [path]
        tables = [f"{folder}/{name}" for name in names]
        if any(_role_by_name(table) or _relation_by_name(table) for table in tables):
            return tables
        if len({re.sub(r"\d.*", "", name) for name in names}) == 1:
            return [path]
        heads = filter(None, map(self._head, tables))
        return tables if len({(*sorted(h.names), h.width) for h in heads}) > 1 else [path]

    def role(self, path: str) -> Role:
        """Tells edges from the other tables that come with them."""
        if _relation_by_name(path) and not path.endswith(_NOT_TABLES):
            return "edges"
        if role := _role_by_name(path):
            return role
        if (head := self._head(path)) is None:
            return "unused"
        names = [head.all_names[at] for at in head.data_columns]
        if vocabulary.ordered_pair(names) or all(
            one in map(family, names) for one in (USER_NAMES, ITEM_NAMES)
        ):
            return "edges"
        if sum(map(is_id_name, names)) == 2 and any(map(vocabulary.is_weight_name, names[2:3])):
            return "edges"
        try:
            spec = ColumnSpec(INIT_KEY, ("item", "item"), kind="catalogue")
            keys = head.values(choose_columns(head, spec, path).source)
        except UserError:
            keys = head.values(head.data_columns[0])
        if 10 * len(set(keys)) < 9 * len(keys):
            return "edges"
        # Each row has another id. It describes that node, unless it only links it to one other.
        if head.has_names:
            is_link = len(names) == 2 and all(map(is_id_name, names))
            return "edges" if is_link else "features"
        has_text = 2 * sum(" " in value for value in head.values(1)) > len(keys)
        return "features" if has_text or len(names) > 3 else "edges"

    def relations(self, path: str) -> list[Guess]:
        if (head := self._head(path)) is None:
            remedy = "Name a file or a folder that holds some."
            raise UserError(path, "there is no edge here", remedy)
        asked = ColumnSpec(INIT_KEY, ("user", "item"), self.columns, format=self.format)
        ends = self.read(path, asked).columns.used if self.columns else []
        event = next((at for at in _event_columns(head) if at not in ends), None)
        if ends:
            asked = replace(asked, types=_types(head, ends[:2], self.format))
        else:
            asked = replace(asked, types=_types(head, _ends(head, event), self.format))
        relation = _relation_by_name(path)
        if relation and not (ends or head.has_names):
            asked = replace(asked, types=(relation.source, relation.destination))
        if event is not None:
            some = Condition(head.reference(event), "=", head.values(event)[0])
            asked = replace(asked, where=(some,))
        chosen = self.read(path, replace(asked, time=TimeSpec(is_used=True))).columns
        if relation is None:
            source, destination = (_TYPE_OF_CODE.get(one, name_part(one)) for one in asked.types)
            relation = Relation(NodeType(source or "user"), "", NodeType(destination or "item"))
        used = [at for at in (chosen.source, chosen.destination, chosen.weight) if at is not None]
        is_plain = not head.names and used == list(range(head.width))
        spec = replace(
            asked,
            columns=() if is_plain or self.format == "adjacency" else [*map(head.reference, used)],
            where=[condition for at, condition in chosen.where if at != event],
        )
        time = None if chosen.time is None else head.reference(chosen.time)
        if event is None:
            return [Guess(relation, path, spec, time)]
        values = self._events(path, head.reference(event), head.reference(chosen.source))
        if len(values) < 2:
            return [Guess(relation, path, spec, time)]
        return [
            Guess(
                replace(relation, verb=name_part(value) or "event"),
                path,
                replace(spec, where=[Condition(head.reference(event), "=", value), *spec.where]),
                time,
            )
            for value in values
        ]

    def read(self, path: str, spec: ColumnSpec) -> TableEdges:
        return TableEdges(path, spec, self.options)

    def has_all_times(self, guess: Guess) -> bool:
        """Whether edges can be held out by time: every row has one, and they differ."""
        batches = self.read(guess.path, replace(guess.spec, time=TimeSpec(True))).batches()
        times = (make().times() for _, make in batches)
        spans = np.array([(one.min(), one.max()) for one in times if len(one)])
        return bool(spans.size and spans.min() < spans.max())  # False too if any is NaN.

    def first_ids(self, path: str, spec: ColumnSpec) -> list[Ids]:
        """The distinct ids at each end of a table's first few million rows."""
        batches = [make() for _, make in islice(self.read(path, spec).batches(), _SAMPLE_BATCHES)]
        ends = ([Ids.of([]), *(Ids(*batch.ids(end)) for batch in batches)] for end in (0, 1))
        return [Ids.join(pieces).distinct()[0] for pieces in ends]

    def _head(self, path: str) -> Head | None:
        return self.read(path, ColumnSpec(INIT_KEY, ("user", "item"), format=self.format)).head

    def _events(self, path: str, event: str, other: str) -> list[str]:
        """The kinds of event, commonest first, or none if there are too many to be kinds."""
        counts = Counter[str]()
        # The whole table is read, because it may be sorted by event.
        spec = ColumnSpec("columns", ("event", "node"), (event, other), format=self.format)
        for _, make in self.read(path, spec).batches():
            values, places = Ids(*make().ids(0)).distinct()
            counts.update(dict(zip(values, np.bincount(places).tolist(), strict=True)))
            if len(counts) > 100 * _MAX_EVENTS:
                return []
        return [value for value, _ in counts.most_common(_MAX_EVENTS)]


def share_among(ids: Ids, known: Ids) -> float:
    return float(np.mean(known.positions_of(ids) != NO_ROW)) if len(ids) else 0.0


def title(path: str) -> str:
    return os.path.basename(path.rstrip("/")).partition(".")[0]


def name_part(text: str) -> str:
    """As much of the text as a relation's name can hold."""
    return re.sub(r"\W+", "_", text.replace("2", "two")).strip("_")[:60]


def _role_by_name(path: str) -> Role | None:
    if path.endswith(_NOT_TABLES):
        return "unused"
    return next((_ROLES[word] for word in words(title(path)) if word in _ROLES), None)


def _relation_by_name(path: str) -> Relation | None:
    is_relation = re.fullmatch(r"[^\W\d]{1,64}(2[^\W\d]{1,64}){1,2}", title(path))
    return Relation.parse(title(path)) if is_relation else None


def _event_columns(head: Head) -> list[int]:
    def is_event(at: int) -> bool:
        values, name = set(head.values(at)), head.all_names[at]
        if not 0 < len(values) <= _MAX_EVENTS:
            return False
        if head.has_names or at >= head.width:
            return bool(name and _EVENT_NAME.fullmatch("".join(words(name))))
        is_few = 2 * len(values) < len(head.rows)
        return at > 1 and is_few and not any(map(is_number, values)) and not head.holds_times(at)

    columns = [*head.data_columns, *range(head.width, len(head.all_names))]
    return list(filter(is_event, columns)) if len(columns) > 2 else []


def _ends(head: Head, event: int | None) -> list[int]:
    """The two columns whose names give the node types, or none if that is not clear."""
    names = head.all_names
    own = [
        at
        for at in head.data_columns
        if at != event
        and not (vocabulary.is_time_name(names[at]) or vocabulary.is_weight_name(names[at]))
        and not vocabulary.is_outcome_name(names[at])
    ]
    every = [*own, *range(head.width, len(names))]
    users, items = (
        [at for at in every if family(names[at]) is one and words(names[at])[-1] != "name"]
        for one in (USER_NAMES, ITEM_NAMES)
    )
    if len(users) == len(items) == 1:
        return users + items
    if pair := vocabulary.ordered_pair([names[at] for at in own]):
        return [own[at] for at in pair]
    ids = [at for at in every if is_id_name(names[at]) or at in users + items]
    found = next((one for one in (own, ids) if len(one) == 2), [])
    return sorted(found, key=lambda at: at not in users)


def _types(head: Head, ends: list[int], given: Format | None) -> tuple[str, str]:
    if not ends or not head.has_names or given == "adjacency":
        return "user", "item"
    names = [head.all_names[at] for at in ends]
    if vocabulary.names_one_type(names):
        nouns = [vocabulary.noun(name) for name in names if stem(name) not in vocabulary.PEER_NAMES]
        shared = next(filter(None, nouns), "node")
        return shared, shared
    source, destination = (vocabulary.noun(name) or stem(name) for name in names)
    return source, destination
