"""Lets the graph servers that need the same graph at the same time load it together.

Each member of a team writes what it makes to its own spill file, and the others fetch what they
need from there. Nothing is pushed, so any call can be repeated. If a member is lost, the others
form a new team and start again. A server that finds no other is a team of one.
"""

import contextlib
import math
import secrets
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import MESSAGE_BYTES, Scalar, pack, unpack
from shardwalk.data.shares import Miscut, Readers, Value
from shardwalk.errors import ShardwalkError, StaleError
from shardwalk.events import log
from shardwalk.parallel import Pool, chunks
from shardwalk.rpc import graph_pb2 as pb
from shardwalk.rpc.calls import checking_request, require
from shardwalk.rpc.common_pb2 import Empty
from shardwalk.rpc.services import GraphApi
from shardwalk.signals import Terminated

Result = TypeVar("Result")
Extents = NDArray[np.uint64] | Sequence[tuple[int, int]]
"""The offset and the size of each of some runs of bytes."""

_MAX_TEAMS = 4
_POLL_SECONDS = 0.05
_FETCH_WAIT_SECONDS = 1.0
# A refresh reaches the servers one after another, and an error must reach all before one exits.
_GRACE_SECONDS = 3.0


class TeamBroken(Exception):
    """A member was lost, or has left."""


def new_spill(folder: Path) -> _native.Spill:
    """The file has no name, so the system removes it however the process ends."""
    with tempfile.TemporaryFile(prefix="shardwalk-", dir=folder) as file:
        return _native.Spill(file.fileno())


class Team(Readers):
    """One attempt at a load. It has one member until `form` names others."""

    def __init__(self, folder: Path, server_id: int, stubs: Sequence[GraphApi] = ()) -> None:
        self.folder, self.spill = folder, new_spill(folder)
        self.attempt, self.server_id = secrets.token_hex(8), server_id
        self.members: dict[int, str] = {}
        """Each member's server id and attempt, once the team is formed."""
        self.servers = [server_id]
        """The members' server ids, by rank."""
        self._stubs = stubs
        self._changed = threading.Condition()
        self._steps, self._fetches, self._has_left = 0, 0, False
        self._values: dict[int, bytes] = {}

    def form(self, members: dict[int, str]) -> None:
        self.members, self.servers = members, sorted(members)
        self.rank, self.size = self.servers.index(self.server_id), len(members)
        if any(theirs != members for theirs in self.gather(members, dict[int, str])):
            raise TeamBroken("the servers did not agree on who takes part")

    def name(self, rank: int) -> str:
        return f"graph server {self.servers[rank]}"

    def gather(self, value: Value, kind: type[Value]) -> list[Value]:
        if self.size == 1:
            return [value]
        with self._changed:
            step, self._steps, self._fetches = self._steps, self._steps + 1, 0
            self._values[step] = msgspec.msgpack.encode(value, enc_hook=_encode_array)
            # No member can be more than one step behind.
            self._values.pop(step - 2, None)
            self._changed.notify_all()

        def value_of(rank: int) -> Value:
            while (reply := self._fetch(rank, pb.FetchRequest(step=step))).pending:
                pass
            return msgspec.msgpack.decode(reply.data, type=kind, dec_hook=_decode_array)

        return [value if rank == self.rank else value_of(rank) for rank in range(self.size)]

    def put(self, array: NDArray[Any]) -> int:
        """Writes the array to this member's spill, and returns its offset there."""
        return self.spill.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8))

    def get(self, rank: int, extents: Extents, element: type[Scalar]) -> NDArray[Scalar]:
        """Returns those bytes of a member's spill, end to end. The result may be read-only."""
        extents = np.array(extents, np.uint64).reshape(-1, 2)
        if rank == self.rank:
            return self._read(extents).view(element)
        requests = (pb.FetchRequest(extents=pack(some)) for some in _in_messages(extents))
        return unpack(b"".join(self._fetch(rank, one).data for one in requests), element)

    def serve(self, request: pb.FetchRequest) -> pb.FetchReply:
        if request.WhichOneof("what") == "extents":
            with checking_request():
                extents = unpack(request.extents, np.uint64).reshape(-1, 2)
            require(sum(extents[:, 1].tolist()) <= MESSAGE_BYTES, "too many bytes for one call")
            try:
                return pb.FetchReply(data=pack(self._read(extents)))
            except OSError as error:
                raise StaleError(f"its spill cannot be read: {error.strerror}") from None
        with self._changed:
            self._changed.wait_for(
                lambda: request.step < self._steps or self._has_left, _FETCH_WAIT_SECONDS
            )
            if request.step >= self._steps and not self._has_left:
                return pb.FetchReply(pending=True)
            if request.step not in self._values:
                raise StaleError("it has left this load")
            self._fetches += request.step == self._steps - 1
            self._changed.notify_all()
            return pb.FetchReply(data=self._values[request.step])

    @contextlib.contextmanager
    def disconnecting_at_a_signal(self) -> Iterator[None]:
        """Threads that retry a member that has stopped too would delay the exit."""
        try:
            yield
        except (Terminated, KeyboardInterrupt):
            for stub in self._stubs:
                stub.close()
            raise

    def leave(self, grace: float = 0) -> None:
        """Frees the spill. With `grace`, it waits that long for all to fetch the last value."""
        with self._changed:
            self._has_left = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._fetches >= self.size - 1, grace)
        self.spill.truncate(0)

    def _read(self, extents: NDArray[np.uint64]) -> NDArray[np.uint8]:
        data = np.empty(int(extents[:, 1].sum()), np.uint8)
        self.spill.read(extents.ravel(), data)
        return data

    def _fetch(self, rank: int, request: pb.FetchRequest) -> pb.FetchReply:
        server = self.servers[rank]
        request.attempt = self.members[server]
        try:
            return self._stubs[server].fetch(request)
        except StaleError:
            raise TeamBroken(f"graph server {server} has left the load") from None
        except ShardwalkError as error:
            raise TeamBroken(f"graph server {server} is lost: {error.cause}") from None


