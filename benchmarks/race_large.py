"""DeepWalk with tables far larger than any cache, against gensim and GRAPE."""

import subprocess
import tempfile
from pathlib import Path

import click
import numpy as np
from datasets import LARGE
from generator import Shop, id_of
from measure import (
    PEERS,
    print_header,
    print_machine,
    print_ratio,
    print_row,
    run_job,
    shardwalk,
    timed,
)
from scoring import peer_vectors

from shardwalk.arrays import unit_rows
from shardwalk.formats.embeddings import read_vectors
from shardwalk.units import parse_count

DIM, WALK_LEN, WINDOW = (LARGE[key] for key in ("embed_size", "walk_len", "win_size"))
THREADS = 2
JUDGED = 4000


def hit_rate(shop: Shop, names: list[str], values: np.ndarray) -> float:
    """Among the busiest nodes, how often the nearest is of the same community."""
    wanted = set(map(str, id_of(np.arange(JUDGED, dtype=np.uint64))))
    rows = [row for row, name in enumerate(names) if name in wanted]
    communities = shop.community(np.array([int(names[row]) for row in rows], np.uint64))
    units = unit_rows(values[rows])
    nearest = (units @ units.T - 2 * np.eye(len(rows))).argmax(axis=1)
    return float(np.mean(communities[nearest] == communities))


@click.command(help=__doc__)
@click.option("--peer_python", required=True, help="A Python that has gensim and ensmallen.")
@click.option("--nodes", type=parse_count, default="5M")
def main(peer_python: str, nodes: int) -> None:
    # Both ends are drawn from the same nodes.
    shop, found = Shop(4 * nodes, nodes, nodes), {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        files = {"node2node": str(shop.write(folder / "edges.tsv"))}
        ours = run_job(folder, etype2files=files, threads=THREADS, **LARGE)
        vectors = read_vectors(folder / "embeddings/job", "node")
        our_hits = hit_rate(shop, list(vectors.ids), vectors.values)
        with (folder / "walks.txt").open("w") as file:
            argv = list(map(str, shardwalk("walk", "--conf", "job.yaml")))
            subprocess.run(argv, cwd=folder, stdout=file, stderr=subprocess.DEVNULL, check=True)
        for system, words in {
            "gensim": [PEERS / "gensim_train.py", "walks.txt", "peer", THREADS, DIM, WINDOW],
            "GRAPE": [
                PEERS / "grape_train.py",
                "edges.tsv",
                "peer",
                THREADS,
                DIM,
                WINDOW,
                WALK_LEN,
            ],
        }.items():
            run = timed([peer_python, *words], folder)
            found[system] = (
                run.seconds,
                run.result["seconds"],
                hit_rate(shop, *peer_vectors(folder / "peer")),
            )
    tally = ours.result["workers"][0]["tally"]
    training = sum(value for key, value in tally.items() if key.endswith("_seconds"))
    print_machine()
    print_header("System", "Seconds in all", "Seconds of training", "Hits")
    for system, (whole, seconds, hits) in (
        {"Shardwalk": (ours.seconds, training, our_hits)} | found
    ).items():
        print_row(system, f"{whole:.0f}", f"{seconds:.1f}", f"{hits:.3f}")
    print(f"\nShardwalk trained {ours.result['pairs']:,} pairs on {len(vectors.ids):,} nodes.")
    print_ratio(
        "Large tables against the faster peer, training",
        min(one[1] for one in found.values()) / training,
    )
    print_ratio(
        "Large tables against the faster peer, in all",
        min(one[0] for one in found.values()) / ours.seconds,
    )


if __name__ == "__main__":
    main()
