"""Vectors for films that training never saw, from their genres, three edges each, both, or neither.

A tenth of MovieTweetings' films are left out. Among them, a user's own should rank first. The
three users of a film that the model is told of are not scored on it.
"""

import subprocess
import tempfile
from pathlib import Path

import click
import numpy as np
from datasets import feature_lines, read_table, write_table
from measure import print_header, print_machine, print_row, run_job, shardwalk, spread
from scoring import Vectors, read_vectors

GIVEN, K = 3, 20


def ranking(
    users: Vectors, films: Vectors, new: list[str], fans: dict[str, list[str]]
) -> tuple[float, float]:
    """Each user ranks the new films: the mean AUC, and Recall@K. One with no vector scores 0."""
    blank = np.zeros_like(next(iter(users.values())))
    table = np.stack([films.get(film, blank) for film in new])
    units = table / np.maximum(np.linalg.norm(table, axis=1, keepdims=True), 1e-12)
    wanted: dict[str, list[int]] = {}
    for number, film in enumerate(new):
        for user in fans[film][GIVEN:]:
            wanted.setdefault(user, []).append(number)
    random, aucs, recalls = np.random.default_rng(0), [], []
    for user in sorted(wanted.keys() & users.keys()):
        asked = np.array([user not in fans[film][:GIVEN] for film in new])
        is_right = np.isin(np.arange(len(new)), wanted[user])[asked]
        in_order = is_right[np.lexsort((random.random(asked.sum()), -(units @ users[user])[asked]))]
        aucs.append(1 - np.cumsum(~in_order)[in_order].mean() / (~in_order).sum())
        recalls.append(in_order[:K].sum() / in_order.sum())
    return float(np.mean(aucs)), float(np.mean(recalls))


def scores(
    folder: Path, flags: list[str], new: list[str], fans: dict[str, list[str]]
) -> tuple[float, float]:
    argv = shardwalk("infer", "--conf", "job.yaml", *flags)
    subprocess.run(argv, cwd=folder, check=True, capture_output=True)
    users, films = (read_vectors(folder / f"embeddings/job/{of}.tsv") for of in ("user", "item"))
    return ranking(users, films, new, fans)


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("models", nargs=-1)
@click.option("--seed", default=0, help="Chooses the films. Tune on another than 0.")
@click.option("--draws", default=5, help="Of the three users, on which a few hits depend much.")
def main(data: Path, models: tuple[str, ...], seed: int, draws: int) -> None:
    edges, random = (
        read_table(data / "movietweetings/user2item.tsv.gz"),
        np.random.default_rng(seed),
    )
    raters: dict[str, list[str]] = {}
    for at in random.permutation(len(edges)):
        raters.setdefault(edges[at][1], []).append(edges[at][0])
    new = sorted(random.permutation(sorted(raters))[: len(raters) // 10].tolist())
    orders = [
        {film: random.permutation(raters[film]).tolist() for film in new} for _ in range(draws)
    ]
    genres = feature_lines(data, "movietweetings")
    print_machine()
    print_header("Model", "New films have", "AUC", f"Recall@{K}")
    for model in models or ("graphsage", "lightgcn", "metapath2vec"):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            old_edges, old_nodes, new_nodes = (
                write_table(folder / name, (row for row in rows if (row[1] in new) == is_new))
                for name, rows, is_new in (
                    ("old.tsv", edges, False),
                    ("nodes.tsv", genres, False),
                    ("new.tsv", genres, True),
                )
            )
            files = {"etype2files": {"user2item": old_edges}, "ntype2files": {"item": old_nodes}}
            run_job(folder, model=model, slots=["tag"], **files)
            few, known = ["--new_edges", "few.tsv"], ["--new_nodes", f"item={new_nodes}"]
            cases = {"nothing": [], "genres": known, "three edges": few, "both": few + known}
            for name, flags in cases.items():
                found = []
                for fans in orders if few[0] in flags else orders[:1]:
                    given = ([user, film] for film in new for user in fans[film][:GIVEN])
                    write_table(folder / few[1], given)
                    found.append(scores(folder, flags, new, fans))
                print_row(model, name, *(spread(one, 3) for one in zip(*found, strict=True)))


if __name__ == "__main__":
    main()
