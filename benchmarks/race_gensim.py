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
    print_row,
    run_job,
    shardwalk,
    spread,
    timed,
    write_config,
)
from scoring import blogcatalog_micro_f1, read_vectors


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--peer_python", required=True, help="A Python that has gensim.")
@click.option("--rounds", default=3)
@click.option("--threads", default=2)
def main(data: Path, peer_python: str, rounds: int, threads: int) -> None:
    settings = {**dataset(data, "blogcatalog"), **RACE, "neg_num": 5, "threads": threads}
    seconds: dict[str, list[float]] = {"Shardwalk, whole command": [], "gensim, training": []}
    scores: dict[str, list[float]] = {name: [] for name in seconds}
    ours, theirs = seconds
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for seed in range(rounds):
            conf = write_config(folder, seed=seed, **settings)
            with (folder / "walks.txt").open("w") as walks:
                argv = map(str, shardwalk("walk", "--conf", conf))
                subprocess.run(list(argv), stdout=walks, stderr=subprocess.DEVNULL, check=True)
            seconds[ours].append(run_job(folder, seed=seed, **settings).seconds)
            peer = [peer_python, PEERS / "gensim_train.py", "walks.txt", "gensim.tsv", threads]
            seconds[theirs].append(timed(peer, folder).result["seconds"])
            for system, file in ((ours, "embeddings/job/user.tsv"), (theirs, "gensim.tsv")):
                scores[system].append(blogcatalog_micro_f1(data, read_vectors(folder / file)))
    print_machine()
    print_header("System", "Seconds", "Micro-F1")
    for system in seconds:
        print_row(system, spread(seconds[system]), spread(scores[system], 3))
    print(f"\nRatio: {statistics.median(seconds[theirs]) / statistics.median(seconds[ours]):.1f}")


if __name__ == "__main__":
    main()