class Peers:
    """Forms this server's teams, and answers the other servers' calls about them.

    `stubs` and `quick_stubs` have one for each graph server. The quick ones try a call only once.
    """

    def __init__(
        self,
        server_id: int = 0,
        stubs: Sequence[GraphApi] = (),
        quick_stubs: Sequence[GraphApi] = (),
        wait_seconds: float = 0,
    ) -> None:
        self._server_id, self._stubs, self._quick_stubs = server_id, stubs, quick_stubs
        self._wait_seconds = wait_seconds
        self.may_load = True
        """This server has not yet found out whether it needs a load, or is between two teams."""
        self._current: tuple[Team, str] | None = None
        self._recent: list[Team] = []

    def roll_call(self) -> pb.LoadState:
        state = pb.LoadState(server_id=self._server_id, may_load=self.may_load)
        if current := self._current:
            state.attempt, state.key = current[0].attempt, current[1]
            state.members.update(current[0].members)
        return state

    def fetch(self, request: pb.FetchRequest) -> pb.FetchReply:
        for team in self._recent:
            if team.attempt == request.attempt:
                return team.serve(request)
        raise StaleError("it has left this load")

    def together(
        self, load: Callable[[Team], Result], folder: Path, key: str, size: int, is_refresh: bool
    ) -> Result:
        """Runs `load` with the servers that have the same key. `size` is the input's, in bytes."""
        for _ in range(_MAX_TEAMS if len(self._stubs) > 1 else 0):
            team, grace = Team(folder, self._server_id, self._stubs), 0.0
            self._recent, self._current = [*self._recent[-1:], team], (team, key)
            try:
                team.form(
                    self._find_members(
                        team, key, min(patience(size), self._wait_seconds), is_refresh
                    )
                )
                log.info("Loading %s", _company(team))
                try:
                    return load(team)
                except Miscut:
                    log.info("A cut fell within quotes, so each file is read by one server.")
                    team.cuts_files = False
                    return load(team)
            except TeamBroken as reason:
                log.info("The load starts again, because %s.", reason)
            except ShardwalkError:
                grace = _GRACE_SECONDS
                raise
            finally:
                self._current = None
                team.leave(grace)
        self.may_load = False
        return load(Team(folder, self._server_id))

    def _find_members(self, team: Team, key: str, wait: float, is_refresh: bool) -> dict[int, str]:
        me = self._server_id
        others = [server for server in range(len(self._stubs)) if server != me]
        started = since = time.monotonic()
        next_notice = started + 1
        with Pool(len(others)) as pool:
            while True:
                members, awaited = {me: team.attempt}, []
                is_early = is_refresh and time.monotonic() < started + _GRACE_SECONDS
                states = dict(zip(others, pool.map(self._ask, others), strict=True))
                for server, state in states.items():
                    if not state.attempt:
                        awaited += [server] * (state.may_load or is_early)
                    elif state.key != key:
                        continue
                    elif state.members.get(me) == team.attempt:
                        return dict(state.members)
                    elif not state.members:
                        members[server] = state.attempt
                    elif me in state.members:
                        # It has not yet noticed that our last attempt is over.
                        awaited, since = [*awaited, server], time.monotonic() + _POLL_SECONDS
                if not awaited or time.monotonic() > since + wait:
                    return members
                if time.monotonic() > next_notice:
                    log.info("Waiting for graph server %d, to share the reading", awaited[0])
                    next_notice = time.monotonic() + 15
                # Asking every server each time would cost a large cluster more than its load.
                until = min(time.monotonic() + 1, since + wait)
                time.sleep(_POLL_SECONDS)
                for server in awaited:
                    while time.monotonic() < until and self._ask(server) == states[server]:
                        time.sleep(_POLL_SECONDS)

    def _ask(self, server: int) -> pb.LoadState:
        try:
            state = self._quick_stubs[server].roll_call(Empty())
        except (ShardwalkError, StaleError):
            # If it is set up wrongly, the job says so when it connects.
            return pb.LoadState(may_load=True)
        return state if state.server_id == server else pb.LoadState()


def patience(size: int) -> float:
    """The seconds to wait for an absent server. It grows with the cost of going on without it."""
    return 1 + math.sqrt(size / 1e6)


def _company(team: Team) -> str:
    others = ", ".join(str(server) for server in team.servers if server != team.server_id)
    return f"together with graph server{'s' * (team.size > 2)} {others}" if others else "alone"


def _in_messages(extents: NDArray[np.uint64]) -> list[NDArray[np.uint64]]:
    """Groups the extents so that no group is larger than a message, and cuts those that are."""
    groups: list[list[tuple[int, int]]] = []
    room = 0
    for offset, size in extents.tolist():
        for span in chunks(offset, offset + size, MESSAGE_BYTES):
            if len(span) > room:
                groups, room = [*groups, []], MESSAGE_BYTES
            groups[-1].append((span.start, len(span)))
            room -= len(span)
    return [np.array(group, np.uint64) for group in groups]


def _encode_array(array: NDArray[Any]) -> tuple[str, tuple[int, ...], bytes]:
    return array.dtype.str, array.shape, pack(array)


def _decode_array(_: type, fields: Any) -> NDArray[Any]:
    dtype, shape, data = fields
    return np.frombuffer(data, dtype).reshape(shape)
