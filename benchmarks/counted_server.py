"""Runs a graph server that prints, at SIGUSR1, how many bytes it has read from its input files."""

import io
import os
import runpy
import signal
from typing import Any

counts = []


class Counted(io.FileIO):
    def readinto(self, buffer: Any) -> int:
        counts.append(count := super().readinto(buffer) or 0)
        return count


if __name__ == "__main__":
    # The command sets this too, but by then numpy would be loaded.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from shardwalk.data import files

    files._open_local = lambda name: io.BufferedReader(Counted(name))
    signal.signal(signal.SIGUSR1, lambda *_: print(sum(counts), flush=True))
    runpy.run_module("graph_server", run_name="__main__")
