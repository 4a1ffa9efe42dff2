"""What metapath2vec gains from a second host, and what it pays for many workers."""

import os
import statistics
import tempfile
from pathlib import Path

import click
from datasets import dataset
from generator import Shop
from hosts import CORES, run_on_two_hosts
from measure import (
    cluster,
    print_header,
    print_machine,
    print_ratio,
    print_row,
    run_job,
    shardwalk,
    spread,
    timed,
)

SETTINGS = {"model": "metapath2vec", "walk_times": 10, "walk_len": 24, "win_size": 5, "threads": 1}


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--rounds", default=3)
def hosts(rounds: int) -> None:
    """One core against two one-core hosts on 1 Gbit/s. It needs root, and iproute2."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        edges = Shop.of(10_000_000, 1_000_000).write(folder / "edges.tsv")
        settings = {**SETTINGS, "etype2files": {"user2item": str(edges)}}
        alone, shared = [], []
        for _ in range(rounds):
            alone.append(run_job(folder, prefix=["taskset", "-c", CORES[0]], **settings))
            shared.append(run_on_two_hosts(folder, "1gbit", settings))
    print_machine()
    print_header("Way", "Seconds", "Bytes a pair")
    for way, runs in (("One process, one core", alone), ("Two hosts, 1 Gbit/s", shared)):
        traffic = runs[0].result["wire_bytes"] / runs[0].result["pairs"]
        print_row(way, spread([run.seconds for run in runs], 0), f"{traffic:.1f}")
    ratios = [a.seconds / b.seconds for a, b in zip(alone, shared, strict=True)]
    print_ratio("Two hosts against one", statistics.median(ratios))


@main.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--epochs", default=1)
@click.option("--workers", "counts", multiple=True, default=[4, 16])
def workers(data: Path, epochs: int, counts: tuple[int, ...]) -> None:
    """Gowalla in one process, and with more workers beside two servers of each kind."""
    print_machine()
    print_header("Workers", "Pairs", "Bytes a pair", "CPU seconds", "Of one process's", "Recall@20")
    keys, alone = dataset(data, "gowalla"), None
    scoring = [f"--set=eval.{key}={value}" for key, value in keys.pop("eval").items()]
    for count in (0, *counts):
        with tempfile.TemporaryDirectory() as name:
            flags, before = cluster(2, 2, count) if count else [], _children_seconds()
            run = run_job(Path(name), *flags, model="metapath2vec", epochs=epochs, **keys).result
            seconds = _children_seconds() - before
            scores = timed(shardwalk("eval", "--conf", "job.yaml", "--json", *scoring), Path(name))
        alone = alone or seconds
        print_row(
            count or "one process",
            f"{run['pairs'] / 1e6:.0f}M",
            f"{run['wire_bytes'] / run['pairs']:.1f}",
            f"{seconds:.1f}",
            f"{seconds / alone:.2f}",
            f"{scores.result['recall']:.4f}",
        )


def _children_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


if __name__ == "__main__":
    main()
