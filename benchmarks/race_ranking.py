"""The ranking models against implicit's ALS and EASE, on plain pairs and on logs as they come."""

import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
from measure import (
    PEERS,
    print_header,
    print_machine,
    print_ratio,
    print_row,
    run_job,
    spread,
    timed,
    write_config,
)
from numpy.typing import NDArray
from scipy.sparse import csr_matrix
from scoring import read_vectors

K, EASE_RIDGE, MAX_EASE_SIDE = 20, 250, 10_000
Scorer = Callable[[NDArray[np.intp]], NDArray[Any]]
"""Gives some users' scores for every item."""


@dataclass(frozen=True)
class Source:
    """A data set's main file, and the keys of each job that takes it as it is."""

    file: str
    jobs: dict[str, dict[str, Any]] = field(default_factory=dict)


_TAGS = {"user2user": "user_friends.dat.gz", "item2tag": "artist_tags.dat.gz"}
_RETAIL = {"columns": ["CustomerID", "StockCode"], "where": {"user2item": "Quantity>0"}}
SOURCES = {
    "online-retail": Source("events.csv.xz", {"times": _RETAIL}),
    "movielens-small": Source("ratings.csv.gz", {"ratings and times": {}}),
    "lastfm": Source(
        "user_artists.dat.gz", {"counts": {}, "counts, friends and tags": {"etype2files": _TAGS}}
    ),
    "movietweetings": Source("user2item.tsv.gz"),
    "gowalla": Source("user2item.tsv.gz"),
}


