"""`eval` against plain metrics on the public data, and what `recommend` costs."""

import sys
import tempfile
from pathlib import Path

import click
import plain_metrics as plain
from datasets import dataset, read_table
from generator import Shop
from measure import print_header, print_machine, print_row, run_job, shardwalk, timed
from scoring import read_vectors

SHORT = {"model": "metapath2vec", "walk_times": 10}
FIGURES = ("recall", "ndcg", "hit_rate", "coverage")


def lists_row(name: str, folder: Path, nodes: dict[str, int]) -> tuple[object, ...]:
    argv = shardwalk("recommend", "--conf", "job.yaml", "--output", "top.tsv", "--json")
    run = timed([sys.executable, Path(__file__).with_name("with_peak.py"), *argv], folder)
    recall = run.result["index_recall"]
    search = "exact" if recall is None else f"FAISS, recall {recall:.3f}"
    return (
        name,
        f"{nodes['user']:,}",
        f"{nodes['item']:,}",
        search,
        f"{run.seconds:.1f}",
        run.result["peak_bytes"] >> 20,
    )


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
def main(data: Path) -> None:
    print_machine()
    print_header("Data set", "Scored by", *FIGURES)
    lists = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name in ("movietweetings", "gowalla"):
            result = run_job(folder, **dataset(data, name), **SHORT).result
            users, items = (
                read_vectors(folder / f"embeddings/job/{of}.tsv") for of in ("user", "item")
            )
            seen, answers = (
                plain.lists_of(row[:2] for row in read_table(data / name / f"{part}.tsv.gz"))
                for part in ("user2item", "test")
            )
            expected = plain.metrics(
                plain.by_vectors(users, items, seen, 20), answers, 20, len(items)
            )
            for scorer, scores in (("`eval`", result["eval"]), ("plain code", expected)):
                print_row(name, scorer, *(f"{scores[figure]:.6f}" for figure in FIGURES))
        lists.append(lists_row("gowalla", folder, result["nodes"]))
        files = {
            "user2item": str(
                Shop(5_000_000, 20_000, 1_000_000, item_skew=1).write(folder / "edges.tsv")
            )
        }
        result = run_job(
            folder, etype2files=files, output_format="npy", **SHORT | {"walk_times": 1}
        ).result
        lists.append(lists_row("generated", folder, result["nodes"]))
    print()
    print_header("Top 20 for", "Users", "Items", "Search", "Seconds", "Peak MiB")
    for row in lists:
        print_row(*row)


if __name__ == "__main__":
    main()
