"""The default model against PyTorch-BigGraph, on a data set's distinct pairs."""

import json
import os
import tempfile
import time
from pathlib import Path

import click
from measure import PEERS, print_header, print_machine, print_ratio, print_row, timed
from race_ranking import SOURCES, K, Log, ours, peer_table

# The best of six trials on a validation split of Last.fm.
SETTINGS = {
    "dimension": 64,
    "workers": 2,
    "num_epochs": 10,
    "loss_fn": "softmax",
    "comparator": "dot",
    "lr": 0.03,
    "num_batch_negs": 0,
    "num_uniform_negs": 100,
}


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.argument("names", nargs=-1, required=True, type=click.Choice(list(SOURCES)))
@click.option("--peer_python", required=True, help="A Python that has torchbiggraph.")
def main(data: Path, names: tuple[str, ...], peer_python: str) -> None:
    # The MKL in the peer's torch would otherwise leave AVX2 unused on AMD's CPUs.
    os.environ["MKL_DEBUG_CPU_TYPE"] = "5"
    print_machine()
    print_header("Data set", "System", f"Recall@{K}", "Seconds")
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            log, folder = Log(data / name), Path(scratch)
            log.pairs.to_csv(pairs := folder / "pairs.tsv", sep="\t", header=False, index=False)
            argv = [peer_python, PEERS / "biggraph.py", pairs, folder, json.dumps(SETTINGS)]
            theirs = timed(argv, folder).result["seconds"]
            recall = log.recall_of(*(peer_table(folder, end) for end in ("user", "item")))
            print_row(name, "BigGraph, its training alone", f"{recall:.4f}", f"{theirs:.1f}")
            started = time.perf_counter()
            score = ours(log, folder, threads=2, etype2files={"user2item": str(pairs)})
            seconds = time.perf_counter() - started
            print_row(name, "`auto`", f"{score():.4f}", f"{seconds:.1f}")
    print_ratio(f"The default model against BigGraph, on {name}", theirs / seconds)


if __name__ == "__main__":
    main()
