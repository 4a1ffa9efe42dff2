"""Turns SIGTERM into an exception, so that a process can save its work before it exits."""

import signal
from typing import NoReturn

# Kubernetes and Slurm allow 30 seconds between SIGTERM and SIGKILL.
LAST_SAVE_SECONDS = 25.0


class Terminated(BaseException):
    """SIGTERM, raised in the main thread as Ctrl-C is."""


def raise_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, _raise_once)


def _raise_once(*_: object) -> NoReturn:
    # A scheduler signals every process, and a launcher then signals its children again. The second
    # signal must not cut the last checkpoint short. Children would inherit SIG_IGN.
    signal.signal(signal.SIGTERM, lambda *_: None)
    raise Terminated
