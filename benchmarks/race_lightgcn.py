"""LightGCN on Gowalla: our whole command against PyTorch Geometric with the paper's settings."""

import tempfile
from pathlib import Path

import click
from datasets import dataset
from measure import PEERS, print_header, print_machine, print_ratio, print_row, run_job, timed

PUBLISHED_RECALL, PUBLISHED_EPOCHS, EDGES, PAPER_BATCH = 0.1824, 879, 810_128, 2048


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
        ours = run_job(folder, **settings)
        script = PEERS / "pyg_lightgcn.py"
        theirs = timed([peer_python, script, *files, PUBLISHED_RECALL, cap, threads], folder).result
        alike = run_job(folder, **settings, **paper)

    our_step = alike.result["workers"][0]["tally"]["arithmetic_seconds"] * PAPER_BATCH
    our_step /= alike.result["pairs"]
    their_step = theirs["seconds"] / theirs["steps"]
    print_machine()
    print_header("System", "Seconds", "Recall@20", "Milliseconds a step")
    print_row(
        "Shardwalk, defaults", f"{ours.seconds:.0f}", f"{ours.result['eval']['recall']:.4f}", ""
    )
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
    needed, capped = theirs["seconds"], theirs["recall"] < PUBLISHED_RECALL
    if capped:
        needed = their_step * PUBLISHED_EPOCHS * EDGES / PAPER_BATCH
        print(
            f"\nThe peer was capped. The paper's {PUBLISHED_EPOCHS} epochs project to "
            f"{needed / 3600:.0f} hours at its speed."
        )
    gain, by_code = needed / ours.seconds, their_step / our_step
    print_ratio(f"LightGCN against PyTorch Geometric{', projected' * capped}", gain)
    print(
        f"\nA factor of {by_code:.1f} is the code, "
        f"and {gain / by_code:.0f} the loss and its large batches."
    )


if __name__ == "__main__":
    main()
