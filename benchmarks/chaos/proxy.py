"""A proxy in front of a server, which passes its calls on late, twice, or not at all."""

import contextlib
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from shardwalk.rpc import calls, params_pb2

_OPTIONS = [
    ("grpc.max_receive_message_length", calls.MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 200),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
]
_LATE_SECONDS = 0.4
WORK = ("Push", "Overwrite", "Assign", "Complete", "Claim", "Query", "Walks", "Lists")


class Proxy(grpc.GenericRpcHandler):
    """Injects one fault at a time, and counts how often each push is applied."""

    def __init__(self, port: int, server_port: int) -> None:
        self._channel = grpc.insecure_channel(f"127.0.0.1:{server_port}", _OPTIONS)
        self._server = grpc.server(ThreadPoolExecutor(64), [self], options=_OPTIONS)
        self._server.add_insecure_port(f"127.0.0.1:{port}")
        self._server.start()
        self._lock, self._armed, self._cut_until = threading.Lock(), "", 0.0
        self._methods: tuple[str, ...] = ()
        self.fired, self.saving = threading.Event(), threading.Event()
        self.applied = Counter[tuple[str, int, int]]()
        """How often the server has said that it applied each push."""
        self.repeated_pushes = 0

    def arm(self, fault: str, methods: tuple[str, ...]) -> None:
        """Inject the fault into the next call of one of the methods."""
        with self._lock:
            self.fired.clear()
            self._armed, self._methods = fault, methods

    def close(self) -> None:
        self._server.stop(0).wait()
        self._channel.close()

    def service(self, details: Any) -> Any:
        return grpc.unary_unary_rpc_method_handler(
            lambda request, context: self._pass(details.method, request, context)
        )

    def _pass(self, path: str, request: bytes, context: Any) -> bytes:
        method = path.rpartition("/")[2]
        if method == "Save":
            self.saving.set()
        if time.monotonic() < self._cut_until:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the link is cut")
        metadata = [
            (key, value)
            for key, value in context.invocation_metadata()
            if key.startswith("shardwalk")
        ]
        fault = ""
        with self._lock:
            if method in self._methods:
                fault, self._armed = self._armed, ""
        time.sleep(_LATE_SECONDS * (fault == "delayed call"))
        try:
            reply = self._call(path, request, metadata)
        except grpc.RpcError as error:
            # A refused call tests nothing, so the fault waits for the next.
            with self._lock:
                self._armed = self._armed or fault
            context.set_trailing_metadata(error.trailing_metadata() or ())
            context.abort(error.code(), error.details())
        if fault:
            self.fired.set()
        if fault == "duplicate call":
            threading.Timer(_LATE_SECONDS, self._call_again, [path, request, metadata]).start()
        if fault == "cut link":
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
