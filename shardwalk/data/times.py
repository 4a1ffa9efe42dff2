"""Finds the column that holds the edges' times, and how its dates are spelt."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shardwalk._native import DayOrder, parse_time
from shardwalk.config.reading import ReadOptions
from shardwalk.data.column_names import is_time_name, words
from shardwalk.data.head import Head, is_number

# Under these names, any number is a time.
_PLAIN_NAMES = {"timestamp", "ts", "time", "datetime", "date", "eventtime", "unixtime"}
# Such a date describes a node, and not the moment of an edge.
_NODE_DATES = {
    *("birth", "birthday", "birthdate", "dob", "signup", "registration", "registered"),
    *("release", "released", "launch", "publish", "published", "expiry", "expires"),
}
_YEAR_LAST = re.compile(r"([A-Za-z]+,? )?\d\d?([-/. ])\d\d?,?[-/. ]\d\d")
_DAY_FIRST = re.compile(rb"^([A-Za-z]+,? )?(1[3-9]|[23]\d)[-/ ]\d\d?,?[-/ ]\d\d", re.MULTILINE)
_MONTH_FIRST = re.compile(rb"^([A-Za-z]+,? )?\d\d?[-/ ](1[3-9]|[23]\d),?[-/ ]\d\d", re.MULTILINE)


@dataclass(frozen=True)
class TimeSpec:
    """What the config says about times. By default, none are read."""

    is_used: bool = False
    """The model may use them. With no `column`, the one that is plainly a time is taken."""
    column: str | None = None
    is_required: bool = False
    """Edges are held out by time, so every row must have one."""

    @staticmethod
    def of(options: ReadOptions) -> "TimeSpec":
        is_used = (options.time_column or "").lower() != "none"
        splits_by = options.eval.time_column if options.eval else None
        column = splits_by or (options.time_column if is_used else None)
        return TimeSpec(is_used, column, is_required=bool(splits_by))


def plain_time(head: Head, among: Iterable[int]) -> int | None:
    """Finds the column that is plainly a time. Of several, the best named and first wins."""
    ranked = []
    for at in among:
        name, values = head.all_names[at], head.values(at)
        is_named = head.has_names or at >= head.width
        if not _are_times(values) or (not is_named and at < 2) or _NODE_DATES & set(words(name)):
            continue
        is_plain = "".join(words(name)) in _PLAIN_NAMES
        is_date = are_dates(values, name)
        if is_plain or is_date or (head.holds_times(at) and (is_time_name(name) or not is_named)):
            is_a_day = is_date and not any(":" in value for value in values)
            ranked.append((at >= head.width, not is_time_name(name), is_a_day, not is_plain, at))
    return min(ranked)[-1] if ranked else None


def are_dates(values: Sequence[str], name: str) -> bool:
    """Whether most values are dates. 1.2.10 is one only under a time's name, or with slashes."""
    spelt = [one for one in values if is_time_name(name) or re.search(r"\d{4}|[:/]", one)]
    dates = [one for one in spelt if not is_number(one) or one.count(".") == 2]
    return 2 * len(dates) > len(values) and _are_times(dates)


def _are_times(values: Sequence[str]) -> bool:
    """Whether most of the values can be read as times, in either order of day and month."""
    orders = (DayOrder.MONTH_FIRST, DayOrder.DAY_FIRST)
    readable = sum(any(parse_time(one, order) is not None for order in orders) for one in values)
    return 2 * readable > len(values)


def day_order(first: Sequence[str], lines: Iterable[bytes]) -> DayOrder:
    """Tells how to read dates such as 01/02/2024, from the first values and else from all `lines`.

    If no day is above the 12th, the dates lie within one month or are the firsts of months. Both
    readings then put them in the same order.
    """
    marks = {match[2] for value in first if (match := _YEAR_LAST.match(value))}
    if not marks:
        return DayOrder.UNKNOWN
    if marks == {"."}:
        return DayOrder.DAY_FIRST
    for text in lines:
        day_first, month_first = len(_DAY_FIRST.findall(text)), len(_MONTH_FIRST.findall(text))
        if day_first or month_first:
            return DayOrder.DAY_FIRST if day_first > month_first else DayOrder.MONTH_FIRST
    return DayOrder.MONTH_FIRST
