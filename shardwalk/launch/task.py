"""Starts a task as a child process, here or from the spec that a launcher has sent."""

import contextlib
import importlib.metadata
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from shardwalk.command import LIFELINE_VARIABLE
from shardwalk.errors import UserError
from shardwalk.rpc.calls import PROTOCOL_VERSION

# ssh exits with this code when its own connection fails.
CONNECTION_FAILED = 255


class LocalProcess(subprocess.Popen[bytes]):
    """A child on this machine, which exits if this process dies."""

    def __init__(
        self, argv: list[str], environment: dict[str, str], folder: Path | None = None
    ) -> None:
        super().__init__(
            argv,
            # The child exits when this pipe closes, which it does even if we are killed.
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            cwd=folder,
            env=os.environ | environment | {LIFELINE_VARIABLE: "1"},
            # Ctrl-C reaches us alone, and we end the children in order.
            start_new_session=True,
        )

    def lines(self) -> Iterable[bytes]:
        assert self.stderr is not None
        return self.stderr


def release() -> str:
    return f"{importlib.metadata.version('shardwalk')} (protocol {PROTOCOL_VERSION})"


def require_same_release(place: object, there: str, launcher: str) -> None:
    if there != launcher:
        cause = f"it has Shardwalk {there}, and the launcher has {launcher}"
        raise UserError(place, cause, "Install the same release on every machine.")


class TaskSpec(msgspec.Struct, frozen=True, kw_only=True):
    """All that one process needs. Only `environment` holds secrets, and it is never written."""

    release: str = msgspec.field(default_factory=release)
    folder: str = "."
    argv: list[str] = []
    """What follows the interpreter. If it is empty, the agent only checks `host`'s ports."""
    host: str = ""
    config: str = ""
    ip_list: str = ""
    environment: dict[str, str] = {}
    memory: int = 0
    """The bytes by which the task sizes its work, or 0 for all that it sees."""


@contextlib.contextmanager
def started(spec: TaskSpec) -> Iterator[LocalProcess]:
    """Start the task as a child of this process. Its files last as long as the block."""
    with tempfile.TemporaryDirectory(prefix="shardwalk-") as scratch:
        conf, ip_config = Path(scratch, "job.yaml"), Path(scratch, "ip_list.txt")
        conf.write_text(spec.config, "utf-8")
        ip_config.write_text(spec.ip_list, "utf-8")
        files = ["--conf", str(conf), "--ip_config", str(ip_config), "--set", f"log_dir={scratch}"]
        folder = Path(spec.folder).expanduser()
        task = LocalProcess([sys.executable, *spec.argv, *files], spec.environment, folder)
        if spec.memory:
            # Linux does not enforce this limit, but the task reads it. A lower one may be in force.
            with contextlib.suppress(PermissionError, ProcessLookupError):
                resource.prlimit(task.pid, resource.RLIMIT_RSS, (spec.memory, spec.memory))
        yield task
