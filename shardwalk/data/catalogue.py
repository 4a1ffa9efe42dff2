"""Reads a table that has a row for each node, such as a product catalogue, as typed columns."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk._native import NO_ROW, DayOrder
from shardwalk.config.reading import FeatureKind, ReadOptions
from shardwalk.data.batches import LIST_MARK, Cells
from shardwalk.data.column_names import folded, is_id_name, is_time_name, words
from shardwalk.data.columns import ColumnSpec, find_column
from shardwalk.data.float_ids import canonical_ids, integer_ids
from shardwalk.data.head import Head
from shardwalk.data.tables import TableEdges
from shardwalk.data.times import are_dates, day_order
from shardwalk.errors import UserError, excerpt
from shardwalk.events import log
from shardwalk.ids import Ids
from shardwalk.units import plural

_SAMPLE_CELLS = 2000
_MAX_SAMPLE_CHARACTERS = 1 << 21
_MAX_WIDTH = 1 << 14
_NO_VALUE = {"na", "n/a", "#n/a", "nan", "null", "none", "-", "?", "[]", LIST_MARK}
_CODE_WORDS = {"code", "zip", "zipcode", "postcode", "category", "class", "type", "group"}
_PRICE = re.compile(r"[$€£¥₹]? ?(-?\d{1,3}(,\d{3})+\.\d+|-?[\d.,]+) ?[$€£¥₹%]?")
_KIND_NAMES = {
    "category": "a category",
    "categories": "several categories",
    "number": "a number",
    "date": "a date",
    "text": "free text",
    "vector": "a vector",
}


class FeatureSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """How one column is read. It is stored, so that new rows can be read in the same way."""

    name: str
    kind: FeatureKind
    separator: str = ""
    """What stands between several categories."""
    width: int = 0
    """The length of a vector."""
    day_first: bool = False


@dataclass(frozen=True)
class Column:
    """One feature of every row."""

    spec: FeatureSpec
    present: NDArray[np.bool_]
    numbers: NDArray[np.floating] = field(default_factory=lambda: np.empty(0))
    """A number, a date or a vector for each row, with NaN where it has none."""
    texts: Ids = field(default_factory=lambda: Ids.of([]))
    """A text or a category for each row, or else all the rows' categories in turn."""
    counts: NDArray[np.uint32] = field(default_factory=lambda: np.empty(0, np.uint32))
    """How many categories each row has."""


@dataclass(frozen=True)
class Catalogue:
    """A table of features, with one row for each distinct id."""

    ids: Ids
    id_column: str
    columns: list[Column]
    skipped: dict[str, str]
    """Each column that is not used, and why."""

    @cached_property
    def digest(self) -> str:
        total = xxhash.xxh3_64(msgspec.json.encode([column.spec for column in self.columns]))
        arrays: list[NDArray[np.generic]] = [self.ids.text, self.ids.offsets]
        for one in self.columns:
            arrays += [one.numbers, one.texts.text, one.texts.offsets, one.counts]
        for array in arrays:
            total.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return total.hexdigest()

    def describe(self, known: Ids | None = None) -> list[str]:
        """Says how each column was taken, and what share of the `known` nodes it covers."""
        rows, count, noun = np.arange(len(self.ids)), len(self.ids), "rows"
        if known is not None:
            places = self.ids.positions_of(known)
            rows, count, noun = places[places != NO_ROW].astype(np.int64), len(known), "nodes"
        lines = []
        for column in self.columns:
            spec, share = column.spec, np.count_nonzero(column.present[rows]) / max(1, count)
            kind = _KIND_NAMES[spec.kind] + f" of {spec.width:,}" * bool(spec.width)
            shown = "under 1%" if 0 < share < 0.01 else f"{int(100 * share)}%"
            lines.append(f"{excerpt(spec.name)} is {kind}, for {shown} of the {noun}")
        return lines + [f"{excerpt(name)} is not used: {why}" for name, why in self.skipped.items()]


