"""The errors that end a command without a traceback."""

import difflib
from collections.abc import Iterable

import msgspec

from shardwalk.redaction import without_secrets


class Failure(msgspec.Struct, frozen=True):
    """An error as it travels between processes."""

    place: str
    cause: str
    remedy: str
    user_must_fix: bool

    def error(self) -> "ShardwalkError":
        kind = UserError if self.user_must_fix else JobError
        return kind(self.place, self.cause, self.remedy)


class ShardwalkError(Exception):
    """Names where something went wrong, why, and what the user can do about it."""

    exit_code = 1

    def __init__(self, place: object, cause: str, remedy: str) -> None:
        self.place, self.cause, self.remedy = map(without_secrets, (str(place), cause, remedy))
        super().__init__(self.place, self.cause, self.remedy)

    def __str__(self) -> str:
        return f"{self.place}: {self.cause}. {self.remedy}"

    def failure(self) -> Failure:
        return Failure(self.place, self.cause, self.remedy, isinstance(self, UserError))


class UserError(ShardwalkError):
    """The config, the data or the flags must change, so a retry is useless."""

    exit_code = 2


class JobError(ShardwalkError):
    """The job cannot go on now, though a retry may succeed."""


class GateFailed(ShardwalkError):
    """The job trained, but its result did not pass the gate, and so was not published."""

    exit_code = 3


class StaleError(Exception):
    """The call named a job, lease or graph that is no longer the current one."""


def nearest_hint(wrong: str, valid: Iterable[str]) -> str:
    """Suggests the valid name that is nearest to a misspelt one, or lists them all."""
    names = sorted(valid)
    if close := difflib.get_close_matches(wrong, names, n=1, cutoff=0.5):
        return f"Did you mean {close[0]}?"
    return f"Use one of: {', '.join(names)}."


def excerpt(text: str, limit: int = 80) -> str:
    """Quotes a user's text for a message, and shortens it."""
    text = without_secrets(text)
    return repr(text[:limit]) + ("…" if len(text) > limit else "")
