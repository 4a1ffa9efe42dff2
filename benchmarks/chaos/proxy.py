"""A proxy in front of a server, which passes its calls on late, twice, or not at all."""

import contextlib
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import grpc

from shardwalk.rpc import calls, params_pb2

_OPTIONS = [
    ("grpc.max_receive_message_length", calls.MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
]
_LATE_SECONDS = 0.05


@dataclass
class Trap:
    """Catches one call of some methods, at whichever proxy, once `spared` of them have passed.

    For a fault that is not on the wire, the call is held until the caller has done the damage.
    """

    fault: str = ""
    methods: tuple[str, ...] = ()
    spared: int = 0
    sprung: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)
    answered: threading.Event = field(default_factory=threading.Event)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def is_on_the_wire(self) -> bool:
        return self.fault in ("cut link", "duplicate call", "delayed call")

    def catches(self, method: str) -> bool:
        with self._lock:
            self.spared -= method in self.methods
            return method in self.methods and self.spared == -1

    def reset(self) -> None:
        with self._lock:
            self.spared = 0


class Proxy(grpc.GenericRpcHandler):
    """Injects its trap's fault, and counts how often each push is applied."""

    def __init__(self, port: int, server_port: int) -> None:
        self.trap = Trap()
        self.applied = Counter[tuple[str, int, int]]()
        """How often the server has said that it applied each push."""
        self.repeated_pushes = 0
        self._lock, self._cut_until = threading.Lock(), 0.0
        self._channel = grpc.insecure_channel(f"127.0.0.1:{server_port}", _OPTIONS)
        self._server = grpc.server(ThreadPoolExecutor(64), [self], options=_OPTIONS)
        self._server.add_insecure_port(f"127.0.0.1:{port}")
        self._server.start()

    def close(self) -> None:
        self.trap.released.set()
        self._server.stop(0).wait()
        self._channel.close()

    def service(self, details: Any) -> Any:
        return grpc.unary_unary_rpc_method_handler(
            lambda request, context: self._pass(details.method, request, context)
        )

    def _pass(self, path: str, request: bytes, context: Any) -> bytes:
        if time.monotonic() < self._cut_until:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the link is cut")
        metadata = [one for one in context.invocation_metadata() if one[0].startswith("shardwalk")]
        trap = self.trap
        if not trap.catches(path.rpartition("/")[2]):
            trap = Trap()
        if trap.fault == "delayed call":
            time.sleep(_LATE_SECONDS)
        elif trap.fault and not trap.is_on_the_wire:
            trap.sprung.set()
            trap.released.wait()
        try:
            reply = self._call(path, request, metadata)
        except grpc.RpcError as error:
            if trap.is_on_the_wire:
                # A refused call tests nothing, so the fault waits for the next.
                trap.reset()
            context.set_trailing_metadata(error.trailing_metadata() or ())
            context.abort(error.code(), error.details())
        finally:
            trap.answered.set()
        trap.sprung.set()
        if trap.fault == "duplicate call":
            threading.Timer(_LATE_SECONDS, self._call_again, [path, request, metadata]).start()
        if trap.fault == "cut link":
            # The server has done the work, and its reply is lost.
            self._cut_until = time.monotonic() + _LATE_SECONDS
            context.abort(grpc.StatusCode.UNAVAILABLE, "the link is cut")
        return reply

    def _call(self, path: str, request: bytes, metadata: Any) -> bytes:
        reply = self._channel.unary_unary(path)(request, metadata=metadata, timeout=120)
        if path.endswith("/Push"):
            push = params_pb2.PushRequest.FromString(request)
            key = (push.rows.generation, push.stream, push.sequence)
            with self._lock:
                self.repeated_pushes += key in self.applied
                self.applied[key] += params_pb2.PushReply.FromString(reply).applied
        return reply

    def _call_again(self, path: str, request: bytes, metadata: Any) -> None:
        with contextlib.suppress(grpc.RpcError, ValueError):
            self._call(path, request, metadata)
