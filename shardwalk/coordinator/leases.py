"""Decides which worker gets which piece of work. This module reads no clock and does no I/O.

A job is a series of episodes, and each episode is cut into units. A worker leases one unit at a
time. Every lease and every claim on a partition gets a rising number, which is its fencing token.

Some models cannot cut their work into units that stand alone. All workers then do it as a group.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from shardwalk.errors import StaleError
from shardwalk.formats.job import MAX_UNITS, Plan, Position
from shardwalk.rpc import params_pb2 as pb

# Past this ratio of speeds, units are cut finer so that fast workers can take more of them.
_UNEVEN = 1.6
_EPISODES_IN_A_LIMIT = 10
# The request of a member that has yet to come for its lease.
_NOT_ASKED = -1


@dataclass
class ActiveLease:
    """A lease that a worker holds now. `number` is its fencing token."""

    kind: pb.Lease.Kind
    number: int
    request: int
    unit: int = 0
    members: int = 0
    """The size of its group, if it has one."""
    share_done: float = 0.0
    claims: dict[int, int] = field(default_factory=dict)
    """The fencing token of each output partition that the worker has claimed."""


def units_for(plan: Plan, workers: int, speeds: Sequence[float]) -> int:
    uneven = len(speeds) > 1 and max(speeds) > _UNEVEN * min(speeds)
    return min(MAX_UNITS, max(plan.least_units, workers * (2 if uneven else 1)))


class LeaseScheduler:
    """Leases out one generation's work: the set-up, then each episode's units and validation."""

    def __init__(self, plan: Plan, position: Position, is_timed: bool = False) -> None:
        self.plan, self.position = plan, position
        self._episode_size = (
            min(plan.probe_size, plan.episode_size) if is_timed else plan.episode_size
        )
        self._affordable: int | None = None
        self.is_set_up = False
        self.held: dict[str, ActiveLease] = {}
        self.min_valid_token = 0
        self.last_group = 0
        self.must_commit = False
        """Whether the rows of `last_group` are still staged. No lease is granted meanwhile."""
        self._last_number = 0
        self._first_units: dict[str, tuple[int, int]] = {}

    @property
    def total(self) -> int:
        """The items that the model wants, or fewer if there is no time for them."""
        return min(self.position.total, self._affordable or self.position.total)

    @property
    def finished(self) -> bool:
        return self.is_set_up and self.position.first >= self.total

    def fit_to_time(
        self, items_per_second: float, seconds_left: float, whole_seconds: float
    ) -> None:
        """Fit the job to its time limit. Call this between episodes.

        Episodes stay short, so that a wrong speed is soon corrected.
        """
        self._affordable = self.position.first + max(0, int(items_per_second * seconds_left))
        size = self._episode_size
        longest = max(1, items_per_second * whole_seconds / _EPISODES_IN_A_LIMIT)
        # Sizes change by whole factors and seldom, because workers fetch the next episode ahead.
        size = size * 4 if size * 4 <= longest else size * 2 if size * 2 <= longest else size
        self._episode_size = min(self.plan.episode_size, size // 2 if size > 2 * longest else size)

    @property
    def share_done(self) -> float:
        at = self.position
        under_way = sum(
            held.share_done / max(1, held.members)
            for held in self.held.values()
            if held.kind == pb.Lease.TRAIN
        )
        return self.share_kept + at.count * under_way / max(1, at.units) / self.total

    @property
    def share_kept(self) -> float:
        """The share that a checkpoint would record as done."""
        at = self.position
        return (at.first + at.count * len(at.units_done) / max(1, at.units)) / self.total

    def episode_size(self, first: int) -> int:
        return max(0, min(self._episode_size, self.total - first))

    def lease(self, worker: str, request: int, units: int) -> ActiveLease | None:
        """Grant a lease, if there is work. A new episode is cut into `units`, and 0 delays it."""
        if (held := self.held.get(worker)) and held.request == request:
            return held
        self.release(worker)
        at = self.position
        if not self.is_set_up:
            return None if self.held else self._grant(worker, pb.Lease.SET_UP, request)
        if self.finished or not units:
            return None
        if not at.count:
            at.count, at.units, at.units_done = self.episode_size(at.first), units, set()
        if len(at.units_done) == at.units:
            return None if self.held else self._grant(worker, pb.Lease.VALIDATE, request)
        taken = at.units_done | {other.unit for other in self.held.values()}
        free = [unit for unit in range(at.units) if unit not in taken]
        if not free:
            return None
        # A worker has fetched ahead for the unit that it took first in the last episode.
        episode, own = self._first_units.get(worker, (None, None))
        awaited = {unit for _, unit in self._first_units.values()}
        unit = min(free, key=lambda unit: (unit != own, unit in awaited))
        if episode != at.first:
            self._first_units[worker] = at.first, unit
        return self._grant(worker, pb.Lease.TRAIN, request, unit)

    def claim(
        self, worker: str, lease: int, released: Sequence[int], wanted: Sequence[int]
    ) -> tuple[int, int] | None:
        """Return a partition and its fencing token, if one of those wanted is free."""
        held = self.holding(worker, lease)
        held.claims = {part: number for part, number in held.claims.items() if part not in released}
        for part in held.claims.keys() & set(wanted):
            return part, held.claims[part]
        taken = {part for other in self.held.values() for part in other.claims}
        free = next((part for part in wanted if part not in taken), None)
        if free is None:
            return None
        held.claims[free] = self._next_number()
        return free, held.claims[free]

    def complete(self, worker: str, lease: int, total: int = 0, notes: str = "") -> None:
        held = self.holding(worker, lease)
        self.release(worker)
        self._record(held, total, notes)

    def _record(self, held: ActiveLease, total: int, notes: str) -> None:
        at = self.position
        if held.kind == pb.Lease.SET_UP:
            self.is_set_up, at.total, at.notes = True, total or at.total, at.notes or notes
        elif held.kind == pb.Lease.VALIDATE:
            at.total, at.notes = total or at.total, notes
        else:
            at.units_done.add(held.unit)
            if len(at.units_done) < at.units:
                return
        # A worker that still holds an older token has lost its lease, so its writes are refused.
        self.min_valid_token = self._last_number + 1
        if held.kind == pb.Lease.VALIDATE or (
            held.kind == pb.Lease.TRAIN and not self.plan.reviewed
        ):
            at.first, at.count, at.units, at.units_done = at.first + at.count, 0, 0, set()

    def holding(self, worker: str, lease: int) -> ActiveLease:
        held = self.held.get(worker)
        if held is None or held.number != lease:
            raise StaleError("the lease has run out")
        return held

    def release(self, worker: str) -> None:
        self.held.pop(worker, None)

    def _grant(self, worker: str, kind: pb.Lease.Kind, request: int, unit: int = 0) -> ActiveLease:
        self.held[worker] = ActiveLease(kind, self._next_number(), request, unit)
        return self.held[worker]

    def _next_number(self) -> int:
        self._last_number += 1
        return self._last_number


class GroupScheduler(LeaseScheduler):
    """Gives each piece of work to all live workers together. Member 0 speaks for the group.

    The work counts once every member has completed it. If one is lost before, the others' leases
    end too, and a new group starts that work again.
    """

    def __init__(
        self, plan: Plan, position: Position, is_timed: bool, alive: Callable[[], Sequence[str]]
    ) -> None:
        super().__init__(plan, position, is_timed)
        self._alive = alive
        self._outcome = (0, "")

    def lease(self, worker: str, request: int, units: int) -> ActiveLease | None:
        if (held := self.held.get(worker)) and held.request not in (request, _NOT_ASKED):
            self.release(worker)
        if units and not (self.held or self.must_commit or self.finished):
            self._form_group(self._alive())
        if held := self.held.get(worker):
            held.request = request
        return held

    def complete(self, worker: str, lease: int, total: int = 0, notes: str = "") -> None:
        held, at = self.holding(worker, lease), self.position
        del self.held[worker]
        if held.unit == 0:
            self._outcome = total, notes
        if self.held:
            return
        self.last_group, self.must_commit = self.min_valid_token, True
        if held.kind == pb.Lease.TRAIN:
            at.units, at.units_done = 1, set()
        self._record(replace(held, unit=0), *self._outcome)

    def release(self, worker: str) -> None:
        if worker in self.held:
            self.held.clear()

    def _form_group(self, workers: Sequence[str]) -> None:
        if len(workers) < self.plan.least_units:
            return
        at, kind = self.position, pb.Lease.SET_UP
        if self.is_set_up:
            if not at.count:
                at.count, at.units, at.units_done = self.episode_size(at.first), 1, set()
            kind = pb.Lease.VALIDATE if len(at.units_done) == at.units else pb.Lease.TRAIN
        self.min_valid_token = self._last_number + 1
        for rank, worker in enumerate(workers):
            self._grant(worker, kind, _NOT_ASKED, rank).members = len(workers)
