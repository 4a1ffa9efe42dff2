"""Runs one task on a launcher's behalf, and ends it when the launcher falls silent.

The order comes as the first line of standard input, which keeps the token off every command line.
Empty lines then show that the launcher is alive, and any other asks the task to stop.
"""

import contextlib
import importlib.metadata
import json
import logging
import os
import select
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import msgspec

from shardwalk import events
from shardwalk.cluster.address import Address
from shardwalk.errors import ShardwalkError, UserError
from shardwalk.launch.supervisor import LocalProcess
from shardwalk.rpc.calls import PROTOCOL_VERSION

WORDS = ["-P", "-m", "shardwalk.launch.agent"]
READY = "The ports are free."
# Below the time in which ssh gives a connection up, so a restarted task finds its port free.
SILENCE_SECONDS = 25.0
SIGNALLED = 128


def release() -> str:
    return f"{importlib.metadata.version('shardwalk')} (protocol {PROTOCOL_VERSION})"


class TaskSpec(msgspec.Struct, frozen=True, kw_only=True):
    release: str = msgspec.field(default_factory=release)
    folder: str = "."
    words: list[str] = []
    """With none, the agent only holds the ports open."""
    ports: list[str] = []
    config: str = ""
    ip_list: str = ""
    environment: dict[str, str] = {}

    def changed(self, **fields: object) -> "TaskSpec":
        return msgspec.structs.replace(self, **fields)


def main() -> int:
    events.show_on_console(supervised=True)
    try:
        # Unbuffered, so that select() sees all that follows.
        line = b"".join(iter(lambda: os.read(0, 1).strip(b"\n"), b""))
        if (theirs := json.loads(line)["release"]) != release():
            cause = f"it has Shardwalk {release()}, and the launcher has {theirs}"
            raise UserError(sys.executable, cause, "Install the same release on every machine.")
        order = msgspec.json.decode(line, type=TaskSpec)
        folder = Path(order.folder).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        return _run(order, folder) if order.words else _hold(order.ports)
    except ShardwalkError as error:
        events.log.error("%s", error)
        return error.exit_code
    except OSError as error:
        events.log.error("%s: %s. Choose another folder or port.", error.filename, error.strerror)
        return UserError.exit_code


def _follow_launcher(stop: Callable[[], None]) -> None:
    """Returns when it has gone."""
    while select.select([0], [], [], SILENCE_SECONDS)[0] and (said := os.read(0, 1024)):
        if said.strip():
            stop()


def _hold(ports: list[str]) -> int:
    with contextlib.ExitStack() as stack:
        for address in (Address.parse(text, "ip_list.txt") for text in ports):
            address.check_bindable("ip_list.txt")
            family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
            stack.enter_context(socket.create_server((address.host, address.port), family=family))
        events.Event(logging.INFO, READY).emit()
        _follow_launcher(sys.exit)
    return 0


def _run(order: TaskSpec, folder: Path) -> int:
    with tempfile.TemporaryDirectory(prefix="shardwalk-") as scratch:
        conf, ip_config = Path(scratch, "job.yaml"), Path(scratch, "ip_list.txt")
        conf.write_text(order.config, "utf-8")
        ip_config.write_text(order.ip_list, "utf-8")
        files = ["--conf", str(conf), "--ip_config", str(ip_config), "--set", f"log_dir={scratch}"]
        task = LocalProcess([sys.executable, *order.words, *files], order.environment, str(folder))
        signal.signal(signal.SIGTERM, lambda *_: task.terminate())

        def watch() -> None:
            _follow_launcher(task.terminate)
            task.kill()

        threading.Thread(target=watch, daemon=True).start()
        for line in task.lines():
            with contextlib.suppress(OSError):
                os.write(2, line)
        code = task.wait()
    # ssh would turn a death by signal into its own 255.
    return SIGNALLED - code if code < 0 else code


if __name__ == "__main__":
    sys.exit(main())
