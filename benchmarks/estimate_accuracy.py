"""`shardwalk estimate --conf` against each role's measured peak, on jobs of different shapes."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click
import numpy as np
from generator import Shop, id_of
from measure import cluster, print_header, print_machine, print_row, shardwalk, timed, write_config

MIB = 1 << 20
SHORT = {"walk_times": 1, "walk_len": 8, "output_format": "npy"}
BRIEF = {"epochs": 2, "output_format": "npy"}
LIGHTGCN = {**BRIEF, "model": "lightgcn"}


@dataclass(frozen=True)
class Job:
    shop: Shop
    shape: tuple[int, int, int] | None
    """Graph servers, parameter servers and workers, or None for one process."""
    settings: dict[str, Any] = field(default_factory=dict)
    features: tuple[int, int] = (0, 0)
    """Each item's slot values and dense features."""


# The calculator's allowances were fitted on other jobs than these.
DENSE, SPARSE = Shop.of(6_000_000, 50_000), Shop.of(2_000_000, 500_000)
WEIGHTED, SMALL = Shop.of(3_000_000, 150_000, weighted=True), Shop.of(200_000, 60_000)
JOBS = {
    "dense": Job(DENSE, (2, 1, 2), {"model": "metapath2vec", "walk_times": 4, "embed_size": 48}),
    "sparse": Job(SPARSE, (1, 2, 1), {"model": "metapath2vec", **SHORT}),
    "weighted": Job(WEIGHTED, (1, 1, 2), {"model": "deepwalk", "embed_size": 128, **SHORT}),
    "node2vec": Job(WEIGHTED, (3, 1, 1), {"model": "node2vec", "q": 0.5, **SHORT}),
    "alone": Job(SPARSE, None, {"model": "deepwalk", "embed_size": 32, **SHORT}),
    "sampled": Job(SMALL, (2, 1, 1), {**LIGHTGCN, "propagation": "sampled"}),
    "bpr": Job(SMALL, (1, 2, 1), {**LIGHTGCN, "loss": "bpr", "embed_size": 96}),
    "lightgcn": Job(SPARSE, None, LIGHTGCN),
    "als": Job(DENSE, (1, 1, 2), {**BRIEF, "model": "als"}),
    "gat": Job(SMALL, (1, 1, 1), {**BRIEF, "model": "gat"}),
    "gatne": Job(SMALL, None, {**BRIEF, "model": "gatne"}),
    "features": Job(SMALL, (2, 1, 1), {**BRIEF, "model": "graphsage"}, features=(40, 100)),
}


def write_features(job: Job, path: Path) -> dict[str, Any]:
    """Gives the config keys that read them."""
    if not any(job.features):
        return {}
    rng, (slots, dense) = np.random.default_rng(0), job.features
    with path.open("w") as file:
        for item in id_of(np.arange(job.shop.items, dtype=np.uint64)):
            tags = ",".join(f"tag:{tag}" for tag in rng.integers(job.shop.items, size=slots))
            numbers = " ".join(map(str, rng.integers(100, size=dense)))
            file.write(f"item\t{item}\ts {tags}\tf {numbers}\n")
    return {"ntype2files": {"item": str(path)}, "slots": ["tag"], "dense_features": True}


def compare(job: Job, edges: Path, folder: Path) -> dict[str, tuple[int, int]]:
    """Each role's estimate, and the peak of its largest process."""
    settings = job.settings | write_features(job, folder / "items.tsv")
    conf = write_config(folder, etype2files={"user2item": str(edges)}, **settings)
    flags = ["--conf", conf, "--json", *(cluster(*job.shape) if job.shape else [])]
    said = timed(shardwalk("estimate", *flags), folder).result
    used = timed(shardwalk("run", *flags), folder).result
    if not job.shape:
        return {"one_process": (said["one_process_bytes"], used["run"]["peak_bytes"])}
    measured = {
        "graph_server": used["graph_servers"],
        "param_server": used["param_servers"],
        "worker": [worker["tally"]["usage"] for worker in used["workers"]],
        "infer": [used["run"]],
    }
    return {
        role: (said[role]["peak_bytes"], max(one["peak_bytes"] for one in usages))
        for role, usages in measured.items()
        if usages
    }


@click.command(help=__doc__)
@click.argument("names", type=click.Choice(list(JOBS)), nargs=-1)
def main(names: tuple[str, ...]) -> None:
    roles = ("graph_server", "param_server", "worker", "infer", "one_process")
    print_machine()
    print_header("Job", *roles)
    with tempfile.TemporaryDirectory() as name:
        files: dict[Shop, Path] = {}
        for job_name in names or JOBS:
            job = JOBS[job_name]
            if job.shop not in files:
                files[job.shop] = job.shop.write(Path(name, f"edges-{len(files)}.tsv"))
            cells = {
                role: f"{used / MIB:.0f} ({said / used - 1:+.0%})"
                for role, (said, used) in compare(job, files[job.shop], Path(name)).items()
            }
            print_row(job_name, *(cells.get(role, "") for role in roles))
    print("\nMeasured MiB, and the estimate's error.")


if __name__ == "__main__":
    main()
