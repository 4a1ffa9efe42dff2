"""Flushing a file while it is still being written."""

import errno
import os
from pathlib import Path

import pytest

from shardwalk.durable import flushing_early


def test_the_error_of_an_early_flush_is_not_lost(monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", fail)
    small, large = Path("small"), Path("large")
    small.write_bytes(b"x")
    large.write_bytes(bytes(16 << 20))
    with flushing_early() as flush:
        flush(small)
        flush(Path("absent"))
    with pytest.raises(OSError, match="Input/output"), flushing_early() as flush:
        while True:
            flush(large)