def read_catalogue(
    path: str, node_type: str, options: ReadOptions, like: Sequence[FeatureSpec] | None = None
) -> Catalogue:
    """Reads the columns of `feature_columns`, or all. `like` overrules both columns and kinds."""
    kinds = dict(options.feature_columns.get(node_type, {}))
    ids_in = [name for name, kind in kinds.items() if kind == "id"]
    key = f"feature_columns.{node_type}"
    spec = ColumnSpec(key, (node_type, node_type), ids_in, kind="catalogue")
    table = TableEdges(path, spec, options)
    if (head := table.head) is None:
        raise UserError(table, "there is no row here", "Check the job that writes this table.")
    id_at = table.columns.source
    if like is not None:
        wanted = _positions_like(head, like, id_at, str(table))
    elif kinds.keys() - set(ids_in):
        chosen = (name for name in kinds if name not in ids_in)
        wanted = {name: find_column(head, name, key, str(table)) for name in chosen}
    else:
        every = [*head.data_columns, *range(head.width, len(head.all_names))]
        wanted = {_name(head, at): at for at in every if at != id_at}
    written, *cells = table.cells([id_at, *wanted.values()])
    assert isinstance(written, Ids)
    rows = _Rows(integer_ids(written, str(table)))
    by_name = {name: rows.of(one) for name, one in zip(wanted, cells, strict=True)}
    if rows.conflicts:
        log.warning(
            "%s: rows with the same id differ for %s, such as %s. In each column, the last value "
            "counts.",
            *(table, plural(len(rows.conflicts), "id"), excerpt(rows.ids.at(min(rows.conflicts)))),
        )
    if like is not None:
        nothing = Ids(np.empty(0, np.uint8), np.zeros(len(rows.ids) + 1, np.uint64))
        columns = [_typed(by_name.get(one.name, nothing), one) for one in like]
        return Catalogue(rows.ids, _name(head, id_at), columns, {})
    columns, skipped = [], {}
    for name, values in by_name.items():
        kind = kinds.get(name, "auto")
        found = _spec_of(name, kind, values)
        column = None if isinstance(found, str) else _typed(values, found)
        if column and column.present.any():
            columns.append(column)
        elif kind == "auto":
            skipped[name] = found if isinstance(found, str) else "no value can be read"
        else:
            cause = f"no value of {excerpt(name)} can be read as {_KIND_NAMES[kind]}"
            raise UserError(table, cause, f"Correct {key}. It starts:{head.shown()}")
    if not columns:
        raise UserError(table, "no column holds a feature", f"It starts:{head.shown()}")
    return Catalogue(rows.ids, _name(head, id_at), columns, skipped)


def _name(head: Head, column: int) -> str:
    name = head.all_names[column]
    return name if name and head.all_names.count(name) == 1 else str(column + 1)


def _positions_like(
    head: Head, like: Sequence[FeatureSpec], id_at: int, place: str
) -> dict[str, int]:
    """Finds the columns that an earlier table had. Some may be absent, but not all."""
    every = range(len(head.all_names))
    known = {str(at + 1): at for at in every} | {folded(_name(head, at)): at for at in every}
    found = {one.name: known.get(folded(one.name), id_at) for one in like}
    if not (found := {name: at for name, at in found.items() if at != id_at}):
        names = ", ".join(excerpt(one.name) for one in like[:10])
        cause = f"it has none of the columns that the model was trained with: {names}"
        raise UserError(place, cause, f"Give it the same header. It starts:{head.shown()}")
    return found


class _Rows:
    """Reduces a table's rows to one for each id, and drops those that have no id."""

    def __init__(self, written: Ids) -> None:
        self._kept = np.flatnonzero(np.diff(written.offsets))
        is_whole = len(self._kept) == len(written)
        self.ids, self._places = (written if is_whole else written.take(self._kept)).distinct()
        self._is_plain = len(self.ids) == len(written)
        if self._is_plain:
            self.ids = written
        self.conflicts: set[int] = set()

    def of(self, cells: Cells) -> Cells:
        """Takes each id's last value that is not empty."""
        if self._is_plain:
            return cells
        if isinstance(cells, Ids):
            is_filled = np.diff(cells.offsets) > 0
            codes: NDArray[np.integer] = cells.distinct()[1]
            padded: Cells = Ids.join([cells, Ids.of([""])])
        else:
            is_filled, codes = (
                ~np.isnan(cells[:, 0]),
                np.unique(cells, axis=0, return_inverse=True)[1],
            )
            padded = np.vstack([cells, np.full_like(cells[:1], np.nan)])
        rows, places = self._kept[is_filled[self._kept]], self._places[is_filled[self._kept]]
        last = np.full(len(self.ids), -1, np.int64)
        np.maximum.at(last, places, rows)
        self.conflicts.update(np.unique(places[codes[rows] != codes[last[places]]]).tolist())
        last[last < 0] = len(cells)
        return padded.take(last) if isinstance(padded, Ids) else padded[last]


