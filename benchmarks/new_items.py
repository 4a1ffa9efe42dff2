"""Ranks items that have no edge from a catalogue, against implicit's ALS with a ridge on TF-IDF.

A random 15% of the items with five or more edges lose all of them. Each user then ranks the new
items alone, for their lost edges, and the old items alone, for the test edges. Exposure is the new
items' share of top-20 lists over all items, divided by their share of the edges. It needs pandas,
implicit and scikit-learn.
"""

import tempfile
from pathlib import Path

import click
import numpy as np
import pandas as pd
from implicit.als import AlternatingLeastSquares
from measure import print_header, print_machine, print_row, run_job
from scipy.sparse import csr_matrix
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from threadpoolctl import threadpool_limits

import shardwalk

K = 20


def movielens(data: Path) -> tuple[pd.DataFrame, pd.DataFrame, pd.Series]:
    """Return the edges, the catalogue with its ids first, and the peer's text for each row."""
    edges = pd.read_csv(data / "movielens-small/ratings.csv.gz", dtype=str).drop(columns="rating")
    table = pd.read_csv(data / "movielens-small/movies.csv.gz", dtype=str)
    return edges.set_axis(["user", "item", "time"], axis=1), table, table.title + " " + table.genres


def online_retail(data: Path) -> tuple[pd.DataFrame, pd.DataFrame, pd.Series]:
    sales = pd.read_csv(data / "online-retail/events.csv.xz", dtype={"StockCode": str})
    sales = sales[sales.CustomerID.notna() & (sales.Quantity > 0)]
    edges = pd.DataFrame(
        {"user": sales.CustomerID.astype(int).astype(str), "item": sales.StockCode}
    )
    table = sales.groupby("StockCode").agg({"Description": "last", "UnitPrice": "median"})
    bands = pd.qcut(table.UnitPrice, 10, labels=False, duplicates="drop").astype(str)
    edges = edges.assign(time=sales.InvoiceDate).drop_duplicates(["user", "item"], keep="last")
    return edges, table.reset_index(), table.Description + " price" + bands


def matrix(edges: pd.DataFrame, users: pd.Index, items: pd.Index) -> csr_matrix:
    rows, columns = users.get_indexer(edges.user), items.get_indexer(edges.item)
    known = (rows >= 0) & (columns >= 0)
    ones = np.ones(known.sum(), np.float32)
    return csr_matrix((ones, (rows[known], columns[known])), (len(users), len(items)))


def best(scores: np.ndarray) -> np.ndarray:
    return np.argpartition(-scores, K, axis=1)[:, :K]


def recall(scores: np.ndarray, wanted: csr_matrix) -> float:
    counts = np.diff(wanted.indptr)
    hits = np.take_along_axis(wanted.toarray(), best(scores), axis=1).sum(axis=1)
    return float(np.mean(hits[counts > 0] / counts[counts > 0]))


def peer_scores(
    old: pd.DataFrame, users: pd.Index, items: pd.Index, texts: pd.Series
) -> np.ndarray:
    edges = matrix(old, users, items)
    trained, words = np.unique(edges.indices), TfidfVectorizer().fit_transform(texts)
    with threadpool_limits(1, "blas"):
        als = AlternatingLeastSquares(64, regularization=30, alpha=5, random_state=0)
        als.fit(edges[:, trained], show_progress=False)
    vectors = Ridge(3).fit(words[trained], als.item_factors).predict(words)
    vectors[trained] = als.item_factors
    return als.user_factors @ vectors.T


def our_scores(folder: Path, users: pd.Index, items: pd.Index) -> np.ndarray:
    vectors = shardwalk.load(folder / "embeddings/job")
    places = pd.Index(vectors.ids("item")).get_indexer(items)
    scores = vectors.vectors("user", users) @ vectors.vectors("item")[places].T
    return np.where(places >= 0, scores, -np.inf)


def one_split(data: Path, name: str, model: str, seed: int, times: bool) -> dict[str, list[float]]:
    edges, table, texts = (movielens if name == "movielens-small" else online_retail)(data)
    counts = edges.item.value_counts()
    eligible = sorted(counts[counts >= 5].index)
    new = np.random.default_rng(seed).permutation(eligible)[: int(0.15 * len(eligible))]
    old, hidden = edges[~edges.item.isin(new)], edges[edges.item.isin(new)]
    users, items = pd.Index(old.user.unique()), pd.Index(table.iloc[:, 0])
    test = pd.read_csv(data / name / "test.tsv.gz", sep="\t", names=["user", "item"], dtype=str)
    seen, is_new, is_old = matrix(old, users, items), items.isin(new), items.isin(old.item)

    def figures(scores: np.ndarray, seconds: float) -> list[float]:
        scores[seen.nonzero()] = -np.inf
        among_new = recall(scores[:, is_new], matrix(hidden, users, items[is_new]))
        among_old = recall(scores[:, is_old], matrix(test, users, items[is_old]))
        share = is_new[best(scores)].mean() / (len(hidden) / len(edges))
        return [
            among_new if np.isfinite(scores[:, is_new]).all() else np.nan,
            among_old,
            share,
            seconds,
        ]

    found = {"implicit's ALS and a ridge": figures(peer_scores(old, users, items, texts), np.nan)}
    for label, features in ((model, {}), (f"{model} with features", {"item": "items.csv"})):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            (old if times else old.drop(columns="time")).to_csv(folder / "edges.csv", index=False)
            table.to_csv(folder / "items.csv", index=False)
            settings = {"etype2files": {"user2item": "edges.csv"}, "output_format": "npy"}
            run = run_job(folder, model=model, features=features, **settings)
            found[label] = figures(our_scores(folder, users, items), run.seconds)
    return found


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--model", default="auto")
@click.option("--seed", "seeds", multiple=True, default=(0, 10, 20), help="Chooses the new items.")
@click.option("--times", is_flag=True, help="Give Shardwalk the edges' times too.")
def main(data: Path, model: str, times: bool, seeds: tuple[int, ...]) -> None:
    print_machine()
    print_header("Log", "System", "Recall, new", "Recall, old", "Exposure", "Seconds")
    for name in ("movielens-small", "online-retail"):
        splits = [one_split(data, name, model, seed, times) for seed in seeds]
        for system in splits[0]:
            means = zip(np.mean([one[system] for one in splits], axis=0), (3, 3, 2, 1), strict=True)
            print_row(name, system, *("" if np.isnan(x) else f"{x:.{n}f}" for x, n in means))


if __name__ == "__main__":
    main()
