"""The whole default `lightgcn` command against the fit of implicit's ALS, on generated logs."""

import shutil
import tempfile
from pathlib import Path

import click
import numpy as np
from generator import Shop
from measure import PEERS, print_header, print_machine, print_ratio, print_row, run_job, timed
from planted import K, PlantedLog

from shardwalk.units import parse_count, size_text

EDGES_PER_NODE = {"sparse": 10, "dense": 200}
THREADS = 2


def race(shop: Shop, name: str, models: list[str], peer_python: str, folder: Path) -> float:
    """Print each system's row, and return the peer's time over that of the first model."""
    log, seconds = PlantedLog(shop, folder / "edges.tsv"), []
    for model in models:
        files = {"user2item": str(folder / "edges.tsv")}
        (job := folder / model).mkdir()
        ours = run_job(job, model=model, etype2files=files, threads=THREADS)
        users, items = log.tables(job / "embeddings/job")
        recall, peak = log.recall(users[log.queries], items), ours.result["run"]["peak_bytes"]
        print_row(name, f"`{model}`", f"{ours.seconds:.1f}", f"{recall:.4f}", size_text(peak))
        seconds.append(ours.seconds)
        shutil.rmtree(job)
    np.save(folder / "pairs.npy", log.pairs())
    words = [PEERS / "implicit_defaults.py", "pairs.npy", ".", THREADS, shop.users, shop.items]
    fit = timed([peer_python, *words], folder).result["seconds"]
    users, items = (np.load(folder / f"{end}.npy", "r") for end in ("user", "item"))
    recall = log.recall(users[log.queries], items)
    print_row(name, "implicit, its fit alone", f"{fit:.1f}", f"{recall:.4f}", "")
    print_row(name, "The generator's own rule", "", f"{log.best_recall():.4f}", "")
    return float(fit / seconds[0])


@click.command(help=__doc__)
@click.argument("logs", nargs=-1)
@click.option("--peer_python", required=True, help="A Python that has implicit.")
@click.option("--model", "models", multiple=True, default=["lightgcn"])
@click.option("--communities", default=Shop.communities)
def main(logs: tuple[str, ...], peer_python: str, models: list[str], communities: int) -> None:
    print_machine()
    print_header("Log", "System", "Seconds", f"Recall@{K}", "Peak memory")
    ratios = []
    for name in logs or ("10M-dense", "10M-sparse", "50M-dense", "50M-sparse"):
        size, shape = name.split("-")
        edges = parse_count(size)
        shop = Shop.of(edges, edges // EDGES_PER_NODE[shape], communities=communities)
        with tempfile.TemporaryDirectory() as folder:
            ratios.append(race(shop, f"{size}, {shape}", models, peer_python, Path(folder)))
    print_ratio("A whole job against implicit's fit, on the worst large log", min(ratios))


if __name__ == "__main__":
    main()
