"""Calls to a service, made directly or over gRPC.

A service is an object with one snake_case method for each call in its `.proto`. What it raises is
raised again at the caller:

    ShardwalkError   FAILED_PRECONDITION   the place, cause and remedy; do not retry
    Superseded       ABORTED               join again
    ValueError       INVALID_ARGUMENT      a malformed request; nothing was changed
    Busy             RESOURCE_EXHAUSTED    the caller waits and retries
"""

import functools
import re
from typing import Any, Protocol

from google.protobuf.message import Message

from shardwalk.errors import JobError

# Raised whenever a change to proto/ would make two releases misread each other.
PROTOCOL_VERSION = "2"
PROTOCOL_KEY = "shardwalk-protocol"
TOKEN_KEY = "shardwalk-token-bin"
FAILURE_KEY = "shardwalk-failure-bin"
MAX_MESSAGE_BYTES = 256 << 20


class Busy(Exception):
    """The server cannot take the call just now."""


class Unreachable(JobError):
    """A server did not answer in time."""


class Endpoint(Protocol):
    def call(self, method: str, request: Message) -> Any: ...

    def close(self) -> None: ...


class Direct:
    """An endpoint in this process."""

    def __init__(self, service: object) -> None:
        self.service = service

    def call(self, method: str, request: Message) -> Any:
        return getattr(self.service, handler_name(method))(request)

    def close(self) -> None:
        pass

    def __str__(self) -> str:
        return "this process"


@functools.cache
def handler_name(method: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", method).lower()


def require(condition: bool, broken_rule: str) -> None:
    if not condition:
        raise ValueError(broken_rule)
