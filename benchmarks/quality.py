"""Quality and time on the public data sets. Settings are the defaults unless a row names some."""

import itertools
import tempfile
from pathlib import Path
from typing import Any

import click
from datasets import RACE, dataset, with_cora_labels, with_features
from measure import cluster, print_header, print_machine, print_row, run_job
from scoring import amazon_auc, blogcatalog_micro_f1, cora_accuracy, read_vectors

_MODELS = ("lightgcn", "graphsage", "gat", "gin", "gatne", "decoupled_gcn")
JOBS: dict[str, tuple[str, dict[str, Any]]] = {
    "blogcatalog-deepwalk": ("blogcatalog", {"model": "deepwalk"}),
    "blogcatalog-race": ("blogcatalog", RACE),
    "blogcatalog-80x40": ("blogcatalog", RACE | {"walk_times": 80, "walk_len": 40}),
    "blogcatalog-node2vec": ("blogcatalog", {"model": "node2vec", "p": 0.25, "q": 0.25}),
    "cora-deepwalk": ("cora", {"model": "deepwalk"}),
    **{f"cora-words-{model}": ("cora", {"model": model}) for model in ("deepwalk", *_MODELS)},
    **{
        f"cora-words-labels-{model}": ("cora", {"model": model})
        for model in ("decoupled_gcn", "decoupled_gat")
    },
    **{f"amazon-{model}": ("gatne-amazon", {"model": model}) for model in ("deepwalk", *_MODELS)},
    **{
        f"movietweetings-{model}": ("movietweetings", {"model": model})
        for model in ("metapath2vec", *_MODELS)
    },
    **{
        f"{name}-{model}": (name, {"model": model})
        for name in ("gowalla", "taobao")
        for model in ("metapath2vec", "lightgcn")
    },
}


def score(data: Path, name: str, result: dict[str, Any], part: str) -> str:
    output = Path(result["embeddings"])
    if name == "blogcatalog":
        return f"Micro-F1 {blogcatalog_micro_f1(data, read_vectors(output / 'user.tsv')):.4f}"
    if name == "cora":
        return f"accuracy {cora_accuracy(data, output, part):.4f}"
    if name == "gatne-amazon":
        return f"ROC-AUC {amazon_auc(data, output, part):.4f}"
    scores = result["eval"]
    return (
        f"Recall@{scores['k']} {scores['recall']:.4f}, NDCG {scores['ndcg']:.4f}, hit rate "
        f"{scores['hit_rate']:.4f}"
    )


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("jobs", nargs=-1, type=click.Choice(list(JOBS)))
@click.option("--workers", multiple=True, default=[0], help="On 2 + 2 servers. 0 is one process.")
@click.option("--set", "overrides", multiple=True, help="KEY=VALUE, for trying a setting.")
@click.option("--validation", is_flag=True, help="Leave the test data alone, as tuning must.")
def main(
    data: Path,
    jobs: tuple[str, ...],
    workers: tuple[int, ...],
    overrides: tuple[str, ...],
    validation: bool,
) -> None:
    print_machine()
    print_header("Job", "Workers", "Score", "Seconds")
    for job, count in itertools.product(jobs or JOBS, workers):
        name, settings = JOBS[job]
        with tempfile.TemporaryDirectory() as scratch:
            folder, keys = Path(scratch), dataset(data, name)
            keys |= with_features(data, name, folder) if "words" in job else {}
            keys |= with_cora_labels(data, folder) if "labels" in job else {}
            if validation and "eval" in keys:
                keys["eval"] |= {"test": None, "hold_out": 0.12}
            flags = [
                *(cluster(2, 2, count) if count else []),
                *(f"--set={one}" for one in overrides),
            ]
            run = run_job(folder, *flags, **keys, **settings)
            found = score(data, name, run.result, "valid" if validation else "test")
            print_row(job, count or "one process", found, f"{run.seconds:.0f}")


if __name__ == "__main__":
    main()
