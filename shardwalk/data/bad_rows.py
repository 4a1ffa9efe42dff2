"""Counts the rows of one input that gave no edge, and limits the bad ones to max_bad_lines."""

import functools
import itertools
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import msgspec

from shardwalk._native import BAD_LINE_EXAMPLES, LONGEST_ID, BadLine, EdgeBatch
from shardwalk.data.batches import Cells
from shardwalk.data.shares import Cut, Miscut, Readers
from shardwalk.errors import Failure, UserError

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


class Totals(msgspec.Struct):
    """The sums over the pieces of an input."""

    taken: int = 0
    filtered: int = 0
    empty_id: int = 0
    negative_weight: int = 0
    bad: int = 0
    examples: list[tuple[int, Failure]] = []
    """The first of the bad rows, each with its piece's number."""

    def add(self, other: "Totals") -> None:
        self.taken += other.taken
        self.filtered += other.filtered
        self.empty_id += other.empty_id
        self.negative_weight += other.negative_weight
        self.bad += other.bad
        examples = sorted(self.examples + other.examples, key=lambda example: example[0])
        self.examples = examples[:BAD_LINE_EXAMPLES]


class BadRowCounter:
    """Adds up pieces that are parsed in any order, on any thread.

    It reports once its `with` block has ended and the last piece is parsed.
    """

    def __init__(self, max_bad_lines: int, report: Callable[[Totals], None]) -> None:
        self._max_bad_lines, self._report = max_bad_lines, report
        self._changed = threading.Condition()
        self._open = 1  # Counts the pieces under way, and one more until all are known.
        self._numbers = itertools.count()
        self._totals = Totals()
        self.cuts: list[Cut] = []
        """The files that are read only in part."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            self._close()

    def counted(self, parse: Callable[[], Parsed]) -> Callable[[], EdgeBatch]:
        with self._changed:
            self._open += 1
        return functools.partial(self._make, next(self._numbers), parse)

    def _make(self, number: int, parse: Callable[[], Parsed]) -> EdgeBatch:
        edges = self._add(number, parse())
        self._close()
        return edges

    def _close(self) -> None:
        with self._changed:
            self._open -= 1
            if not self._open:
                self._report(self._totals)

    def _add(self, number: int, parsed: Parsed) -> EdgeBatch:
        examples = [(number, example.failure()) for example in parsed.examples]
        counts = (parsed.filtered, parsed.empty_id, parsed.negative_weight, parsed.bad)
        with self._changed:
            self._totals.add(Totals(len(parsed.edges), *counts, examples))
            if parsed.bad and self._totals.bad > self._max_bad_lines:
                raise self._too_many(examples[0][1])
        return parsed.edges

    def _too_many(self, bad: Failure) -> UserError:
        remedy = "To skip such lines, set max_bad_lines."
        if limit := self._max_bad_lines:
            remedy = f"There are more bad lines than max_bad_lines, which is {limit:,}."
        return UserError(bad.place, bad.cause, f"{bad.remedy} {remedy}")


class _Outcome(msgspec.Struct):
    """How one reader's share of an input went."""

    totals: Totals
    failure: Failure | None
    is_miscut: bool
    entered: str | None
    """The file that it started within, whose lines it could count only from there."""
    lines: int
    """What it read of the file that it stopped within."""
    starts_that_file: bool


class SharedRowCounter(BadRowCounter):
    """Counts one reader's share. At its block's end, all readers report or raise the same.

    An error waits until then, because its line's number depends on the shares before. So every
    piece must be parsed without the block going on, as a pool does it.
    """

    def __init__(
        self, max_bad_lines: int, report: Callable[[Totals], None], readers: Readers
    ) -> None:
        super().__init__(max_bad_lines, report)
        self._readers = readers
        self._errors: dict[int, UserError] = {}

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if not isinstance(error, UserError | Miscut | None):
            return
        with self._changed:
            self._changed.wait_for(lambda: self._open == 1)
        error = self._errors[min(self._errors)] if self._errors else error
        first, last = (self.cuts[0], self.cuts[-1]) if self.cuts else (None, None)
        own = _Outcome(
            self._totals,
            error.failure() if isinstance(error, UserError) else None,
            isinstance(error, Miscut),
            first.file.path if first and first.begin else None,
            last.lines if last and last.end < last.file.size else 0,
            bool(last and not last.begin),
        )
        self._report(self._merged(self._readers.gather(own, _Outcome)))

    def counted(self, parse: Callable[[], Parsed]) -> Callable[[], EdgeBatch]:
        with self._changed:
            for error in self._errors.values():
                raise error
        return super().counted(parse)

    def _make(self, number: int, parse: Callable[[], Parsed]) -> EdgeBatch:
        try:
            return self._add(number, parse())
        except UserError as error:
            with self._changed:
                self._errors[number] = error
            return EdgeBatch()
        finally:
            with self._changed:
                self._open -= 1
                self._changed.notify()

    def _merged(self, outcomes: list[_Outcome]) -> Totals:
        totals, lines = Totals(), 0
        for rank, outcome in enumerate(outcomes):
            if outcome.is_miscut:
                raise Miscut
            if failure := outcome.failure:
                failure = _moved(failure, outcome.entered, lines)
                # The fault may be one machine's, such as a file that it is not allowed to read.
                is_in_a_row = re.search(r", (line|row) \d+$", failure.place)
                reader = "" if is_in_a_row else f" (read by {self._readers.name(rank)})"
                raise UserError(failure.place, failure.cause + reader, failure.remedy)
            own = outcome.totals
            own.examples = [(rank, _moved(bad, outcome.entered, lines)) for _, bad in own.examples]
            totals.add(own)
            if totals.bad > self._max_bad_lines:
                raise self._too_many(own.examples[0][1])
            lines = outcome.lines + (0 if outcome.starts_that_file else lines)
        return totals


def _moved(failure: Failure, path: str | None, lines: int) -> Failure:
    """Counts a line of that file from the file's start, which is so many lines earlier."""
    file, _, line = failure.place.rpartition(", line ")
    if file != path or not line.isdecimal():
        return failure
    return msgspec.structs.replace(failure, place=f"{file}, line {int(line) + lines}")
