"""Quality and time on the public data sets. Settings are the defaults unless a row names some."""

import tempfile
from pathlib import Path
from typing import Any

import click
from datasets import RACE, dataset
from measure import cluster, print_header, print_machine, print_row, run_job
from scoring import amazon_auc, blogcatalog_micro_f1, cora_accuracy, read_vectors

JOBS: dict[str, tuple[str, dict[str, Any]]] = {
    "blogcatalog-deepwalk": ("blogcatalog", {"model": "deepwalk"}),
    "blogcatalog-race": ("blogcatalog", RACE),
    "blogcatalog-80x40": ("blogcatalog", RACE | {"walk_times": 80, "walk_len": 40}),
    "blogcatalog-node2vec": ("blogcatalog", {"model": "node2vec", "p": 0.25, "q": 0.25}),
    "cora-deepwalk": ("cora", {"model": "deepwalk"}),
    "amazon-deepwalk": ("gatne-amazon", {"model": "deepwalk"}),
    "gowalla-metapath2vec": ("gowalla", {"model": "metapath2vec"}),
    "movietweetings-metapath2vec": ("movietweetings", {"model": "metapath2vec"}),
    "taobao-metapath2vec": ("taobao", {"model": "metapath2vec"}),
    "gowalla-lightgcn": ("gowalla", {"model": "lightgcn"}),
    "movietweetings-lightgcn": ("movietweetings", {"model": "lightgcn"}),
    "taobao-lightgcn": ("taobao", {"model": "lightgcn"}),
}
_LABELLED = {
    "blogcatalog": ("Micro-F1", "user", blogcatalog_micro_f1),
    "cora": ("accuracy", "paper", cora_accuracy),
    "gatne-amazon": ("ROC-AUC", "item", amazon_auc),
}


def score(data: Path, name: str, result: dict[str, Any]) -> str:
    if name in _LABELLED:
        metric, node_type, scorer = _LABELLED[name]
        vectors = read_vectors(Path(result["embeddings"], f"{node_type}.tsv"))
        return f"{metric} {scorer(data, vectors):.4f}"
    scores = result["eval"]
    return f"Recall@{scores['k']} {scores['recall']:.4f}, NDCG {scores['ndcg']:.4f}"


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("jobs", nargs=-1, type=click.Choice(list(JOBS)))
@click.option("--workers", multiple=True, default=[0], help="On 2 + 2 servers. 0 is one process.")
def main(data: Path, jobs: tuple[str, ...], workers: tuple[int, ...]) -> None:
    print_machine()
    print_header("Job", "Workers", "Score", "Seconds")
    for job in jobs or JOBS:
        name, settings = JOBS[job]
        for count in workers:
            with tempfile.TemporaryDirectory() as folder:
                flags = cluster(2, 2, count) if count else []
                run = run_job(Path(folder), *flags, **dataset(data, name), **settings)
                print_row(
                    job, count or "one process", score(data, name, run.result), f"{run.seconds:.0f}"
                )


if __name__ == "__main__":
    main()
