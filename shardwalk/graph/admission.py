"""Keeps a second worker off a cluster that has no parameter server for them to share."""

import contextlib
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from shardwalk.cluster.ip_list import Role
from shardwalk.errors import ShardwalkError, StaleError, UserError
from shardwalk.graph.client import SERVICE
from shardwalk.graph.service import ADMISSION_SECONDS
from shardwalk.rpc import graph_pb2 as pb

if TYPE_CHECKING:
    from shardwalk.rpc.client import ClusterConnector


def second_worker(place: object, detail: str) -> UserError:
    return UserError(
        place,
        f"with no parameter server there can be only one worker, and {detail}",
        "Add a `host:port ps` line to ip_list.txt, and start `python -m param_server` there.",
    )


@contextlib.contextmanager
def only_worker(network: "ClusterConnector") -> Iterator[None]:
    request = pb.AdmitRequest(worker=secrets.token_hex(8), host=socket.gethostname())
    done = threading.Event()

    def stay_admitted() -> None:
        with contextlib.suppress(ShardwalkError, StaleError):
            while not request.leaving:
                request.leaving = done.wait(ADMISSION_SECONDS / 6)
                server.call("Admit", request)

    with contextlib.closing(network.connect(network.cluster.of(Role.GRAPH)[0], SERVICE)) as server:
        reply = server.call("Admit", request)
        if not reply.admitted:
            # A holder that has died falls silent, and is then forgotten.
            time.sleep(ADMISSION_SECONDS)
            reply = server.call("Admit", request)
        if not reply.admitted:
            raise second_worker(server, f"one is at work on {reply.holder_host}")
        keeper = threading.Thread(target=stay_admitted, daemon=True)
        keeper.start()
        try:
            yield
        finally:
            done.set()
            keeper.join(timeout=1)
