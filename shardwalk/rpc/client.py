"""The calling end of gRPC: deadlines, retries, and errors in the user's terms."""

import threading
import time
from dataclasses import dataclass
from typing import Any

import grpc
import msgspec
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from shardwalk.cluster.ip_list import Cluster, Member
from shardwalk.errors import Failure, JobError, StaleError, UserError
from shardwalk.events import log
from shardwalk.rpc import calls
from shardwalk.rpc.security import TOKEN_VARIABLE, Security
from shardwalk.units import duration_text

KEEPALIVE_MS = 10_000
_OPTIONS = [
    ("grpc.max_receive_message_length", calls.MAX_MESSAGE_BYTES),
    # A proxy named in the environment would otherwise get even loopback traffic.
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.keepalive_time_ms", KEEPALIVE_MS),
    ("grpc.http2.max_pings_without_data", 0),
]
_WORTH_A_RETRY = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
}
_MIN_DEADLINE_SECONDS = 3.0


@dataclass(frozen=True)
class ClusterConnector:
    """A cluster, and how to call it."""

    cluster: Cluster
    security: Security
    retry_seconds: float
    """Seconds for which a call is tried. With 0 it is tried once."""

    def connect(self, member: Member, service: ServiceDescriptor) -> "Remote":
        return Remote(member, service, self.security, self.retry_seconds)


class Remote:
    """An endpoint in another process. Safe to share between threads."""

    def __init__(
        self, member: Member, service: ServiceDescriptor, security: Security, retry_seconds: float
    ) -> None:
        self.member, self._retry_seconds = member, retry_seconds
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
                if error.code() not in _WORTH_A_RETRY or _is_tls_failure(error):
                    raise self._translate(method, error) from None
                self._note_waiting(time.monotonic() - started, error)
            except ValueError:
                # grpcio's word for a channel that another thread has just closed.
                if not self._closed.is_set():
                    raise
            self._closed.wait(pause)
            pause = min(1.5 * pause, 0.5)
        raise StaleError(f"the connection to {self.member} is closed")

    def close(self) -> None:
        """Also ends the calls that other threads are making."""
        self._closed.set()
        self._channel.close()

    def __str__(self) -> str:
        return str(self.member)

    def _note_waiting(self, waited: float, error: grpc.RpcError) -> None:
        if self._closed.is_set():
            return
        if waited >= self._retry_seconds:
            reason = (error.details() or "").rpartition(": ")[2]
            raise calls.Unreachable(
                self.member,
                f"no answer in {duration_text(waited)} ({reason})",
                "Start that server, use --tls_dir if it does, or run `shardwalk check`.",
            ) from None
        if waited > 1 and time.monotonic() > self._next_notice:
            self._next_notice = time.monotonic() + 30
            busy = error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
            log.info("Waiting for %s (%s)", self, error.details() if busy else self.member.place)

    def _translate(self, method: str, error: grpc.RpcError) -> Exception:
        details = error.details() or ""
        trailers: Any = error.trailing_metadata() or ()
        if encoded := dict(trailers).get(calls.FAILURE_KEY):
            failure = msgspec.json.decode(encoded, type=Failure)
            place = f"{self.member}: {failure.place}"
            return msgspec.structs.replace(failure, place=place).error()
        match error.code():
            case grpc.StatusCode.ABORTED:
                return StaleError(f"{self.member}: {details}")
            case grpc.StatusCode.UNAUTHENTICATED:
                remedy = f"Give every process the same {TOKEN_VARIABLE} or --token_file."
                return UserError(self.member, details, remedy)
            case grpc.StatusCode.UNIMPLEMENTED:
                cause = f"what listens there is not a {self.member.role.value}"
                return UserError(self.member.place, cause, "Check the line's port and role.")
            case grpc.StatusCode.UNAVAILABLE:
                remedy = "Use --tls_dir on every process or none, with a certificate for this host."
                return UserError(self.member, f"the TLS handshake failed: {details}", remedy)
        return JobError(self.member, f"{method} failed: {details}", "See that server's log.")


def _is_tls_failure(error: grpc.RpcError) -> bool:
    signs = ("CERTIFICATE_VERIFY_FAILED", "WRONG_VERSION_NUMBER", "Verification Check failed")
    return any(sign in (error.details() or "") for sign in signs)
