"""LightGCN on Gowalla: Shardwalk against PyTorch Geometric, both with the paper's settings."""

import tempfile
from pathlib import Path

import click
from datasets import dataset
from measure import PEERS, print_header, print_machine, print_ratio, print_row, run_job, timed

PUBLISHED_RECALL, PAPER_BATCH = 0.1824, 2048


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--peer_python", required=True, help="A Python that has torch_geometric.")
@click.option("--cap", default=600, help="Seconds for each run with the paper's settings.")
@click.option("--threads", default=2)
def main(data: Path, peer_python: str, cap: int, threads: int) -> None:
    settings = {**dataset(data, "gowalla"), "model": "lightgcn", "threads": threads}
    files = [settings["etype2files"]["user2item"], settings["eval"]["test"]]
    paper = {"loss": "bpr", "batch_size": PAPER_BATCH, "lr": 0.001, "max_time": cap}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        script = PEERS / "pyg_lightgcn.py"
        theirs = timed([peer_python, script, *files, PUBLISHED_RECALL, cap, threads], folder).result
        alike = run_job(folder, **settings, **paper)

    our_step = alike.result["workers"][0]["tally"]["arithmetic_seconds"] * PAPER_BATCH
    our_step /= alike.result["pairs"]
    their_step = theirs["seconds"] / theirs["steps"]
    print_machine()
    print_header("System", "Seconds", "Recall@20", "Milliseconds a step")
    for system, seconds, recall, step in (
        (
            "Shardwalk, the paper's settings",
            alike.seconds,
            alike.result["eval"]["recall"],
            our_step,
        ),
        ("PyTorch Geometric", theirs["seconds"], theirs["recall"], their_step),
    ):
        print_row(system, f"{seconds:.0f}", f"{recall:.4f}", f"{1000 * step:.0f}")
    print_ratio("A step of LightGCN against PyTorch Geometric", their_step / our_step)


if __name__ == "__main__":
    main()