def _spec_of(name: str, kind: FeatureKind, cells: Cells) -> FeatureSpec | str:
    """Works out how to read a column from a sample of it, or returns why it is not used."""
    if not isinstance(cells, Ids):
        return FeatureSpec(name, "vector", width=cells.shape[1])
    sizes = np.diff(cells.offsets)
    filled = np.flatnonzero(sizes)
    count = min(_SAMPLE_CELLS, 20 + _MAX_SAMPLE_CHARACTERS * len(filled) // max(1, len(cells.text)))
    sample = cells.take(np.random.default_rng(0).permutation(filled)[:count])
    values = [value for value in sample if value.casefold() not in _NO_VALUE]
    if not values:
        return "it is empty"
    pieces = [re.findall(rf"[^\s,;|\[\]{{}}{LIST_MARK}]+", value) for value in values]
    width = Counter(map(len, pieces)).most_common(1)[0][0]
    separator = _separator(values)
    if kind == "auto":
        kind = _kind_of(name, values, width, separator)
        if kind == "category" and is_id_name(name) and len(cells.distinct()[0]) == len(cells) > 20:
            return "it is another id of each row"
    if kind == "vector":
        return FeatureSpec(name, kind, width=width) if 0 < width <= _MAX_WIDTH else "it is too long"
    if kind == "categories":
        usual = next((mark for mark in "|;," if any(mark in value for value in values)), " ")
        return FeatureSpec(name, kind, separator or usual)
    lines = (one.lines() for one in [cells])
    is_day_first = kind == "date" and day_order(values, lines) == DayOrder.DAY_FIRST
    return FeatureSpec(name, kind, day_first=is_day_first)


def _kind_of(name: str, values: list[str], width: int, separator: str) -> FeatureKind:
    sample = Ids.of(values)
    if np.mean(~np.isnan(_numbers(sample))) >= 0.9:
        is_code = is_id_name(name) or _CODE_WORDS & set(words(name)[-1:])
        if is_code or any(re.match(r"0\d", value) for value in values):
            return "category"
        return "date" if is_time_name(name) and words(name)[-1] != "time" else "number"
    if are_dates(values, name):
        return "date"
    if 1 < width <= _MAX_WIDTH:
        vectors = _native.cells_as_vectors(sample.text, sample.offsets, width).reshape(-1, width)
        whole = vectors[~np.isnan(vectors[:, 0])]
        # A list of codes holds whole numbers, and none of them twice.
        are_codes = not (whole % 1).any() and np.diff(np.sort(whole), axis=1).all()
        if len(whole) >= 0.9 * len(values) and not are_codes:
            return "vector"
    if separator:
        return "categories"
    lengths = [len(value.split()) for value in values]
    repeats = 2 * len(set(values)) <= len(values) and np.mean(lengths) <= 3
    # A script that has no spaces between its words is text all the same.
    are_single_words = max(lengths) == 1 and all(value.isascii() for value in values)
    return (
        "category"
        if (repeats and np.mean(list(map(len, values))) <= 30) or are_single_words
        else "text"
    )


def _separator(values: list[str]) -> str:
    """The mark that cuts the values into a few short categories that recur, if there is one."""
    if any(LIST_MARK in value for value in values):
        is_prose = (
            np.mean(
                [
                    len(piece.split())
                    for value in values
                    for piece in value.split(LIST_MARK)
                    if piece
                ]
            )
            > 5
        )
        return "" if is_prose else LIST_MARK
    if all(value[0] + value[-1] in ("[]", "{}") for value in values):
        return ","
    for mark in "|;>, ":
        pieces = [piece.strip() for value in values for piece in value.split(mark)]
        is_common = (50 if mark == "|" else 10) * sum(mark in value for value in values) >= len(
            values
        )
        recur = mark == "|" or 2 * len(set(pieces)) <= len(pieces)
        are_short = np.mean([len(piece.split()) for piece in pieces]) <= 3
        if is_common and (all(map(str.isdecimal, pieces)) or (mark != " " and recur and are_short)):
            return mark
    return ""


def _numbers(cells: Ids) -> NDArray[np.float64]:
    """Reads numbers, and also prices such as $1,299.00."""
    numbers = _native.cells_as_numbers(cells.text, cells.offsets)
    unread = np.flatnonzero(np.isnan(numbers) & (np.diff(cells.offsets) > 0))
    distinct, places = cells.take(unread).distinct()
    prices = (_PRICE.fullmatch(value) for value in distinct)
    plain = Ids.of((one[1].replace(",", "") if one[2] else one[1]) if one else "" for one in prices)
    numbers[unread] = _native.cells_as_numbers(plain.text, plain.offsets)[places]
    return numbers


def _typed(cells: Cells, spec: FeatureSpec) -> Column:
    """Converts a column. A value that is not of its kind counts as missing."""
    if not isinstance(cells, Ids):
        if spec.kind == "vector" and cells.shape[1] == spec.width:
            return Column(spec, ~np.isnan(cells[:, 0]), cells)
        cause = (
            f"it holds vectors of {cells.shape[1]:,} numbers, unlike the table that was trained on"
        )
        raise UserError(f"the column {excerpt(spec.name)}", cause, "Make the column as before.")
    if spec.kind == "vector":
        vectors = _native.cells_as_vectors(cells.text, cells.offsets, spec.width)
        return _typed(vectors.reshape(-1, spec.width), spec)
    if spec.kind in ("number", "date"):
        order = DayOrder.DAY_FIRST if spec.day_first else DayOrder.MONTH_FIRST
        is_date = spec.kind == "date"
        numbers = (
            _native.cells_as_times(cells.text, cells.offsets, order) if is_date else _numbers(cells)
        )
        return Column(spec, ~np.isnan(numbers), numbers)
    if spec.kind == "categories":
        tokens, counts = _native.cells_as_tokens(cells.text, cells.offsets, spec.separator)
        return Column(spec, counts > 0, texts=Ids(*tokens), counts=counts)
    if spec.kind == "category":
        cells = canonical_ids(cells)  # pandas writes the code 7 as 7.0 if another is missing.
    return Column(spec, np.diff(cells.offsets) > 0, texts=cells)
