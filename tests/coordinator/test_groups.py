"""Workers that work as a group: their leases, their exchanges and their staged rows."""

import contextlib
import itertools

import numpy as np
import pytest
from groups import in_group, open_servers
from hypothesis import given
from hypothesis import strategies as st

from shardwalk.coordinator.leases import GroupScheduler
from shardwalk.errors import StaleError
from shardwalk.formats.job import Plan, Position
from shardwalk.params import group as groups
from shardwalk.params.client import Partition
from shardwalk.params.service import ParameterService
from shardwalk.rpc import params_pb2 as pb


@given(st.randoms(use_true_random=False), st.integers(1, 12), st.booleans(), st.integers(1, 2))
def test_work_counts_once_and_only_if_a_whole_group_has_done_it(rng, total, reviewed, least):
    alive, taken, finishers, commits = ["a", "b"], {}, {}, []
    plan = Plan(total, 3, least_units=least, reviewed=reviewed, grouped=True)
    board = GroupScheduler(plan, Position(total), False, lambda: alive)
    for request in itertools.count():
        if board.must_commit:
            assert not any(board.lease(worker, request, 1) for worker in alive)
            ranks, members, work = zip(*finishers[board.last_group], strict=True)
            assert sorted(ranks) == list(range(members[0]))
            assert members[0] >= least
            commits += set(work)
            board.must_commit = False
        if board.finished:
            break
        worker, fate = (
            (rng.choice("abc"), rng.random()) if request < 80 else ("abc"[request % 3], 1)
        )
        if worker not in alive:
            alive.append(worker)
        elif fate < 0.1:
            alive.remove(worker)
            board.release(worker)
            taken.pop(worker, None)
        elif worker in taken and fate > 0.2:
            held, group, first = taken.pop(worker)
            with contextlib.suppress(StaleError):
                board.complete(worker, held.number, notes=str(held.unit))
                finishers.setdefault(group, []).append(
                    (held.unit, held.members, (held.kind, first))
                )
        elif held := board.lease(worker, request, 1):
            assert board.lease(worker, request, 1) is held
            taken[worker] = held, board.min_valid_token, board.position.first
    kinds = [pb.Lease.TRAIN] + [pb.Lease.VALIDATE] * reviewed
    episodes = [(kind, first) for first in range(0, total, 3) for kind in kinds]
    assert commits == [(pb.Lease.SET_UP, 0), *episodes]
    assert board.position.notes == "0"


class Repeating(ParameterService):
    """Gets each exchange twice, as if the first reply were lost, and the one before it late."""

    earlier = None

    def exchange(self, request):
        if self.earlier:
            super().exchange(self.earlier)
        self.earlier = pb.ExchangeRequest.FromString(request.SerializeToString())
        self.earlier.senders = 0
        super().exchange(request)
        return super().exchange(request)


@pytest.mark.parametrize(("size", "servers"), [(1, 1), (2, 3), (3, 1), (5, 2)])
def test_every_member_gets_the_right_values_in_many_rounds(size, servers, monkeypatch):
    monkeypatch.setattr(groups, "MESSAGE_BYTES", 100)
    monkeypatch.setattr(groups, "_SMALL_BYTES", 100)
    values = np.random.default_rng(0).integers(50, size=(size, size, 11, 4)).astype(np.float32)

    def work(group):
        rank, added = group.rank, np.zeros((11, 4), np.float32)
        going = [[one] for one in values[rank]]
        group.exchange(going, [[added]] * size, 500, pb.BFLOAT16, adds=True)
        np.testing.assert_array_equal(added, values[:, rank].sum(axis=0))
        np.testing.assert_array_equal(group.sum(values[rank].copy()), values.sum(axis=0))
        assert (
            group.concatenate(np.full(rank, rank)).tolist()
            == np.repeat(*[range(size)] * 2).tolist()
        )
        if others := group.helpers(size - 2):
            assert others.sum(np.array([rank])) == sum(range(size - 1))
        assert group.from_leader(lambda: b"from %d" % rank) == b"from 0"

    in_group(work, size, open_servers(servers, Repeating))


def test_a_member_stops_waiting_once_its_group_has_broken():
    def work(group):
        if group.rank:
            raise KeyError("lost")
        with pytest.raises(StaleError):
            group.sum(np.ones(1))

    with pytest.raises(KeyError):
        in_group(work, 2, open_servers(1))


def test_only_the_rows_of_a_committed_group_reach_the_table():
    def stage(group, first, values):
        rows = Partition("t", pb.Lease(generation="g", min_valid_token=group), group, first)
        client.overwrite(rows, 4, np.float32(values)[:, None], is_staged=True)

    def table():
        return [row[0] for one in client.servers for row in one.tables("g").values["t"]]

    with open_servers(2) as client:
        stage(1, 0, [1, 1, 1, 1])
        stage(3, 1, [3, 3])
        assert table() == [0, 0, 0, 0]
        for _ in range(2):
            client.commit("g", 3)
            for late in (1, 3):
                with pytest.raises(StaleError):
                    stage(late, 0, [9, 9, 9, 9])
            assert table() == [0, 3, 3, 0]
