"""Which column holds the edges' times, and how each spelling is read."""

from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest
from harness import config_of
from hypothesis import given
from hypothesis import strategies as st
from reading import source_of, write

from shardwalk._native import DayOrder, parse_time
from shardwalk.data import blocks
from shardwalk.data.sources import Chained, inputs_of
from shardwalk.errors import UserError

SPELLINGS = [
    *("%Y-%m-%d %H:%M:%S", "%Y/%-m/%-d %-H:%M:%S.000", "%Y-%m-%dT%H:%M:%SZ", "%Y%m%dT%H%M%S"),
    *("%-m/%-d/%Y %-I:%M:%S %p", "%d/%m/%y %H:%M:%S", "%d.%m.%Y %H:%M:%S", "%d-%b-%y %H:%M:%S"),
    *("%a %b %d %H:%M:%S +0000 %Y", "%a, %d %b %Y %H:%M:%S GMT", "%d/%b/%Y:%H:%M:%S +0000"),
    "%B %-d, %Y %-I:%M:%S%p",
]


def times_of(source):
    times = np.concatenate([make().times() for _, make in source.batches()])
    return [None if np.isnan(time) else time for time in times] if source.timed else None


@given(st.integers(0, 3 * 10**9), st.sampled_from(SPELLINGS))
def test_each_spelling_gives_the_same_second(second, spelling):
    order = DayOrder.MONTH_FIRST if spelling.startswith("%-m") else DayOrder.DAY_FIRST
    assert parse_time(datetime.fromtimestamp(second, UTC).strftime(spelling), order) == second


def test_zones_count_and_other_text_is_no_time():
    for text in ("1970-01-01T02:30:01.5+02:30", "1969-12-31 19:00:01,5 -05"):
        assert parse_time(text, DayOrder.UNKNOWN) == 1.5
    for text in ("", "soon", "13:45", "2024-02-30", "2024-01-01 25:00", "May", "1/2/2024", "inf"):
        assert parse_time(text, DayOrder.UNKNOWN) is None


@pytest.mark.parametrize("spelling", ["%m/%d/%Y", "%d/%m/%Y", "%d.%m.%y"])
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_later_row_tells_the_day_from_the_month(spelling, suffix, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", 200)
    days = pd.to_datetime(["2024-03-01"] * 200 + ["2024-03-13"])
    frame = pd.DataFrame({"user": 1, "item": 2, "InvoiceDate": days.strftime(spelling)})
    getattr(frame, f"to_{suffix}")(f"t.{suffix}")
    assert times_of(source_of(f"t.{suffix}")) == [day.timestamp() for day in days]


@pytest.mark.parametrize(
    ("names", "values", "time"),
    [
        ("timestamp", "7", 7),
        ("watch_time", "7", None),
        ("order_id", "1715000000", None),
        ("when", "1970-01-02", 86400),
        ("app", "1.2.10", None),
        ("day", "2.1.70", 86400),
        ("release_date", "1970-01-02", None),
        ("date,time", "1970-01-02,13:45", 86400),
        ("reviewTime,unixReviewTime", '"01 13, 1970",1715000000', 1715000000),
    ],
)
def test_the_column_that_is_plainly_a_time_is_taken(names, values, time):
    path = write("t.csv", f"user,item,{names}\n1,2,{values}\n")
    assert times_of(source_of(path)) == (time and [time])
    assert times_of(source_of(path, time_column="none")) is None


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_only_a_column_that_the_config_names_can_fail(suffix):
    def table(*days):
        getattr(pd.DataFrame({"user": 1, "item": 2, "day": days}), f"to_{suffix}")(f"t.{suffix}")
        return f"t.{suffix}"

    day = "1970-01-02"
    assert times_of(source_of(table(day, day, "soon", None))) == [86400, 86400, None, None]
    with pytest.raises(UserError, match="the time cannot be read"):
        times_of(source_of(table(day, "soon"), time_column="day"))
    assert times_of(source_of(table(day, None), time_column="day")) == [86400, None]
    with pytest.raises(UserError, match="the time cannot be read"):
        times_of(source_of(table(day, None), eval={"hold_out": 0.1, "time_column": "day"}))


def test_relations_and_parts_may_differ_in_having_times():
    files = {"a2b": write("ab", "a,b,step\n1,2,3\n"), "a2a": write("aa", "1\t2\n")}
    timed, plain = inputs_of(config_of(etype2files=files, time_column="step")).edges.values()
    assert (times_of(timed), times_of(plain)) == ([3], None)
    assert times_of(Chained([plain, timed])) == [None, 3]
    assert times_of(Chained([timed, plain])) == [3, np.inf]
    with pytest.raises(UserError, match=r"'stp'.*Did you mean step"):
        inputs_of(config_of(etype2files=files, time_column="stp"))
    write("t/0", "user,item,ts\n1,2,3\n1,2,4\n")
    write("t/1", "user,item\n1,2\n")
    assert times_of(source_of("t")) == [3, 4, None]


def test_the_folders_of_several_days_are_times():
    write("t/dt=1970-01-02/part", "1\t2\n3\t4\n")
    assert times_of(source_of("t")) is None
    write("t/dt=1970-01-03/part", "1\t2\n")
    assert times_of(source_of("t")) == [86400, 86400, 172800]
