"""Times one session's list, and every user's, beside implicit and the matrix-multiply peak."""

import statistics
import tempfile
import time
from pathlib import Path

import click
import numpy as np
from limits import multiply_peak
from measure import PEERS, print_header, print_machine, print_ratio, print_row, spread, timed

import shardwalk
from shardwalk.formats.embeddings import Vectors, write_embeddings
from shardwalk.formats.manifest import EmbeddingsManifest
from shardwalk.ids import Ids
from shardwalk.machine import allowed_cores
from shardwalk.parallel import Pool

DIM, HISTORY, SESSIONS = 64, 20, 300


def random_shop(parent: Path, users: int, items: int) -> tuple[shardwalk.Embeddings, np.ndarray]:
    """Writes random vectors whose sessions are folded in by least squares, as ALS's are."""
    rng, folder = np.random.default_rng(0), parent / "vectors"
    manifest = EmbeddingsManifest(
        model="als",
        dim=DIM,
        similarity="dot",
        format="npy",
        fingerprint="",
        job_id="",
        edges={"user2item": users * HISTORY},
        fold_ins={"user2item": {"mean_degree": HISTORY, "lean": 1.0}},
    )
    pieces = [
        Vectors(name, Ids.of(map(str, range(count))), rng.standard_normal((count, DIM), np.float32))
        for name, count in (("user", users), ("item", items))
    ]
    folder.mkdir()
    with Pool(1) as pool:
        write_embeddings(folder, manifest, pieces, pool)
    histories = np.sort(rng.integers(items, size=(users, HISTORY)))
    np.save(parent / "histories.npy", histories)
    edges = np.stack([np.arange(users).repeat(HISTORY), histories.ravel()], axis=1)
    return shardwalk.load(folder, edges=edges), histories


def seconds_of(work) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


@click.command(help=__doc__)
@click.option("--peer_python", required=True, help="A Python that has implicit.")
@click.option("--users", default=20_000, help="For every user's list, among a million items.")
@click.option("--rounds", default=3, help="Of the sessions.")
def main(peer_python: str, users: int, rounds: int) -> None:
    def peer(folder: str, work: str) -> float:
        script = PEERS / "implicit_serving.py"
        argv = [peer_python, script, Path(folder, "vectors"), work, allowed_cores()]
        return timed(argv, Path(folder)).result["seconds"]

    print_machine()
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as folder:
        vectors, histories = random_shop(Path(folder), SESSIONS, 100_000)
        for _ in range(rounds):
            each = [
                seconds_of(lambda one=one: vectors.recommend("user", history=one))
                for one in histories.tolist()
            ]
            ours.append(1000 * statistics.median(each))
            theirs.append(1000 * peer(folder, "sessions"))
    with tempfile.TemporaryDirectory() as folder:
        vectors, _ = random_shop(Path(folder), users, 1_000_000)
        batch = seconds_of(lambda: vectors.recommend("user", range(users), k=20))
        peak, their_batch = multiply_peak(), peer(folder, "every user")
    print_header("Work", "Shardwalk", "implicit")
    print_row("One session's top 10 of 100,000 items, ms", spread(ours, 2), spread(theirs, 2))
    print_row(f"Top 20 of 1M items for {users:,} users, s", f"{batch:.1f}", f"{their_batch:.1f}")
    print_ratio("A session against implicit", statistics.median(theirs) / statistics.median(ours))
    print_ratio("Every user's list against implicit", their_batch / batch)
    speed = 2 * users * 1_000_000 * DIM / batch
    print(f"\nThat is {speed / 1e9:.0f} GFLOP/s, {speed / peak:.0%} of the matrix-multiply peak.")


if __name__ == "__main__":
    main()
