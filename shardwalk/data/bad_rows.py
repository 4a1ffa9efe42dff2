"""Counts the rows of one input that gave no edge, and holds them to max_bad_lines."""

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from shardwalk._native import BAD_LINE_EXAMPLES, EdgeBatch
from shardwalk.errors import UserError


@dataclass(frozen=True)
class Parsed:
    """What one piece of a file gave."""

    edges: EdgeBatch
    unwanted: int = 0
    bad: int = 0
    examples: list[UserError] = field(default_factory=list)
    """The first of the bad rows."""


@dataclass
class Totals:
    taken: int = 0
    unwanted: int = 0
    bad: int = 0
    examples: list[tuple[int, UserError]] = field(default_factory=list)
    """The first of the bad rows, each with its piece's number."""


class BadRowCounter:
    """Pieces are parsed in any order, on any thread. Whichever ends last reports."""

    def __init__(self, max_bad_lines: int, report: Callable[[Totals], None]) -> None:
        self._most, self._report = max_bad_lines, report
        self._lock = threading.Lock()
        self._open = 1  # The pieces under way, and one until all are known.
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
            totals.unwanted += parsed.unwanted
            totals.bad += parsed.bad
            totals.examples += [(number, example) for example in parsed.examples]
            totals.examples.sort(key=lambda example: example[0])
            del totals.examples[BAD_LINE_EXAMPLES:]
            if not parsed.bad or totals.bad <= self._most:
                return
        bad = parsed.examples[0]
        remedy = "To skip such lines, set max_bad_lines."
        if self._most:
            remedy = f"There are more bad lines than max_bad_lines, which is {self._most:,}."
        raise UserError(bad.place, bad.cause, f"{bad.remedy} {remedy}")
