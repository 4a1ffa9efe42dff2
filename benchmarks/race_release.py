"""DeepWalk on 5M nodes, from a text file to published vectors, against an earlier release."""

import re
import statistics
import sys
import tempfile
from pathlib import Path

import click
from datasets import LARGE
from generator import Shop
from measure import print_header, print_machine, print_ratio, print_row, spread, timed, write_config
from race_large import THREADS, hit_rate

from shardwalk.formats.embeddings import read_vectors
from shardwalk.units import parse_count


def run(python: str, shop: Shop, edges: Path) -> tuple[float, float, float]:
    """Returns the seconds of the whole command and of its load, and the hits."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        conf = write_config(folder, etype2files={"node2node": str(edges)}, threads=THREADS, **LARGE)
        seconds = timed(
            [python, "-m", "shardwalk", "run", "--conf", conf, "--json"], folder
        ).seconds
        log = (folder / "logs/job/run.log").read_text()
        (loading,) = re.findall(r"Loading: 100% .* edges, ([\d.]+) s$", log, re.MULTILINE)
        vectors = read_vectors(folder / "embeddings/job", "node")
        return seconds, float(loading), hit_rate(shop, list(vectors.ids), vectors.values)


@click.command(help=__doc__)
@click.option("--old_python", required=True, help="A Python that has the earlier Shardwalk.")
@click.option("--nodes", type=parse_count, default="5M")
@click.option("--rounds", default=3)
def main(old_python: str, nodes: int, rounds: int) -> None:
    shop = Shop(4 * nodes, nodes, nodes)
    with tempfile.TemporaryDirectory() as name:
        edges = shop.write(Path(name, "edges.tsv"))
        turns = [
            [run(one, shop, edges) for one in (sys.executable, old_python)] for _ in range(rounds)
        ]
    ours, theirs = (list(zip(*runs, strict=True)) for runs in zip(*turns, strict=True))
    print_machine()
    print_header("Release", "Seconds in all", "Seconds of loading", "Hits")
    for release, (whole, loading, hits) in (("This one", ours), ("0.1", theirs)):
        print_row(release, spread(whole), spread(loading), spread(hits, 3))
    for at, label in enumerate(
        ("The 5M-node job against release 0.1", "Its load against release 0.1")
    ):
        print_ratio(label, statistics.median(theirs[at]) / statistics.median(ours[at]))


if __name__ == "__main__":
    main()
