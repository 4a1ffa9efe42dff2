"""DeepWalk on BlogCatalog: our whole command against gensim's training alone."""

import statistics
import subprocess
import tempfile
from pathlib import Path

import click
from datasets import RACE, dataset
from measure import (
    PEERS,
    print_header,
    print_machine,
    print_ratio,
    print_row,
    run_job,
    shardwalk,
    spread,
    timed,
    write_config,
)
from scoring import blogcatalog_micro_f1, peer_vectors, read_vectors

THEIRS = "gensim, its training alone"


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--peer_python", required=True, help="A Python that has gensim.")
@click.option("--rounds", default=3)
@click.option("--threads", default=2)
def main(data: Path, peer_python: str, rounds: int, threads: int) -> None:
    settings = {**dataset(data, "blogcatalog"), **RACE, "neg_num": 5, "threads": threads}
    ours = {"Shardwalk": True, "Shardwalk, with every pair from a random start": False}
    seconds: dict[str, list[float]] = {name: [] for name in (*ours, THEIRS)}
    scores: dict[str, list[float]] = {name: [] for name in seconds}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for seed in range(rounds):
            conf = write_config(folder, seed=seed, **settings)
            with (folder / "walks.txt").open("w") as walks:
                argv = map(str, shardwalk("walk", "--conf", conf))
                subprocess.run(list(argv), stdout=walks, stderr=subprocess.DEVNULL, check=True)
            for system, start in ours.items():
                run = run_job(folder, seed=seed, spectral_start=start, **settings)
                seconds[system].append(run.seconds)
                scores[system].append(
                    blogcatalog_micro_f1(data, read_vectors(folder / "embeddings/job/user.tsv"))
                )
            peer = [
                peer_python,
                PEERS / "gensim_train.py",
                "walks.txt",
                "gensim",
                threads,
                RACE["embed_size"],
                RACE["win_size"],
            ]
            seconds[THEIRS].append(timed(peer, folder).result["seconds"])
            names, values = peer_vectors(folder / "gensim")
            scores[THEIRS].append(blogcatalog_micro_f1(data, dict(zip(names, values, strict=True))))
    print_machine()
    print_header("System", "Seconds", "Micro-F1")
    for system in seconds:
        print_row(system, spread(seconds[system]), spread(scores[system], 3))
    for system in ours:
        ratio = statistics.median(seconds[THEIRS]) / statistics.median(seconds[system])
        print_ratio(f"DeepWalk against gensim{system.removeprefix('Shardwalk')}", ratio)


if __name__ == "__main__":
    main()