class Log:
    """One data set's distinct pairs and its test pairs. Every system is scored by `recall`."""

    def __init__(self, folder: Path) -> None:
        path = folder / SOURCES[folder.name].file
        if folder.name == "online-retail":
            sales = pd.read_csv(path).query("CustomerID > 0 and Quantity > 0")
            pairs = pd.concat([sales.CustomerID.astype(int), sales.StockCode], axis=1)
        else:
            has_header, separator = ".tsv" not in path.name, "," if ".csv" in path.name else "\t"
            pairs = pd.read_csv(path, sep=separator, header=0 if has_header else None).iloc[:, :2]
        self.pairs = pairs.astype(str).set_axis(["user", "item"], axis=1).drop_duplicates()
        self.users, self.items = (pd.Index(self.pairs[end].unique()) for end in ("user", "item"))
        test = pd.read_csv(folder / "test.tsv.gz", sep="\t", names=["user", "item"], dtype=str)
        self.seen, self.held = self._matrix(self.pairs), self._matrix(test)
        self.held_counts = test.user.value_counts().reindex(self.users, fill_value=0).to_numpy()

    def _matrix(self, pairs: pd.DataFrame) -> csr_matrix:
        users, items = self.users.get_indexer(pairs.user), self.items.get_indexer(pairs.item)
        known = (users >= 0) & (items >= 0)
        shape = len(self.users), len(self.items)
        return csr_matrix((np.ones(known.sum(), np.float32), (users[known], items[known])), shape)

    def recall(self, scorer: Scorer) -> float:
        queries, hits = np.flatnonzero(self.held_counts), []
        for rows in np.array_split(queries, 1 + len(queries) // 200):
            scores = scorer(rows)
            scores[self.seen[rows].nonzero()] = -np.inf
            best = np.argpartition(scores, -K, axis=1)[:, -K:]
            hits.append(np.take_along_axis(self.held[rows].toarray(), best, 1).sum(axis=1))
        return float(np.mean(np.concatenate(hits) / self.held_counts[queries]))

    def recall_of(self, users: dict[str, Any], items: dict[str, Any]) -> float:
        left = np.stack([users[name] for name in self.users])
        right = np.stack([items[name] for name in self.items])
        return self.recall(lambda rows: left[rows] @ right.T)


def ease(seen: csr_matrix) -> Scorer:
    """With fewer users than items, Woodbury's identity gives the same scores more cheaply."""
    if seen.shape[1] <= seen.shape[0]:
        inverse = np.linalg.inv((seen.T @ seen).toarray() + EASE_RIDGE * np.eye(seen.shape[1]))
        return lambda rows: seen[rows] @ inverse / -inverse.diagonal()
    inverse = np.linalg.inv((seen @ seen.T).toarray() + EASE_RIDGE * np.eye(seen.shape[0]))
    solved = (seen.T @ inverse).T
    diagonal = 1 - np.asarray(seen.multiply(solved).sum(axis=0)).ravel()
    return lambda rows: -solved[rows] / diagonal


def peer_table(folder: Path, name: str) -> dict[str, Any]:
    ids = (folder / f"{name}.txt").read_text().splitlines()
    return dict(zip(ids, np.load(folder / f"{name}.npy"), strict=True))


def ours(log: Log, folder: Path, python: str | None = None, **keys: Any) -> Callable[[], float]:
    """Run one whole command, and return a function that scores its output."""
    if python:
        conf = write_config(folder, **keys)
        timed([python, "-m", "shardwalk", "run", "--conf", conf, "--json"], folder)
    else:
        run_job(folder, **keys)
    output = folder / "embeddings/job"
    return lambda: log.recall_of(*(read_vectors(output / f"{end}.tsv") for end in ("user", "item")))


def spoiled(log: Log, folder: Path) -> dict[str, Any]:
    """One pair in 100 weighs up to 10^9, and a second relation has as many pairs at random."""
    rng, count = np.random.default_rng(0), len(log.pairs)
    weights = np.where(rng.random(count) < 0.01, 10.0 ** rng.integers(3, 10, count), 1)
    noise = {"user": rng.choice(log.users, count), "item": rng.choice(log.items, count)}
    tables = {"user2item": log.pairs.assign(weight=weights), "user2noise2item": pd.DataFrame(noise)}
    for name, table in tables.items():
        table.to_csv(folder / f"{name}.csv", index=False)
    files = {name: str(folder / f"{name}.csv") for name in tables}
    return {"etype2files": files, "target": "user2item"}


def race(
    data: Path, scratch: Path, peer_python: str, rounds: int, old_python: str | None
) -> dict[str, tuple[float, list[float]]]:
    """Return each system's recall and seconds. The systems take turns."""
    log, source, pairs = Log(data), SOURCES[data.name], scratch / "pairs.tsv"
    log.pairs.to_csv(pairs, sep="\t", header=False, index=False)
    plain: dict[str, Any] = {"etype2files": {"user2item": str(pairs)}}
    jobs = {f"`{model}`": plain | {"model": model} for model in ("als", "lightgcn", "auto")}
    for name, keys in source.jobs.items():
        files = {"user2item": source.file} | keys.get("etype2files", {})
        files = {relation: str(data / file) for relation, file in files.items()}
        jobs[f"`auto`, with {name}"] = keys | {"etype2files": files, "target": "user2item"}
    if source.jobs:
        jobs["`auto`, with wild weights and noise"] = spoiled(log, scratch)
    if old_python and data.name == "gowalla":
        jobs["`lightgcn` in torch"] = plain | {"model": "lightgcn", "python": old_python}

    results: dict[str, tuple[float, list[float]]] = {}
    for turn in range(rounds):
        peer = timed([peer_python, PEERS / "implicit_als.py", pairs, scratch, 2], scratch)
        if not turn:
            recall = log.recall_of(*(peer_table(scratch, end) for end in ("user", "item")))
            results |= {"implicit": (recall, []), "implicit, its fit alone": (recall, [])}
        results["implicit"][1].append(peer.seconds)
        results["implicit, its fit alone"][1].append(peer.result["seconds"])
        for name, keys in jobs.items():
            if turn and "python" in keys:
                continue
            with tempfile.TemporaryDirectory() as folder:
                started = time.perf_counter()
                score = ours(log, Path(folder), threads=2, **keys)
                seconds = time.perf_counter() - started
                results[name] = results.get(name) or (score(), [])
                results[name][1].append(seconds)
    if min(log.seen.shape) <= MAX_EASE_SIDE:
        results["EASE"] = log.recall(ease(log.seen)), []
    return results


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(list(SOURCES)))
@click.option("--peer_python", required=True, help="A Python that has implicit and pandas.")
@click.option("--old_python", help="A Python with a Shardwalk whose LightGCN is in torch.")
@click.option("--rounds", default=3)
def main(
    data: Path, names: tuple[str, ...], peer_python: str, old_python: str | None, rounds: int
) -> None:
    print_machine()
    print_header("Data set", "System", f"Recall@{K}", "Of the better peer's", "Seconds")
    medians = {}
    for name in names or SOURCES:
        with tempfile.TemporaryDirectory() as scratch:
            results = race(data / name, Path(scratch), peer_python, rounds, old_python)
        peers = max(results[peer][0] for peer in ("implicit", "EASE") if peer in results)
        for system, (recall, seconds) in results.items():
            print_row(
                name,
                system,
                f"{recall:.4f}",
                f"{recall / peers:.0%}",
                (seconds and spread(seconds)) or "",
            )
            medians[name, system] = statistics.median(seconds or [0])
    for label, slower, faster in (
        ("ALS against implicit's fit alone", "implicit, its fit alone", "`als`"),
        ("Native LightGCN against torch", "`lightgcn` in torch", "`lightgcn`"),
    ):
        if ("gowalla", slower) in medians:
            print_ratio(label, medians["gowalla", slower] / medians["gowalla", faster])


if __name__ == "__main__":
    main()
