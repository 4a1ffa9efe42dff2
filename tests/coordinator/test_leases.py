"""The lease rules and the fences, with no clock and no network."""

import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwalk.coordinator.leases import LeaseScheduler, units_for
from shardwalk.coordinator.workers import SILENCE_SECONDS, WorkerRegistry
from shardwalk.errors import StaleError
from shardwalk.formats.job import Plan, Position, TableLayout, TableSpec, WorkerStats
from shardwalk.formats.summary import TypeRows
from shardwalk.parallel import Pool
from shardwalk.params.tables import Tables
from shardwalk.rpc import params_pb2 as pb


def set_up(plan, position=None):
    board = LeaseScheduler(plan, position or Position(plan.total))
    board.complete("opener", board.lease("opener", 0, 1).number)
    return board


@given(st.randoms(use_true_random=False), st.integers(1, 40), st.integers(1, 9), st.booleans())
def test_all_work_is_done_once_whoever_is_lost(rng, total, episode_size, reviewed):
    plan = Plan(total, episode_size, reviewed=reviewed)
    board, done, reviews, request = set_up(plan), np.zeros(total), [], 0
    while not board.finished:
        request += 1
        worker = "abc"[request % 3] if request % 2 else rng.choice("abc")
        held, at = board.held.get(worker), board.position
        fate = rng.random() if request < 100 else 1
        if held is None:
            board.lease(worker, request, units=rng.randint(1, 4))
        elif fate < 0.1:
            board.release(worker)
            with pytest.raises(StaleError):
                board.complete(worker, held.number)
        elif fate < 0.15:
            board = set_up(plan, copy.deepcopy(at))
        elif fate < 0.5:
            board.claim(worker, held.number, [], [rng.randrange(3)])
        else:
            if held.kind == pb.Lease.VALIDATE:
                reviews.append(at.first)
            else:
                done[at.first : at.first + at.count] += 1 / at.units
            board.complete(worker, held.number)
        claims = [part for one in board.held.values() for part in one.claims]
        units = [one.unit for one in board.held.values()]
        assert len(claims) == len(set(claims))
        assert len(units) == len(set(units))
    np.testing.assert_allclose(done, 1)
    assert reviews == (list(range(0, total, episode_size)) if reviewed else [])


def test_a_repeated_request_gets_the_same_lease_and_claim():
    board = set_up(Plan(10, 10))
    first = board.lease("a", 1, units=2)
    claim = board.claim("a", first.number, [], [2, 3])
    assert board.lease("a", 1, units=2) is first
    assert board.claim("a", first.number, [], [2, 3]) == claim
    assert board.lease("a", 2, units=2).number > first.number


def test_units_follow_workers_memory_and_uneven_speeds():
    assert units_for(Plan(1, 1), 3, [1.0, 1.2, 1.1]) == 3
    assert units_for(Plan(1, 1, least_units=8), 3, []) == 8
    assert units_for(Plan(1, 1), 3, [1.0, 1.0, 0.3]) == 6


def test_a_late_write_back_is_refused_and_changes_nothing():
    tables = Tables(TableLayout([TypeRows("n", 0, 4)], [TableSpec("t", 1)], 0), 0, 1, Pool(1))

    def rows(fencing_token, first_row=0, partitions=2, oldest=0):
        return pb.Slice(
            table="t",
            partitions=partitions,
            first_row=first_row,
            count=1,
            fencing_token=fencing_token,
            min_valid_token=oldest,
        )

    one = np.ones(1, np.float32).tobytes()
    tables.pull(rows(fencing_token=5))
    with pytest.raises(StaleError):
        tables.overwrite(rows(fencing_token=4, first_row=2), one)
    tables.overwrite(rows(fencing_token=4, first_row=1), one)
    tables.pull(rows(fencing_token=9, partitions=4, oldest=8))
    with pytest.raises(StaleError):
        tables.overwrite(rows(fencing_token=5), one)
    assert tables.values["t"][:, 0].tolist() == [0, 1, 0, 0]


def test_a_silent_worker_is_noticed():
    roster = WorkerRegistry()
    assert [roster.admit(name, None, "host", 1, now=0) for name in "ab"] == [0, 1]
    roster.hear("a", WorkerStats(), now=10)
    assert roster.silent(now=SILENCE_SECONDS + 1) == ["b"]


def test_loss_and_counters_stay_right_on_a_long_run():
    roster = WorkerRegistry()
    roster.admit("a", None, "host", 1, now=0)
    roster.hear("a", WorkerStats(pairs=2**40, loss_sum=2.0**33, loss_count=2**32), now=1)
    roster.hear(
        "a", WorkerStats(pairs=2**40 + 1, loss_sum=2.0**33 + 1001, loss_count=2**32 + 4000), now=2
    )
    assert roster.loss == pytest.approx(1001 / 4000)
    assert roster.pairs == 2**40 + 1
