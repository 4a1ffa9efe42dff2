"""Sampled GraphSAGE on Gowalla against PyTorch Geometric, at equal loss, batch and fan-out."""

import tempfile
from pathlib import Path

import click
from datasets import dataset
from measure import PEERS, print_header, print_machine, print_ratio, print_row, run_job, timed

FAN_OUT, TEMPERATURE, RATE, THREADS = 10, 0.1, 0.02, 2


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--peer_python", required=True, help="A Python with torch_geometric and pyg-lib.")
@click.option("--epochs", default=3)
@click.option("--batch", default=8192)
def main(data: Path, peer_python: str, epochs: int, batch: int) -> None:
    files = dataset(data, "gowalla")
    alike = {
        "epochs": epochs,
        "batch_size": batch,
        "sample_num_list": [FAN_OUT],
        "threads": THREADS,
        "temperature": TEMPERATURE,
        "lr": RATE,
    }
    with tempfile.TemporaryDirectory() as name:
        ours = run_job(Path(name), **files, **alike, model="graphsage").result
        words = [
            files["etype2files"]["user2item"],
            files["eval"]["test"],
            epochs,
            batch,
            FAN_OUT,
            THREADS,
            TEMPERATURE,
            RATE,
        ]
        theirs = timed([peer_python, PEERS / "pyg_graphsage.py", *words], Path(name)).result
    seconds = sum(
        value for key, value in ours["workers"][0]["tally"].items() if key.endswith("_seconds")
    )
    print_machine()
    print_header("System", "Seconds of training", "Recall@20")
    print_row("Shardwalk, with its validation", f"{seconds:.1f}", f"{ours['eval']['recall']:.4f}")
    print_row("PyTorch Geometric", f"{theirs['seconds']:.1f}", f"{theirs['recall']:.4f}")
    print_ratio("GraphSAGE against PyTorch Geometric", theirs["seconds"] / seconds)


if __name__ == "__main__":
    main()
