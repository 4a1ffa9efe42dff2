"""What the benchmarks share: timing whole commands, and reporting."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from shardwalk.machine import allowed_cores, instruction_set

PEERS = Path(__file__).parent / "peers"


@dataclass(frozen=True)
class Timed:
    seconds: float
    result: dict[str, Any]


def timed(argv: Sequence[object], folder: Path) -> Timed:
    """Runs a command whose last line of output is a JSON object."""
    started = time.perf_counter()
    done = subprocess.run(list(map(str, argv)), cwd=folder, capture_output=True, text=True)
    seconds = time.perf_counter() - started
    if done.returncode:
        sys.exit(done.stderr)
    return Timed(seconds, json.loads(done.stdout.splitlines()[-1]))


def write_config(folder: Path, **settings: Any) -> Path:
    """Unrelated jobs share a folder, so no gate compares one with the last."""
    path = folder / "job.yaml"
    path.write_text(yaml.safe_dump({"gate": None} | settings))
    return path


def shardwalk(*words: object) -> list[object]:
    return [sys.executable, "-m", "shardwalk", *words]


def run_job(folder: Path, *flags: object, prefix: Sequence[object] = (), **settings: Any) -> Timed:
    conf = write_config(folder, **settings)
    return timed([*prefix, *shardwalk("run", "--conf", conf, "--json", *flags)], folder)


def cluster(graph_servers: int, param_servers: int, workers: int) -> list[object]:
    return [
        "--graph_servers",
        graph_servers,
        "--param_servers",
        param_servers,
        "--workers",
        workers,
    ]


def spread(values: Sequence[float], digits: int = 1) -> str:
    """The median, and the range."""
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f}" + (
        f" ({low:.{digits}f} to {high:.{digits}f})" * (len(values) > 1)
    )


def print_machine() -> None:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next(
        (line.split(": ")[1] for line in lines if "model name" in line), os.uname().machine
    )
    print(f"*{model}, {allowed_cores()} cores, {instruction_set()} kernels*\n")


def print_ratio(label: str, ratio: float) -> None:
    """refresh.py plots these lines."""
    print(f"\n**{label}: {ratio:,.{2 if ratio < 3 else 1 if ratio < 100 else 0}f} times**")


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print("|" + "---|" * len(cells))
