"""Finds a text table's separator and header in its first lines."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile, takewhile

from shardwalk._native import count_lines, first_rows
from shardwalk.config.reading import SEPARATORS, Separator
from shardwalk.data.column_names import KNOWN_NAMES, NODE_NAMES, family, folded, is_id_name, stem
from shardwalk.data.columns import ColumnSpec
from shardwalk.data.files import InputFile
from shardwalk.data.head import SAMPLE_ROWS, Head, is_number
from shardwalk.errors import UserError

_MAX_TITLES = 30
_LONG_SAMPLE_ROWS = 20_000
# Ids that a program writes for "no value", and that no one gives to a column.
_NOT_NAMES = {"na", "n/a", "nan", "null", "none", "\\n"}
_NAME = re.compile(r"[#%:]? ?[^\W\d][\w .:/#%()\[\]-]*")

Row = tuple[int, list[str]]


@dataclass(frozen=True)
class TextDialect:
    """How a text file starts, and where its data begins."""

    head: Head
    skip: int
    """The lines before the first row of data."""
    header_line: int | None = None
    """From 1."""
    is_guess: bool = False
    """The header has no known names, and only differs from the rows below it."""

    def __str__(self) -> str:
        header = f"header on line {self.header_line}" if self.header_line else "no header"
        return f"separator {self.head.separator}, {header}"


def find_dialect(
    text: str,
    file: InputFile,
    spec: ColumnSpec,
    separator: Separator | None,
    header: bool | None,
    lead: Head | None,
) -> TextDialect:
    """`lead` is another part's head. The result has no rows if `text` holds no data."""
    # These comments are taken off first, because there may be more of them than the sample holds.
    notes = re.match(r"(?:(?:%[% ].*|%|# .*|#|)\n)*+", text)
    assert notes is not None
    text, above = text[notes.end() :], count_lines(notes[0])
    separator = separator or _find_separator(text, lead.separator if lead else None, file.path)
    if spec.kind == "ids":
        are_split = [len(fields) > 1 for _, fields in _first_rows(text, separator)]
        if separator == "space" or 2 * sum(are_split) <= len(are_split):
            separator = "tab"  # Each line is one id, whatever it holds.
    found = [(above + line, fields) for line, fields in _first_rows(text, separator)]
    rows = [(line, _filled(fields) or [""]) for line, fields in found]
    # Where the folders give one end of each edge, the file may hold only the other.
    width = _usual_width(rows, default=1 if file.partitions or spec.kind == "ids" else 2)
    comments = _leading_comments(rows, width)[: SAMPLE_ROWS - 2]
    skip, rows = comments[-1][0] + 1 if comments else above, rows[len(comments) :]
    at, is_guess = None, False
    if header is not False:
        at, is_guess = _find_header(rows, spec, lead.names if lead else (), width)
    if header and at is None and rows:
        at = next((i for i, row in enumerate(rows[:_MAX_TITLES]) if len(row[1]) >= width), 0)
    if at is None:
        found = found[len(comments) :]
        # A column may be empty in most rows, as the ids of guests are, and still be a column.
        if spec.columns or width < 2:
            width = _usual_width(found, width)
        head = Head((), [fields for _, fields in rows], width, separator, file.partitions)
        if spec.kind == "edges" and spec.format is None:
            _refuse_lists(head, found, spec, file.path)
        if spec.kind == "edges" and not (spec.columns or lead) and width > 2:
            head = replace(head, first_is_unique=_first_is_unique(head, text))
        return TextDialect(head, skip)
    line, names = rows[at]
    below = [fields for _, fields in rows[at + 1 :]]
    below = [row for row in below if row != names] or below
    head = Head(names, below, len(names), separator, file.partitions)
    skip = line + 1 + sum(name.count("\n") for name in names)
    return TextDialect(head, skip, line + 1, is_guess and not header)


def _first_rows(text: str, separator: Separator) -> list[Row]:
    return first_rows(text, SEPARATORS[separator][0], SAMPLE_ROWS)


