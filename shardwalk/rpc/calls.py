"""What both ends of a call agree on: the protocol version, the headers and the errors.

An error that a handler raises reaches a remote caller as follows:

    ShardwalkError   FAILED_PRECONDITION   It is raised again, with its place, cause and remedy.
    StaleError       ABORTED               It is raised again, and the worker rejoins the job.
    Busy             RESOURCE_EXHAUSTED    The caller waits and retries.
    BadRequest       INVALID_ARGUMENT      The request was malformed, and nothing was changed.
    anything else    INTERNAL              The fault is ours, and the server logs its traceback.
"""

import contextlib
from collections.abc import Iterator

import msgspec

from shardwalk.errors import JobError, ShardwalkError, UserError
from shardwalk.machine import Usage
from shardwalk.rpc import common_pb2 as pb

# This is raised whenever a change to proto/ would make two releases misread each other.
PROTOCOL_VERSION = "4"
PROTOCOL_KEY = "shardwalk-protocol"
TOKEN_KEY = "shardwalk-token-bin"
FAILURE_KEY = "shardwalk-failure-bin"
MAX_MESSAGE_BYTES = 256 << 20
KEEPALIVE_MS = 10_000


class Busy(Exception):
    """The server cannot take the call just now."""


class Unreachable(JobError):
    """A server did not answer in time."""


class BadRequest(ValueError):
    """The caller sent a request that breaks the call's contract."""


def require(condition: bool, broken_rule: str) -> None:
    if not condition:
        raise BadRequest(broken_rule)


@contextlib.contextmanager
def checking_request() -> Iterator[None]:
    """Blame the caller when numpy, msgspec or the native core rejects a value in the block.

    Keep the block to the lines that check the request, or it will hide our own faults.
    """
    try:
        yield
    except (ValueError, LookupError, msgspec.DecodeError) as error:
        raise BadRequest(str(error)) from None


def failure_message(error: ShardwalkError) -> pb.Failure:
    """Encode an error. Its text is cut short, because it may have to fit in a header."""
    return pb.Failure(
        place=_sendable(error.place, 500),
        cause=_sendable(error.cause, 3000),
        remedy=_sendable(error.remedy, 1000),
        user_must_fix=isinstance(error, UserError),
    )


def _sendable(text: str, limit: int) -> str:
    return text.encode(errors="backslashreplace")[:limit].decode(errors="ignore")


def error_from(failure: pb.Failure, server: object = None) -> ShardwalkError:
    """Decode an error, and name the server that it came from."""
    kind = UserError if failure.user_must_fix else JobError
    place = f"{server}: {failure.place}" if server else failure.place
    return kind(place, failure.cause, failure.remedy)


def usage_message(usage: Usage) -> pb.Usage:
    return pb.Usage(**msgspec.structs.asdict(usage))


def usage_from(message: pb.Usage) -> Usage:
    return msgspec.convert(message, Usage, from_attributes=True)
