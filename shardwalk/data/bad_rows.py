"""Counts the rows of one input that gave no edge, and limits the bad ones to max_bad_lines."""

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from shardwalk._native import BAD_LINE_EXAMPLES, LONGEST_ID, BadLine, EdgeBatch
from shardwalk.data.batches import Cells
from shardwalk.errors import UserError

# What is wrong with a row's values and what to do about it, whatever the file's format.
BAD_VALUES = {
    BadLine.Cause.LONG_ID: (
        f"an id is longer than {LONGEST_ID:,} bytes",
        "Check that these are the right columns.",
    ),
    BadLine.Cause.BAD_WEIGHT: (
        "the weight is not a finite number",
        "Write it like 1234.5, with no thousands mark, or leave the weight out of `columns`.",
    ),
    BadLine.Cause.BAD_TIME: (
        "the time cannot be read",
        "Write all times alike, as numbers or as dates such as 2024-01-31 13:45.",
    ),
    BadLine.Cause.NOT_COMPARABLE: (
        "a value cannot be compared with the one in `where`",
        "Compare numbers with a number, and dates with a date. Write the year of a date first.",
    ),
}


@dataclass(frozen=True)
class Parsed:
    """The edges of one piece of a file, and counts of its other rows."""

    edges: EdgeBatch
    filtered: int
    """The rows that do not meet `where`."""
    empty_id: int
    negative_weight: int
    bad: int
    examples: list[UserError]
    """The first of the bad rows."""


Piece = tuple[int, Callable[[], Parsed]]
"""A piece's size in stored bytes, and a call that parses it on any thread."""
CellBlock = tuple[list[Cells], Parsed | None]
"""Some columns of a piece, and its bad rows if its format can have any."""


@dataclass
class Totals:
    """The sums over all the pieces of an input."""

    taken: int = 0
    filtered: int = 0
    empty_id: int = 0
    negative_weight: int = 0
    bad: int = 0
    examples: list[tuple[int, UserError]] = field(default_factory=list)
    """The first of the bad rows, each with its piece's number."""


class BadRowCounter:
    """Adds up pieces that are parsed in any order, on any thread, and reports after the last."""

    def __init__(self, max_bad_lines: int, report: Callable[[Totals], None]) -> None:
        self._max_bad_lines, self._report = max_bad_lines, report
        self._lock = threading.Lock()
        self._open = 1  # Counts the pieces under way, and one more until all are known.
        self._numbers = itertools.count()
        self._totals = Totals()

    def counted(self, parse: Callable[[], Parsed]) -> Callable[[], EdgeBatch]:
        number = next(self._numbers)
        with self._lock:
            self._open += 1

        def make() -> EdgeBatch:
            parsed = parse()
            self._add(number, parsed)
            self.close()
            return parsed.edges

        return make

    def close(self) -> None:
        """Call it once, after the last counted()."""
        with self._lock:
            self._open -= 1
            if not self._open:
                self._report(self._totals)

    def _add(self, number: int, parsed: Parsed) -> None:
        with self._lock:
            totals = self._totals
            totals.taken += len(parsed.edges)
            totals.filtered += parsed.filtered
            totals.empty_id += parsed.empty_id
            totals.negative_weight += parsed.negative_weight
            totals.bad += parsed.bad
            totals.examples += [(number, example) for example in parsed.examples]
            totals.examples.sort(key=lambda example: example[0])
            del totals.examples[BAD_LINE_EXAMPLES:]
            if not parsed.bad or totals.bad <= self._max_bad_lines:
                return
        bad = parsed.examples[0]
        remedy = "To skip such lines, set max_bad_lines."
        if limit := self._max_bad_lines:
            remedy = f"There are more bad lines than max_bad_lines, which is {limit:,}."
        raise UserError(bad.place, bad.cause, f"{bad.remedy} {remedy}")