def _first_is_unique(head: Head, text: str) -> bool:
    """Whether the first column never repeats although the second does, as row numbers would."""
    if len(set(head.integers(0))) < max(50, len(head.rows)) or head.separator is None:
        return False
    rows = first_rows(text, SEPARATORS[head.separator][0], _LONG_SAMPLE_ROWS)
    firsts, seconds = ({tuple(row[at : at + 1]) for _, row in rows} for at in (0, 1))
    return len(firsts) == len(rows) > len(seconds)


def _refuse_lists(head: Head, rows: list[Row], spec: ColumnSpec, place: str) -> None:
    """Lines of many different lengths are an adjacency list, not a table with a few bad lines."""
    widths = Counter(len(fields) for _, fields in rows)
    if len(widths) > 2 and max(widths.values()) < 0.7 * len(rows) and len(rows) > 5:
        cause = f"its lines have from {min(widths)} to {max(widths):,} fields"
        raise UserError(place, cause, spec.adjacency_advice(head))


def _find_separator(text: str, likely: Separator | None, place: str) -> Separator:
    """Of the separators that split most rows, finds the one that splits them most evenly."""
    shares: dict[Separator, tuple[float, float]] = {}
    for name in sorted(SEPARATORS, key=lambda name: name != likely or name == "space"):
        shares[name] = _split_shares(_first_rows(text, name))
        if shares[name][0] > 0.5 and name in ("hive", "tab", likely) and name != "space":
            return name
    # An id such as `std::map` holds `::` too, but it does not start with a number.
    colons = shares.pop("double_colon")
    starts = [fields[0] for _, fields in _first_rows(text, "double_colon")]
    if colons[0] > 0.5 and (
        colons[1] > max(even for _, even in shares.values())
        or all(map(str.isdecimal, starts[1:] or starts))
    ):
        return "double_colon"
    marks = [name for name in shares if name != "space" and shares[name][0] > 0.5]
    if not marks:
        return max(shares, key=lambda name: (shares[name][0], name == "tab"))
    best: list[Separator] = [
        name for name in marks if shares[name][1] == max(shares[mark][1] for mark in marks)
    ]
    lines = [",".join(fields) for _, fields in _first_rows(text, "comma")]
    if len(best) > 1 and not any(re.search(r"\D,|,\D", line) for line in lines):
        best = [name for name in best if name != "comma"]  # They are decimal commas.
    if best == ["comma"] and all(re.fullmatch(r"([^\s,]+ +){2}\d+(,\d+)?", one) for one in lines):
        best.append("space")
    if len(best) > 1:
        cause = f"its fields may be separated by {best[0]}s or by {best[1]}s"
        raise UserError(place, cause, f"Set `separator` to {best[0]} or to {best[1]}.")
    return best[0]


def _split_shares(rows: list[Row]) -> tuple[float, float]:
    """The share of rows that have several fields, and that have the usual number of them.

    Early rows count less, since they may be titles.
    """
    by_width: Counter[int] = Counter()
    for number, (_, fields) in enumerate(rows, 1):
        cuts_quotation = re.search(r'[,;|]"[^"\0]*\0[^"]*"(\0|$)', "\0".join(fields))
        if any(fields[1:]) and not cuts_quotation:
            by_width[len(fields)] += number
    total = max(1, sum(range(len(rows) + 1)))
    return by_width.total() / total, max(by_width.values(), default=0) / total


def _filled(fields: list[str]) -> list[str]:
    return list(dropwhile(lambda field: not field, reversed(fields)))[::-1]


