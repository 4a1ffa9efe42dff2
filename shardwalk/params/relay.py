"""What a parameter server holds for a group of workers: their pieces, and their staged rows."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable

from shardwalk.errors import StaleError
from shardwalk.rpc import params_pb2 as pb

# A member that has waited this long asks the coordinator whether its group still stands.
_WAIT_SECONDS = 0.5


class _Inbox:
    """One member's pieces, by round and sender."""

    def __init__(self, lock: threading.Lock) -> None:
        self.rounds: dict[int, dict[int, pb.Piece]] = defaultdict(dict)
        self.rounds_read = 0
        self.changed = threading.Condition(lock)


class Relay:
    """Serves one group at a time. A later group drops whatever an earlier one has left."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._group = 0
        self._inboxes: dict[int, _Inbox] = defaultdict(lambda: _Inbox(self._lock))
        self._staged: dict[Hashable, Callable[[], None]] = {}

    def exchange(self, request: pb.ExchangeRequest) -> list[pb.Piece]:
        """A piece stays until its reader says that it has it, because a reply can be lost."""
        number = request.round
        with self._lock:
            self._admit(request.group)
            for piece in request.pieces:
                for inbox in (self._inboxes[reader] for reader in piece.readers):
                    if number >= inbox.rounds_read:
                        inbox.rounds[number][request.member] = piece
                        inbox.changed.notify_all()
            if not request.senders:
                return []
            own = self._inboxes[request.member]
            own.rounds_read = max(own.rounds_read, request.rounds_read)
            for read in [one for one in own.rounds if one < own.rounds_read]:
                del own.rounds[read]
            came = own.rounds[number]
            if not own.changed.wait_for(lambda: len(came) >= request.senders, _WAIT_SECONDS):
                return []
            return [came[sender] for sender in sorted(came)]

    def stage(self, group: int, rows: Hashable, write: Callable[[], None]) -> None:
        """Keep a write for the group's commit. A repeat for the same rows takes its place."""
        with self._lock:
            self._admit(group)
            self._staged[rows] = write

    def commit(self, group: int) -> None:
        with self._lock:
            if group < self._group:
                return
            self._admit(group)
            for write in self._staged.values():
                write()
            self._admit(group + 1)

    def _admit(self, group: int) -> None:
        if group < self._group:
            raise StaleError("the lease has run out")
        if group > self._group:
            self._group = group
            self._inboxes.clear()
            self._staged.clear()
