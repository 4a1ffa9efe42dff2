"""The ranking models on clusters: their cost by role, two hosts against one, and memory limits."""

import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import click
from datasets import dataset
from generator import Shop
from hosts import CORES, run_on_two_hosts
from measure import (
    Timed,
    cluster,
    print_header,
    print_machine,
    print_ratio,
    print_row,
    run_job,
    shardwalk,
    spread,
    write_config,
)
from planted import PlantedLog

from shardwalk.units import parse_count

_ROLES = ("workers", "param_servers", "graph_servers", "run")


class Job:
    """A data set or a generated log, in a folder of its own."""

    def __init__(self, source: str, nodes: str, **settings: Any) -> None:
        self.folder = Path(click.get_current_context().with_resource(tempfile.TemporaryDirectory()))
        self.settings, self._log = {"threads": 1, "output_format": "npy", **settings}, None
        if Path(source).is_dir():
            self.settings |= dataset(Path(source), "gowalla")
        else:
            edges, shop = (
                self.folder / "edges.tsv",
                Shop.of(parse_count(source), parse_count(nodes)),
            )
            self._log = PlantedLog(shop, edges)
            self.settings["etype2files"] = {"user2item": str(edges)}

    def recall(self, run: Timed) -> float:
        """Score a run, and delete what it has left."""
        if self._log is None:
            recall = run.result["eval"]["recall"]
        else:
            users, items = self._log.tables(self.folder / "embeddings/job")
            recall = self._log.recall(users[self._log.queries], items)
        for left in filter(Path.is_dir, self.folder.iterdir()):
            shutil.rmtree(left)
        return recall


def usages(run: Timed) -> dict[str, list[dict[str, float]]]:
    """One process is listed as the run alone."""
    result = run.result
    workers = [one["tally"]["usage"] for one in result["workers"] if result["param_servers"]]
    return {role: result[role] for role in _ROLES} | {"workers": workers, "run": [result["run"]]}


@click.group(help=__doc__)
def main() -> None:
    print_machine()


source = click.argument("source", metavar="DATA_OR_EDGES")
nodes = click.option("--nodes", default="600K", help="Of a generated log.")
model = click.option("--model", default="lightgcn")


@main.command()
@source
@nodes
@model
@click.option("--workers", "counts", multiple=True, default=[1, 2, 4, 8, 16])
@click.option("--compression", default="bf16")
def workers(source: str, nodes: str, model: str, counts: list[int], compression: str) -> None:
    """One graph server, one parameter server and more and more workers, on loopback."""
    job, alone = Job(source, nodes, model=model, compression=compression), None
    cpu = ("Workers' CPU s", "Parameter server's", "Graph server's", "Export's", "Of one process's")
    print_header("Workers", *cpu, "MB of rows", "MB of graph", "Recall@20")
    for count in (0, *counts):
        run = run_job(job.folder, *(cluster(1, 1, count) if count else []), **job.settings)
        used = usages(run)
        seconds = [sum(one["cpu_seconds"] for one in used[role]) for role in _ROLES]
        alone = alone or sum(seconds)
        moved = (
            sum(one["sent_bytes"] + one["received_bytes"] for one in used[role])
            for role in ("param_servers", "graph_servers")
        )
        print_row(
            count or "one process",
            *(f"{one:.1f}" for one in seconds) if count else (f"{alone:.1f}", "", "", ""),
            f"{sum(seconds) / alone:.2f}",
            *(f"{one / 1e6:,.0f}" for one in moved),
            f"{job.recall(run):.4f}",
        )


@main.command()
@source
@nodes
@model
@click.option("--rounds", default=3)
def hosts(source: str, nodes: str, model: str, rounds: int) -> None:
    """One core against two one-core hosts at 1 Gbit/s. It needs root, and iproute2."""
    job, one_core = Job(source, nodes, model=model), ["taskset", "-c", CORES[0]]
    ways = {
        "One process": lambda: run_job(job.folder, prefix=one_core, **job.settings),
        "Two hosts": lambda: run_on_two_hosts(job.folder, "1gbit", job.settings),
    }
    runs: dict[str, list[tuple[Timed, float]]] = {way: [] for way in ways}
    for _ in range(rounds):
        for way, start in ways.items():
            runs[way].append((run := start(), job.recall(run)))
            print(way, f"{run.seconds:.1f} s", file=sys.stderr)
    print_header("Way", "Seconds", "Arithmetic of the steps", "Waiting for rows", "MB", "Recall@20")
    for way, done in runs.items():
        (first, recall), seconds = done[0], spread([run.seconds for run, _ in done])
        tallies = [one["tally"] for one in first.result["workers"]]
        stages = (
            f"{statistics.mean(one[f'{stage}_seconds'] for one in tallies):.1f}"
            for stage in ("arithmetic", "transfer")
        )
        print_row(
            way, seconds, *stages, f"{first.result['wire_bytes'] / 1e6:,.0f}", f"{recall:.4f}"
        )
    ratios = (a.seconds / b.seconds for (a, _), (b, _) in zip(*runs.values(), strict=True))
    print_ratio("LightGCN on two hosts against one", statistics.median(ratios))


@main.command()
@source
@nodes
@model
@click.option("--mib", default=512, help="Each process's limit, which the kernel enforces.")
@click.option(
    "--shape", nargs=3, default=(1, 8, 16), help="Graph servers, parameter servers and workers."
)
@click.option("--dim", default=256)
@click.option("--epochs", type=int)
def memory(
    source: str,
    nodes: str,
    model: str,
    mib: int,
    shape: tuple[int, int, int],
    dim: int,
    epochs: int,
) -> None:
    """A job that one process refuses under a memory limit, on a cluster under the same limit."""
    job = Job(source, nodes, model=model, embed_size=dim, epochs=epochs)
    # The limit counts every thread's whole stack.
    limited = ["prlimit", f"--data={mib << 20}", f"--stack={1 << 20}"]
    argv = [*limited, *shardwalk("run", "--conf", write_config(job.folder, **job.settings))]
    refused = subprocess.run(list(map(str, argv)), cwd=job.folder, capture_output=True, text=True)
    assert refused.returncode == 2, refused.stderr
    print(f"One process: {refused.stderr.splitlines()[-1].partition('error: ')[2]}\n")
    run = run_job(job.folder, *cluster(*shape), prefix=limited, **job.settings)
    print_header("Role", "Processes", "Largest peak, MiB")
    for role, used in usages(run).items():
        print_row(role, len(used), max(one["peak_bytes"] for one in used) // (1 << 20))
    table = 4 * dim * sum(run.result["nodes"].values()) >> 20
    print(f"\nOne table takes {table} MiB, and Recall@20 is {job.recall(run):.4f}.")


if __name__ == "__main__":
    main()
