"""The start of a table: its column names and first rows, and what those rows look like."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

from shardwalk.config.reading import Separator
from shardwalk.data.column_names import is_index_name, is_placeholder
from shardwalk.errors import excerpt

SAMPLE_ROWS = 100

_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|\.\d+)([eE][-+]?\d+)?")
_TIME = re.compile(
    r"\d{4}[-/.]\d\d?[-/.]\d\d?([T ].*)?|\d\d?[-/.]\d\d?[-/.]\d{2,4}( .*)?|\d\d?:\d\d.*"
    r"|(19|20)\d\d[01]\d[0-3]\d(\d\d){0,3}"  # 20240131, perhaps with the time.
    r"|([5-9]\d{8}|[12]\d{9})(\d{3}){0,3}(\.\d+)?"  # Since 1970, in seconds down to nanoseconds.
    r"|1\.\d+[eE]\+?(09|9|12|15|18)"
    r"|(3[6-9]|4\d)\d{3}([.,]\d+)?"  # A spreadsheet's days since 1900.
)


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


@dataclass(frozen=True)
class Head:
    """Columns count from 0. The partition columns follow the file's own `width` columns."""

    names: Sequence[str]
    """Empty if the file has no header."""
    rows: Sequence[Sequence[str]]
    width: int
    separator: Separator | None = None
    partition: Mapping[str, str] = field(default_factory=dict)
    """The names and values of the `key=value` folders that the file lies in."""
    first_is_unique: bool = False
    """The first column holds integers, none of them twice in thousands of rows or in all."""

    @property
    def has_names(self) -> bool:
        return not all(is_placeholder(name) or is_index_name(name) for name in self.names)

    @property
    def all_names(self) -> list[str]:
        return [*(self.names or [""] * self.width), *self.partition]

    @property
    def data_columns(self) -> list[int]:
        """The file's own columns, without the row numbers that pandas and R add."""
        named = [at for at, name in enumerate(self.names) if not is_index_name(name)]
        return named if len(named) > 1 or (named and self.partition) else list(range(self.width))

    def values(self, column: int) -> list[str]:
        """The column's first values, without the missing ones."""
        found = [row[column] for row in self.rows if column < len(row)]
        if column >= self.width:
            found = list(self.partition.values())[column - self.width :][:1]
        return [value for value in found if value not in ("", "\\N")]

    def label(self, column: int) -> str:
        """The column as a message calls it."""
        name = self.all_names[column]
        return excerpt(name) if name else f"column {column + 1}"

    def reference(self, column: int) -> str:
        """The column as a config calls it: by its name if that is safe, or else by position."""
        name = self.all_names[column]
        is_safe = re.fullmatch(r"[^=!<>,;]+", name) and not name.isdecimal()
        is_unique = column >= self.width or self.names.count(name) == 1
        return name if is_safe and is_unique and name.isprintable() else str(column + 1)

    def shown(self) -> str:
        """The header and the first rows, for a message."""
        rows = [self.names, *self.rows[:3]] if self.names else self.rows[:3]
        lines = (" | ".join(excerpt(value, 30) for value in row[:20]) for row in rows)
        return "".join(f"\n  {line}" for line in lines)

    def holds_numbers(self, column: int) -> bool:
        values = self.values(column)
        return 2 * sum(map(is_number, values)) >= len(values)

    def holds_times(self, column: int) -> bool:
        values = self.values(column)
        return 2 * sum(bool(_TIME.fullmatch(value)) for value in values) > len(values)

    def holds_lists(self, column: int) -> bool:
        """Whether the values are lists of ids, such as `1,2,3` or `[1, 2]`."""
        values = self.values(column)
        lengths = [_list_length(value) for value in values]
        lists = [value for value, length in zip(values, lengths, strict=True) if length > 1]
        # An id may have parts, as `52,13` and `7|12|3` do, but then all have equally many.
        are_numbers = all("," in value and is_number(value) for value in lists)
        vary = len(set(lengths)) > 1 and (are_numbers or max(lengths) > 2)
        are_marked = all(value[0] == "[" or value.count(",") > 1 for value in lists)
        return (20 if are_numbers else 3) * len(lists) > len(values) and (vary or are_marked)

    def integers(self, column: int) -> list[int]:
        """The column's first values if all are whole numbers of 0 or more, or else none."""
        values = self.values(column)
        are_whole = all(re.fullmatch(r"[0-9]{1,20}(\.0)?", value) for value in values)
        return [int(value.removesuffix(".0")) for value in values] if are_whole else []

    def starts_with_row_numbers(self) -> bool:
        numbers = self.integers(0)
        counts_from_0 = len(numbers) > 2 and numbers == list(range(len(numbers)))
        # A filtered frame keeps its old row numbers, with gaps.
        return counts_from_0 or (len(numbers) >= 20 and all(a < b for a, b in pairwise(numbers)))

    def holds_indexed_pairs(self) -> bool:
        """Whether the columns look like a row number and two ids, not two ids and a weight."""
        second, third = self.values(1), self.integers(2)
        if self.holds_times(2):
            return False
        if not self.starts_with_row_numbers():  # They may have been shuffled.
            return self.first_is_unique and max(third, default=0) > 10
        repeats = len(second) >= 10 and len(set(second)) < len(second) and len(set(third)) > 1
        return repeats or max(third, default=0) > 10 or not self.holds_numbers(2)

    def holds_triples(self) -> bool:
        """Whether three columns look like a node, one of a few relations, and another node."""
        heads, tails, middle = self.integers(0), self.integers(2), self.values(1)
        if not heads or not tails:
            return False
        if any(re.match(r"0\d", value) for value in self.values(2)):
            return True
        # A file that is sorted by destination also starts with few of them.
        changes = sum(a != b for a, b in pairwise(middle))
        is_mixed = changes >= 2 * len(set(middle)) or not self.holds_numbers(1)
        is_like_ids = max(tails) > 10 and 4 * median(tails) >= median(heads)
        return is_mixed and is_like_ids and 2 * len(set(middle)) < len(set(tails))


def _list_length(value: str) -> int:
    parts = re.split(r", ?|[;| ]", value)
    is_bracketed = value[0] == "[" and value[-1] == "]"
    have_digits = all(re.fullmatch(r"(?=\D*\d)[\w.-]+", part) for part in parts)
    if is_bracketed or have_digits or re.fullmatch(r"\w+(,\w+)+", value):
        return len(parts)
    return 1
