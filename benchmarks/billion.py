"""One whole default `lightgcn` job on a generated text file, of a billion edges by default.

It needs about 30 GB of disk for the file and the load's spill.
"""

import json
import re
import subprocess
import tempfile
import time
from pathlib import Path

import click
from generator import Shop
from measure import print_header, print_machine, print_row, shardwalk, timed, write_config
from planted import K, PlantedLog

from shardwalk.units import parse_count, size_text

PHASES = {
    "Load": "Graph:",
    "Validate, and start from ALS": "Chose|Training lightgcn",
    "Train": "Training: 100%",
    "Save, export and publish": "Done in",
}
"""Each phase, and how the line of the log that ends it starts."""


def run_in_phases(folder: Path) -> dict[str, float]:
    """Print each phase's row and the whole command's, and return the job's totals."""
    argv = list(map(str, shardwalk("run", "--conf", "job.yaml", "--json")))
    started = last = time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(argv, cwd=folder, text=True, **pipes) as job:
        waiting, ended = dict(PHASES), []
        for line in job.stderr:
            now = time.perf_counter()
            click.echo(f"{now - started:.0f} s: {line}", nl=False, err=True)
            for name in [name for name, start in waiting.items() if re.match(start, line)]:
                peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{job.pid}/status").read_text())
                ended.append((name, now - last, int(peak[1]) << 10 if peak else None))
                last = now
                del waiting[name]
        result = job.stdout.read()
    if job.returncode:
        raise click.ClickException("The job failed.")
    used = json.loads(result)["run"] | {"seconds": time.perf_counter() - started}
    # A job that had exited when its last line was read has only its own record of the peak.
    for name, seconds, held in [*ended, ("The whole command", used["seconds"], None)]:
        print_row(name, f"{seconds:.0f}", size_text(held or used["peak_bytes"]))
    return used


@click.command(help=__doc__)
@click.option("--edges", type=parse_count, default="1B")
@click.option("--nodes", type=parse_count, default="2M")
def main(edges: int, nodes: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, started = Path(name), time.perf_counter()
        log = PlantedLog(Shop.of(edges, nodes), path := folder / "edges.tsv")
        click.echo(f"Wrote the edges in {time.perf_counter() - started:.0f} s.", err=True)
        write_config(folder, model="lightgcn", etype2files={"user2item": str(path)}, threads=2)
        print_machine()
        print_header("Phase", "Seconds", "Peak memory so far")
        used = run_in_phases(folder)
        users, items = log.tables(folder / "embeddings/job")
        print(
            f"\nThe file has {size_text(path.stat().st_size)}, and the job took "
            f"{used['cpu_seconds']:.0f} CPU seconds. Recall@{K} is "
            f"{log.recall(users[log.queries], items):.4f}, and the generator's own rule scores "
            f"{log.best_recall():.4f}. The nearest node is of the same planted group for "
            f"{log.groups_found(users):.1%} of users and {log.groups_found(items):.1%} of items.",
            flush=True,
        )
        print()
        print_header("`shardwalk estimate`", "Seconds", "Peak memory")
        for name, times in (("This job", 1), ("Ten times the edges and nodes", 10)):
            counts = ["--edges", times * edges, "--nodes", times * nodes] * (times > 1)
            argv = shardwalk("estimate", "--conf", "job.yaml", "--json", *counts)
            said = timed(argv, folder).result
            seconds = said["projection"]["load_seconds"] + said["projection"]["train_seconds"]
            peak = said["one_process_bytes"]
            print_row(
                name,
                f"{seconds:,} ({seconds / used['seconds'] / times - 1:+.0%})",
                f"{size_text(peak)} ({peak / used['peak_bytes'] / times - 1:+.0%})",
            )


if __name__ == "__main__":
    main()
