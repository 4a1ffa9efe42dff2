"""The serving end of gRPC: binding, health, the token check, and errors on the wire."""

import contextlib
import hmac
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from shardwalk import machine
from shardwalk.cluster.address import Address
from shardwalk.errors import JobError, ShardwalkError, StaleError, UserError
from shardwalk.events import log
from shardwalk.rpc import calls
from shardwalk.rpc.host import Host
from shardwalk.rpc.security import TOKEN_VARIABLE, Security
from shardwalk.rpc.services import Service
from shardwalk.signals import Terminated

# Threads start only as they are needed. Calls that wait on others must never fill the pool.
_HANDLER_THREADS = 1024
_OPTIONS = [
    ("grpc.max_receive_message_length", calls.MAX_MESSAGE_BYTES),
    # Otherwise a second server binds a port that is in use, and gets half of the calls.
    ("grpc.so_reuseport", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", calls.KEEPALIVE_MS // 2),
    ("grpc.http2.max_ping_strikes", 0),
]


class Server(Host, grpc.GenericRpcHandler):
    """A gRPC server for a process's services. `place` is where the user wrote its address."""

    def __init__(self, address: Address, place: str, security: Security) -> None:
        self.address = address
        self._token = security.token.encode()
        self._handlers: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._sent_bytes = self._received_bytes = 0
        self._server = grpc.server(ThreadPoolExecutor(_HANDLER_THREADS), [self], options=_OPTIONS)
        self._health = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        self.set_ready(False)
        self._bind(address, place, security)

    def add(self, service: Service) -> None:
        for method in service.descriptor.methods:
            serve = self._serving(method, service.handler(method.name))
            path = f"/{service.descriptor.full_name}/{method.name}"
            self._handlers[path] = grpc.unary_unary_rpc_method_handler(serve)

    @contextlib.contextmanager
    def running(self, on_stop: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Serve until the block ends. After a signal, `on_stop` runs before the port closes."""
        self._server.start()
        try:
            yield
        except (Terminated, KeyboardInterrupt):
            log.info("Stopping.")
            on_stop()
        finally:
            self._server.stop(grace=0.3).wait()

    def stop(self) -> None:
        # A signal reaches the main thread in the middle of a load too.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def set_ready(self, ready: bool) -> None:
        states = health_pb2.HealthCheckResponse
        self._health.set("", states.SERVING if ready else states.NOT_SERVING)

    def usage(self) -> machine.Usage:
        return machine.usage(self._sent_bytes, self._received_bytes)

    def service(self, call: grpc.HandlerCallDetails) -> Any:
        """Accept or refuse a call by its headers, so that a stranger's message is never read."""
        if (handler := self._handlers.get(call.method)) is None:
            return None
        headers: dict[str, Any] = dict(call.invocation_metadata)
        token, protocol = headers.get(calls.TOKEN_KEY, b""), headers.get(calls.PROTOCOL_KEY)
        if self._token and not hmac.compare_digest(token, self._token):
            cause = "the token is wrong" if token else "it needs a token, and none was given"
            return _refusal(lambda context: context.abort(grpc.StatusCode.UNAUTHENTICATED, cause))
        if protocol != calls.PROTOCOL_VERSION:
            error = UserError(
                "protocol version",
                f"the server speaks {calls.PROTOCOL_VERSION}, but the caller {protocol}",
                "Install the same release of Shardwalk on every machine.",
            )
            return _refusal(lambda context: _abort_with(context, error))
        return handler

    def _serving(self, method: MethodDescriptor, handle: Callable[[Any], Any]) -> Any:
        request_type = GetMessageClass(method.input_type)

        def serve(data: bytes, context: grpc.ServicerContext) -> bytes:
            try:
                reply: bytes = handle(request_type.FromString(data)).SerializeToString()
            except ShardwalkError as error:
                _abort_with(context, error)
            except StaleError as error:
                context.abort(grpc.StatusCode.ABORTED, str(error))
            except calls.Busy as error:
                context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
            except (calls.BadRequest, DecodeError) as error:
                log.warning("refused a malformed %s call: %.200r", method.name, error)
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, repr(error)[:200])
            except MemoryError:
                remedy = "Run `shardwalk estimate` to size the cluster."
                _abort_with(context, JobError(method.name, "the server is out of memory", remedy))
            except Exception as error:
                log.exception("%s failed. This is a fault in Shardwalk.", method.name)
                context.abort(grpc.StatusCode.INTERNAL, repr(error)[:200])
            with self._lock:
                self._received_bytes += len(data)
                self._sent_bytes += len(reply)
            return reply

        return serve

    def _bind(self, address: Address, place: str, security: Security) -> None:
        if not (address.is_loopback or security.token or security.insecure):
            raise UserError(
                place,
                f"{address} is open to other machines, and there is no token",
                f"Set {TOKEN_VARIABLE} or --token_file alike on every process, or pass --insecure.",
            )
        address.check_bindable(place)
        try:
            if security.tls_dir:
                pair = (security.tls_file("key.pem"), security.tls_file("cert.pem"))
                port = self._server.add_secure_port(
                    str(address), grpc.ssl_server_credentials([pair])
                )
            else:
                port = self._server.add_insecure_port(str(address))
        except RuntimeError:
            remedy = "Check that the port is free, and that any TLS key fits its certificate."
            raise UserError(place, f"cannot listen on {address}", remedy) from None
        # With port 0, the system has chosen one.
        self.address = Address(address.host, port)


def _abort_with(context: grpc.ServicerContext, error: ShardwalkError) -> None:
    failure = calls.failure_message(error)
    context.set_trailing_metadata(((calls.FAILURE_KEY, failure.SerializeToString()),))
    context.abort(grpc.StatusCode.FAILED_PRECONDITION, failure.cause[:200])


def _refusal(refuse: Callable[[grpc.ServicerContext], object]) -> Any:
    def serve(_: Iterator[bytes], context: grpc.ServicerContext) -> object:
        return refuse(context)

    return grpc.stream_unary_rpc_method_handler(serve)