def _usual_width(rows: list[Row], default: int) -> int:
    widths = Counter(len(fields) for _, fields in rows[len(rows) // 3 :] if len(fields) > 1)
    return widths.most_common(1)[0][0] if widths else default


def _leading_comments(rows: list[Row], width: int) -> list[Row]:
    """An id may start with `#` or `%`, as a hashtag does, but then its row fits the table."""

    def is_comment(row: Row) -> bool:
        first, fits = row[1][0], len(row[1]) == width
        return first.startswith(("#", "%")) and not (fits and re.match("#|%[^% ]", first))

    return list(takewhile(is_comment, rows))


def _find_header(
    rows: list[Row], spec: ColumnSpec, known_names: Sequence[str], width: int
) -> tuple[int | None, bool]:
    """Returns the row, and whether it is a guess. Only titles may stand above a header."""
    guess, after_data = None, False
    for at, (line, fields) in enumerate(rows[:_MAX_TITLES]):
        # Rows that could be data are titles only if an empty line sets the header apart.
        if after_data and line == rows[at - 1][0] + 1:
            continue
        if sorted(fields) == sorted(known_names) and not after_data:
            return at, False
        below = [row for _, row in rows[at + 1 :] if row != fields and len(row) >= width]
        # `user<TAB>ann` is a node, unless the rows below give their type second.
        is_node = spec.is_nodes and fields[0] in set(spec.types) - set(_column(below, 1))
        if fields[2:] and fields == ["", *map(str, range(len(fields) - 1))]:
            return at, False  # pandas wrote a frame whose columns have no names.
        if is_node or (is_number(fields[0]) and len(fields) >= width):
            break
        if fields != list(known_names) and _has_known_names(fields, spec, width):
            return at, False
        if guess is None and _stands_out(fields, below):
            guess = at
        elif len(fields) >= width and _fits_in(fields, below):
            if guess is not None or (at and after_data):
                break
            after_data = True
    return guess, guess is not None


def _has_known_names(fields: list[str], spec: ColumnSpec, width: int) -> bool:
    if spec.names and set(spec.names) <= set(map(folded, fields)):
        return True
    # A type's name of a letter or two is as likely to be an id.
    usual = KNOWN_NAMES | {stem(name) for name in spec.types if len(name) > 2}
    known = sum(stem(field) in usual or is_id_name(field) for field in fields)
    if len(fields) == 1:
        return bool(known) and width == 1
    # A table of nodes names its ids, but its other columns may be called anything.
    if spec.kind in ("catalogue", "ids") and len(fields) >= width and _names_ids(fields, spec):
        return True
    is_sentence = len(fields) > 2 * known + 2 and not any(map(is_id_name, fields))
    return known >= 2 and not is_sentence and not any(map(is_number, fields))


def _names_ids(fields: list[str], spec: ColumnSpec) -> bool:
    usual = {*NODE_NAMES, stem(spec.types[0]), *(family(spec.types[0]) or ())}
    # pandas gives no name to its index, which often holds the ids.
    is_index = not fields[0] and all(map(_NAME.fullmatch, fields[1:]))
    has_id = (
        is_index
        or (stem(fields[0]) in usual and len(fields[0]) > 1)
        or any(map(is_id_name, fields))
    )
    return has_id and all(len(field) < 100 for field in fields) and not is_number(fields[0])


def _kind(value: str) -> int:
    """0 for words, 1 for text with digits, and 2 for a number."""
    return 2 if is_number(value) else int(any(map(str.isdigit, value)))


def _column(rows: list[list[str]], at: int) -> list[str]:
    return [row[at] for row in rows if at < len(row) and row[at]]


def _fits_in(fields: list[str], below: list[list[str]]) -> bool:
    """Whether the row could be data."""
    if len(fields) > max(map(len, below), default=len(fields)):
        return False
    return all(
        _kind(field) in map(_kind, _column(below, at)) for at, field in enumerate(fields[:2])
    )


def _stands_out(fields: list[str], below: list[list[str]]) -> bool:
    """Whether the row is names, over a column whose values are all of another kind."""
    names = fields[1:] if fields[0] == "" else fields
    if len(names) < 2 or len(fields) != max(map(len, below), default=0):
        return False
    if not all(_NAME.fullmatch(name) for name in names):
        return False
    if any(name.casefold() in _NOT_NAMES for name in names):
        return False
    differences = []
    for at, field in enumerate(fields):
        values = _column(below, at)
        # `u1` over `u2` is data, whatever stands beside it.
        if re.sub(r"\d+", "0", field) in {re.sub(r"\d+", "0", value) for value in values}:
            return False
        if field and values:
            kind = min(map(_kind, values))
            differences.append(kind if _kind(field) < kind else 0)
    # A few texts may all have digits by chance.
    return 2 in differences or (any(differences) and (all(differences) or len(below) >= 10))
