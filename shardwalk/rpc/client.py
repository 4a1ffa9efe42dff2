"""The calling end of gRPC: deadlines, retries, and errors in the user's terms."""

import socket
import ssl
import threading
import time
from dataclasses import dataclass, replace
from typing import Any

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from shardwalk.cluster.ip_list import Cluster, Member, Role
from shardwalk.errors import JobError, StaleError, UserError
from shardwalk.events import log
from shardwalk.rpc import calls
from shardwalk.rpc.common_pb2 import Empty, Failure
from shardwalk.rpc.graph_pb2 import DescribeRequest
from shardwalk.rpc.security import TOKEN_VARIABLE, Security
from shardwalk.rpc.services import AggregatorApi, CoordinatorApi, GraphApi, ParametersApi
from shardwalk.units import duration_text

_OPTIONS = [
    ("grpc.max_receive_message_length", calls.MAX_MESSAGE_BYTES),
    # A proxy named in the environment would otherwise get even loopback traffic.
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.keepalive_time_ms", calls.KEEPALIVE_MS),
    ("grpc.http2.max_pings_without_data", 0),
]
_WORTH_A_RETRY = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
}
_MIN_DEADLINE_SECONDS = 3.0
# After this long, a wait is logged and its cause is looked into.
_QUIET_SECONDS = 1.5


@dataclass(frozen=True)
class ClusterConnector:
    """A cluster's list and its credentials. It makes a typed stub for any of the servers."""

    cluster: Cluster
    security: Security
    retry_seconds: float
    """How long a call is retried. With 0 it is tried once."""

    def retrying_for(self, seconds: float) -> "ClusterConnector":
        return replace(self, retry_seconds=seconds)

    def graph(self, member: Member) -> GraphApi:
        return GraphApi.over(self.connect(member, GraphApi.descriptor))

    def parameters(self, member: Member) -> ParametersApi:
        return ParametersApi.over(self.connect(member, ParametersApi.descriptor))

    def aggregator(self, member: Member) -> AggregatorApi:
        return AggregatorApi.over(self.connect(member, AggregatorApi.descriptor))

    def coordinator(self) -> CoordinatorApi:
        first = self.cluster.of(Role.PARAMETERS)[0]
        return CoordinatorApi.over(self.connect(first, CoordinatorApi.descriptor))

    def is_in_use(self) -> bool:
        """Whether a live process is training or exporting, so that the graph must stay."""
        with self.graph(self.cluster.servers[0]) as server:
            if server.describe(DescribeRequest()).has_lone_worker:
                return True
        if not self.cluster.of(Role.PARAMETERS):
            return False
        with self.coordinator() as coordinator:
            return coordinator.is_alive(Empty()).alive

    def connect(self, member: Member, service: ServiceDescriptor) -> "GrpcTransport":
        return GrpcTransport(member, service, self.security, self.retry_seconds)


class GrpcTransport:
    """A channel to one service in another process. Threads may share it."""

    def __init__(
        self, member: Member, service: ServiceDescriptor, security: Security, retry_seconds: float
    ) -> None:
        self.member, self._security, self._retry_seconds = member, security, retry_seconds
        self._closed = threading.Event()
        self._next_notice = 0.0
        self._metadata = (
            (calls.PROTOCOL_KEY, calls.PROTOCOL_VERSION),
            (calls.TOKEN_KEY, security.token.encode()),
        )
        target = f"dns:///{member.address}"
        if security.tls_dir:
            trusted = grpc.ssl_channel_credentials(security.tls_file("ca.pem"))
            self._channel = grpc.secure_channel(target, trusted, _OPTIONS)
        else:
            self._channel = grpc.insecure_channel(target, _OPTIONS)
        self._methods: dict[str, Any] = {
            method.name: self._channel.unary_unary(
                f"/{service.full_name}/{method.name}",
                response_deserializer=GetMessageClass(method.output_type).FromString,
            )
            for method in service.methods
        }

    def call(self, method: str, request: Message) -> Any:
        data, started = request.SerializeToString(), time.monotonic()
        pause = 0.02
        while not self._closed.is_set():
            left = self._retry_seconds - (time.monotonic() - started)
            try:
                deadline = max(left, _MIN_DEADLINE_SECONDS)
                return self._methods[method](data, timeout=deadline, metadata=self._metadata)
            except grpc.RpcError as error:
                if error.code() not in _WORTH_A_RETRY:
                    raise self._translate(method, error) from None
                self._note_waiting(time.monotonic() - started, error)
            except ValueError:
                # grpcio raises this when another thread has just closed the channel.
                if not self._closed.is_set():
                    raise
            self._closed.wait(pause)
            pause = min(1.5 * pause, 0.5)
        raise StaleError(f"the connection to {self.member} is closed")

    def close(self) -> None:
        """Close the channel, which also ends the calls that other threads are making."""
        self._closed.set()
        self._channel.close()

    def __str__(self) -> str:
        return str(self.member)

    def _note_waiting(self, waited: float, error: grpc.RpcError) -> None:
        if self._closed.is_set():
            return
        gives_up = waited >= self._retry_seconds
        speaks = waited > _QUIET_SECONDS and time.monotonic() > self._next_notice
        if self._security.tls_dir and (gives_up or speaks):
            self._check_tls()
        if gives_up:
            reason = (error.details() or "").rpartition(": ")[2]
            raise calls.Unreachable(
                self.member,
                f"no answer in {duration_text(waited)} ({reason})",
                "Start that server, use --tls_dir if it does, or run `shardwalk check`.",
            ) from None
        if speaks:
            self._next_notice = time.monotonic() + 30
            busy = error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
            log.info("Waiting for %s (%s)", self, error.details() if busy else self.member.place)

    def _translate(self, method: str, error: grpc.RpcError) -> Exception:
        details = error.details() or ""
        trailers: Any = error.trailing_metadata() or ()
        if encoded := dict(trailers).get(calls.FAILURE_KEY):
            return calls.error_from(Failure.FromString(encoded), self.member)
        match error.code():
            case grpc.StatusCode.ABORTED:
                return StaleError(f"{self.member}: {details}")
            case grpc.StatusCode.UNAUTHENTICATED:
                remedy = f"Give every process the same {TOKEN_VARIABLE} or --token_file."
                return UserError(self.member, details, remedy)
            case grpc.StatusCode.UNIMPLEMENTED:
                cause = f"what listens there is not a {self.member.role.value}"
                return UserError(self.member.place, cause, "Check the line's port and role.")
        return JobError(self.member, f"{method} failed: {details}", "See that server's log.")

    def _check_tls(self) -> None:
        """Try a handshake of our own, because gRPC reports a failed one only as UNAVAILABLE."""
        address, context = self.member.address, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        context.set_alpn_protocols(["h2"])
        try:
            context.load_verify_locations(cadata=self._security.tls_file("ca.pem").decode())
            with socket.create_connection((address.host, address.port), timeout=1) as plain:
                context.wrap_socket(plain, server_hostname=address.host).close()
        except (ssl.SSLEOFError, ssl.SSLSyscallError, ssl.SSLZeroReturnError):
            # The connection was cut, which may pass.
            return
        except ssl.SSLError as error:
            reason = getattr(error, "verify_message", error.reason) or "ca.pem is not valid"
            cause = f"the TLS handshake failed: {reason.rstrip('.')}"
            remedy = "Use --tls_dir on every process or none, with a certificate for this host."
            raise UserError(self.member, cause, remedy) from None
        except (OSError, UnicodeError):
            return
