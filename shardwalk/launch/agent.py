"""Runs one task on a host that ssh or srun has reached, and ends it if the launcher is lost.

The task's spec comes as the first line of standard input, which keeps secrets off every command
line. After that, an empty line shows that the launcher is alive, and any other stops the task.
"""

import contextlib
import errno
import json
import logging
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import msgspec

from shardwalk import events
from shardwalk.cluster.ip_list import Cluster
from shardwalk.errors import JobError, ShardwalkError, UserError
from shardwalk.launch.task import TaskSpec, release, require_same_release, started

ARGV = ["-P", "-m", "shardwalk.launch.agent"]
READY = "The ports are free."
# This is less than the time in which ssh gives up, so a restarted task finds its port free.
SILENCE_SECONDS = 25.0
# A death by signal is reported as a shell does, because ssh would turn it into its own 255.
SIGNALLED = 128
_WRONG_FOLDER = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENOENT)


def main() -> int:
    events.show_on_console(supervised=True)
    try:
        # The read is unbuffered, so that select() sees all that follows.
        line = b"".join(iter(lambda: os.read(0, 1).strip(b"\n"), b""))
        require_same_release(sys.executable, release(), json.loads(line)["release"])
        spec = msgspec.json.decode(line, type=TaskSpec)
        Path(spec.folder).expanduser().mkdir(parents=True, exist_ok=True)
        return _run(spec) if spec.argv else _hold_ports(spec)
    except ShardwalkError as error:
        events.log.error("%s", error)
        return error.exit_code
    except OSError as error:
        events.log.error("%s: %s. Check the disk and the folder.", error.filename, error.strerror)
        return (UserError if error.errno in _WRONG_FOLDER else JobError).exit_code


def _follow_launcher(stop: Callable[[], None]) -> None:
    """Pass on the launcher's requests to stop, and return when it has gone."""
    while select.select([0], [], [], SILENCE_SECONDS)[0] and (said := os.read(0, 1024)):
        if said.strip():
            stop()


def _hold_ports(spec: TaskSpec) -> int:
    """Listen where this host's servers will, so that the launcher can try to connect."""
    cluster = Cluster.parse(spec.ip_list, "ip_list.txt")
    with contextlib.ExitStack() as stack:
        for member in (one for one in cluster.servers if one.address.host == spec.host):
            address = cluster.listen_address(member).resolved(member.place, 0)
            address.check_bindable(member.place)
            family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
            stack.enter_context(socket.create_server((address.host, address.port), family=family))
        events.Event(logging.INFO, READY).emit()
        _follow_launcher(sys.exit)
    return 0


def _run(spec: TaskSpec) -> int:
    with started(spec) as task:
        signal.signal(signal.SIGTERM, lambda *_: task.terminate())

        def watch() -> None:
            _follow_launcher(task.terminate)
            task.kill()

        threading.Thread(target=watch, daemon=True).start()
        for line in task.lines():
            with contextlib.suppress(OSError):
                os.write(2, line)
        code = task.wait()
    return SIGNALLED - code if code < 0 else code


if __name__ == "__main__":
    sys.exit(main())
