"""Fits the prices in shardwalk/models/skipgram/cost.py to runs, and checks them on another run."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
from generator import Shop
from measure import cluster, print_header, print_machine, print_row, run_job
from scipy.optimize import nnls

from shardwalk.machine import allowed_cores, allowed_memory
from shardwalk.models.skipgram.cost import PRICES, JobCost
from shardwalk.models.skipgram.planning import WalkJob
from shardwalk.sizing.job_footprint import LOAD_NS_PER_EDGE
from shardwalk.units import count_text

WALK_LEN, WINDOW, COLUMNS, EDGES_PER_NODE = 24, 3, 64, 5
# A process's CPU time also covers loading, in which each graph server meets every other, and
# setting up and saving the rows. What the edges themselves cost is known, and is taken off.
KINDS = [*PRICES, "meeting", "row"]


@dataclass(frozen=True)
class Run:
    nodes: int
    walk_times: int
    shape: tuple[int, int, int] = (0, 0, 1)
    """The graph servers, parameter servers and workers. The default is one process."""

    def measure(self, folder: Path) -> dict[str, Any]:
        edges = folder / f"{self.nodes}.tsv"
        if not edges.exists():
            Shop.of(EDGES_PER_NODE * self.nodes, self.nodes).write(edges)
        return run_job(
            folder,
            *(cluster(*self.shape) if self.shape[0] else []),
            model="metapath2vec",
            etype2files={"user2item": str(edges)},
            walk_times=self.walk_times,
            spectral_start=False,
            output_format="npy",
            keep_outputs=0,
            gate=None,
        ).result

    def cost(self, result: dict[str, Any]) -> JobCost:
        graph_servers, param_servers, workers = self.shape
        counts, threads = tuple(result["nodes"].values()), max(1, allowed_cores() // workers)
        job = WalkJob(
            counts, COLUMNS, sum(counts) * self.walk_times, WALK_LEN, WINDOW, graph_servers
        )
        plan = job.local_plan(threads)
        if param_servers:
            plan = job.shared_plan(workers, threads, allowed_memory())
        return JobCost(job, plan, workers, param_servers, threads)

    def equations(self, result: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        """Return each role's counts of work, and its measured CPU seconds."""
        cost = self.cost(result)
        by_role = {role: dict(counts) for role, counts in cost.by_role.items()}
        servers = self.shape[0]
        loader = "graph_server" if servers else "worker"
        by_role[loader]["meeting"] = servers * (servers - 1)
        loading = {loader: LOAD_NS_PER_EDGE * EDGES_PER_NODE * self.nodes / 1e9}
        by_role.get("param_server", by_role["worker"])["row"] = cost.job.nodes
        usages = {
            "graph_server": result["graph_servers"],
            "param_server": result["param_servers"],
            "worker": [worker["tally"]["usage"] for worker in result["workers"]],
        }
        return (
            np.array(
                [[counts.get(kind, 0) for kind in KINDS] for counts in by_role.values()], float
            ),
            np.array(
                [
                    sum(usage["cpu_seconds"] for usage in usages[role]) - loading.get(role, 0)
                    for role in by_role
                ]
            ),
        )


FITTED = [
    Run(20_000, 30),
    Run(2_000_000, 1),
    Run(100_000, 10, (2, 2, 2)),
    Run(50_000, 10, (16, 2, 2)),
    Run(20_000, 20, (2, 16, 4)),
    Run(50_000, 20, (2, 2, 16)),
    Run(600_000, 4, (4, 4, 4)),
]
CHECKED = Run(200_000, 10, (6, 3, 8))


@click.command(help=__doc__)
def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        results = {run: run.measure(Path(name)) for run in (*FITTED, CHECKED)}
    equations = {run: run.equations(result) for run, result in results.items()}
    counts, seconds = (np.concatenate([equations[run][side] for run in FITTED]) for side in (0, 1))
    # Each error counts in proportion to its measurement.
    scales = counts.max(axis=0)
    prices = nnls(counts / scales / seconds[:, None], np.ones(len(seconds)))[0] / scales
    print_machine()
    print_header("Work", *KINDS)
    print_row("Nanoseconds", *(f"{1e9 * price:.3g}" for price in prices))
    print()
    print_header(
        "Run", "Nodes", "Pairs", "CPU seconds", "The model's", "Bytes a pair", "The model's"
    )
    for run, result in results.items():
        (counts, seconds), pairs = equations[run], result["pairs"]
        shape = " + ".join(map(str, run.shape)) if run.shape[0] else "One process"
        print_row(
            shape + ", not fitted" * (run == CHECKED),
            *map(count_text, (run.cost(result).job.nodes, pairs)),
            *(f"{total.sum():.1f}" for total in (seconds, counts @ prices)),
            *(
                f"{size / pairs:.1f}"
                for size in (result["wire_bytes"], run.cost(result).wire_bytes)
            ),
        )


if __name__ == "__main__":
    main()
