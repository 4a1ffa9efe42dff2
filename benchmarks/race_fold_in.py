"""New customers of Online Retail: `fold_in` against implicit's `recalculate_user`."""

import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
from measure import PEERS, print_header, print_machine, print_row, timed
from race_ranking import K, Log, peer_table

import shardwalk

FOLDS = 4


def padded(vectors: dict[str, Any]) -> dict[str, Any]:
    """A node with no vector scores 0."""
    return defaultdict(lambda: np.zeros(64, np.float32), vectors)


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--peer_python", required=True, help="A Python that has implicit and pandas.")
def main(data: Path, peer_python: str) -> None:
    log = Log(data / "online-retail")
    sales = pd.read_csv(data / "online-retail/events.csv.xz", parse_dates=["InvoiceDate"])
    sales = sales.query("CustomerID > 0 and Quantity > 0")
    users = sales.CustomerID.astype(int).astype(str)
    timed_log = pd.DataFrame({"user": users, "item": sales.StockCode, "time": sales.InvoiceDate})
    all_counts, recalls = log.held_counts, defaultdict(list)
    for fold in range(FOLDS):
        is_new = np.arange(len(log.users)) % FOLDS == fold
        log.held_counts = all_counts * is_new

        def split(edges: pd.DataFrame, new: pd.Index = log.users[is_new]) -> list[pd.DataFrame]:
            return [edges[~edges.user.isin(new)], edges[edges.user.isin(new)]]

        with tempfile.TemporaryDirectory() as name:
            folder, files = Path(name), ("old.tsv", "new.tsv")
            for file, part in zip(files, split(log.pairs), strict=True):
                part.to_csv(folder / file, sep="\t", header=False, index=False)
            timed([peer_python, PEERS / "implicit_als.py", files[0], folder, 2, files[1]], folder)
            ends = (padded(peer_table(folder, end)) for end in ("user", "item"))
            recalls["implicit"].append(log.recall_of(*ends))
        for system, model, edges in (
            ("`als`", "als", log.pairs),
            ("`auto`", "auto", log.pairs),
            ("`auto`, with times", "auto", timed_log),
        ):
            old, new = split(edges)
            vectors = shardwalk.fit(old, model, verbose=False).fold_in(new)
            ends = (
                padded(dict(zip(vectors.ids(end), vectors.vectors(end), strict=True)))
                for end in ("user", "item")
            )
            recalls[system].append(log.recall_of(*ends))
    print_machine()
    print_header("System", f"Recall@{K} of new customers")
    for system, found in recalls.items():
        print_row(system, f"{np.mean(found):.4f}")


if __name__ == "__main__":
    main()
