"""Where each main job's time goes, and how near its hot part comes to this machine's limit."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
from datasets import LARGE, RACE, dataset
from generator import Shop
from measure import (
    Timed,
    cluster,
    print_header,
    print_machine,
    print_row,
    run_job,
    shardwalk,
)

from shardwalk.config.settings import Config
from shardwalk.graph.connect import open_local_graph
from shardwalk.machine import allowed_cores
from shardwalk.parallel import Pool

DIM, NEGATIVES, SOFTMAX_NEGATIVES, PAIRS_SHARING = 64, 5, 512, 16
EPOCHS = 4


def fastest(work: Callable[[], object]) -> float:
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def multiply_peak() -> float:
    """Operations a second of a large matrix product in BLAS, on all cores."""
    square = np.ones((3072, 3072), np.float32)
    return 2 * len(square) ** 3 / fastest(lambda: square @ square)


def machine_limits(folder: Path) -> dict[str, float]:
    """Operations or bytes a second, on all cores."""
    cores = allowed_cores()
    source, target = np.ones((2, cores, 1 << 29), np.uint8)

    def write() -> None:
        with (folder / "written").open("wb") as file:
            file.write(source[0])
            os.fsync(file.fileno())

    with Pool(cores) as pool:
        copying = fastest(
            lambda: pool.each(lambda n: np.copyto(target[n], source[n]), range(cores))
        )
    return {
        "arithmetic": multiply_peak(),
        "memory": 2 * source.nbytes / copying,
        "disk": source[0].nbytes / fastest(write),
    }


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
def main(data: Path) -> None:
    def show(job: str, seconds: float, hot: float, waiting: float, bound: str, work: float) -> None:
        stages = (f"{one:.1f}" for one in (hot, waiting, seconds - hot - waiting))
        print_row(job, *stages, bound, f"{work / hot / limits[bound]:.1%}")

    def show_run(job: str, run: Timed, bound: str, per_pair: float) -> None:
        tallies = [worker["tally"] for worker in run.result["workers"]]
        hot, *waits = (
            np.mean([tally[f"{stage}_seconds"] for tally in tallies])
            for stage in ("arithmetic", "sampling", "transfer", "idle")
        )
        show(job, run.seconds, hot, sum(waits), bound, per_pair * run.result["pairs"])

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        limits = machine_limits(folder)
        print_machine()
        print_header("Job", "Hot part, s", "Waiting, s", "The rest, s", "Limit", "Our share")
        # A score and its two gradients each take a multiply and an add for each column.
        race, flops = dataset(data, "blogcatalog") | RACE, 6 * RACE["embed_size"] * (1 + NEGATIVES)
        show_run("Skip-gram, in cache", run_job(folder, **race), "arithmetic", flops)
        run = run_job(folder, *cluster(2, 2, 2), **race)
        show_run("The same on 2 + 2 + 2 processes", run, "arithmetic", flops)

        gowalla = {"etype2files": dataset(data, "gowalla")["etype2files"], "model": "lightgcn"}
        softmax = 6 * DIM * SOFTMAX_NEGATIVES
        run = run_job(folder, **gowalla, epochs=EPOCHS, propagation="sampled", gate=None)
        show_run("LightGCN, sampled", run, "arithmetic", softmax)

        edges = Shop(20_000_000, 5_000_000, 5_000_000).write(folder / "edges.tsv")
        large = {"model": "deepwalk", "etype2files": {"node2node": str(edges)}}
        run = run_job(folder, **large | LARGE, gate=None, keep_outputs=0)
        # A node has about three pairs. Its two rows, and the negatives', are read and written.
        rows = 2 / 3 + NEGATIVES / PAIRS_SHARING
        show_run("Skip-gram, 5M nodes", run, "memory", 2 * 4 * DIM * rows)

        started = time.perf_counter()
        open_local_graph(Config(**large))
        seconds = time.perf_counter() - started
        show("Loading its edges", seconds, seconds, 0, "memory", edges.stat().st_size)
        for form in ("npy", "tsv"):
            argv = shardwalk("infer", "--conf", "job.yaml", f"--set=output_format={form}")
            started = time.perf_counter()
            subprocess.run(argv, cwd=folder, check=True, capture_output=True)
            seconds = time.perf_counter() - started
            size = sum(file.stat().st_size for file in folder.glob("embeddings/job/*"))
            show(f"Infer and export, as {form}", seconds, seconds, 0, "disk", size)
    print(
        f"\nThe limits are {limits['arithmetic'] / 1e9:.0f} GFLOP/s, "
        f"{limits['memory'] / 1e9:.0f} GB/s of memory and {limits['disk'] / 1e9:.1f} GB/s of disk."
    )


if __name__ == "__main__":
    main()
