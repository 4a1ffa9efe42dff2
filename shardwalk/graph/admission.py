"""Admits one process at a time to graph servers that no coordinator is guarding.

That process is the only worker of a cluster with no parameter server, or an export from the graph
with its held-out edges. The list and the flags cannot show that one is running. Without this
record, another command would make the servers reload the graph, and so end its work.
"""

import contextlib
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from shardwalk.cluster.ip_list import Role
from shardwalk.errors import JobError, ShardwalkError, StaleError, UserError
from shardwalk.rpc import graph_pb2 as pb

if TYPE_CHECKING:
    from shardwalk.rpc.client import ClusterConnector

_ADMISSION_SECONDS = 3.0
_PROCESS = secrets.token_hex(8)


class Admission:
    """The server's record of the one worker that it has admitted. It lapses unless renewed."""

    def __init__(self) -> None:
        self._admitted, self._until, self._lock = pb.AdmitRequest(), 0.0, threading.Lock()

    @property
    def is_held(self) -> bool:
        return time.monotonic() < self._until

    def admit(self, request: pb.AdmitRequest) -> pb.AdmitReply:
        with self._lock:
            if self.is_held and request.worker != self._admitted.worker:
                return pb.AdmitReply(admitted=False, other_host=self._admitted.host)
            self._admitted = request
            self._until = 0.0 if request.leaving else time.monotonic() + _ADMISSION_SECONDS
            return pb.AdmitReply(admitted=True)


def second_worker(place: object, detail: str) -> UserError:
    return UserError(
        place,
        f"with no parameter server there can be only one worker, and {detail}",
        "Add a `host:port ps` line to ip_list.txt, and start `python -m param_server` there.",
    )


@contextlib.contextmanager
def only_worker(network: "ClusterConnector", is_run: bool = False) -> Iterator[None]:
    """Hold the admission for the block. A whole run that finds it taken can be retried later."""
    request = pb.AdmitRequest(worker=_PROCESS, host=socket.gethostname())
    done = threading.Event()

    def stay_admitted() -> None:
        with contextlib.suppress(JobError, ShardwalkError, StaleError):
            while not request.leaving:
                request.leaving = done.wait(_ADMISSION_SECONDS / 6)
                server.admit(request)

    with network.graph(network.cluster.of(Role.GRAPH)[0]) as server:
        reply = server.admit(request)
        if not reply.admitted:
            # If the other worker has died, its admission lapses in this time.
            time.sleep(_ADMISSION_SECONDS)
            reply = server.admit(request)
        if is_run and not reply.admitted:
            cause = f"another job is at work on {reply.other_host}"
            raise JobError(server, cause, "Wait for its end.")
        if not reply.admitted:
            raise second_worker(server, f"one is at work on {reply.other_host}")
        renewer = threading.Thread(target=stay_admitted, daemon=True)
        renewer.start()
        try:
            yield
        finally:
            done.set()
            renewer.join(timeout=1)
