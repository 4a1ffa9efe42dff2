"""What a nightly job meets: lost processes, a graph that has grown, and a long night."""

import json
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import click
import numpy as np
import psutil
from datasets import dataset, read_table, write_table
from generator import Shop
from measure import (
    cluster,
    print_header,
    print_machine,
    print_row,
    run_job,
    shardwalk,
    write_config,
)
from scoring import Vectors, read_vectors

data_folder = click.argument("data", type=click.Path(exists=True, path_type=Path))


@click.group(help=__doc__)
def main() -> None:
    print_machine()


def start(folder: Path, **settings: object) -> subprocess.Popen[bytes]:
    argv = shardwalk("run", "--conf", write_config(folder, **settings), "--json", *cluster(2, 2, 2))
    return subprocess.Popen(
        list(map(str, argv)), cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )


def children(run: subprocess.Popen[bytes]) -> dict[str, psutil.Process]:
    """By module and id."""
    return {" ".join(one.cmdline()[3:6:2]): one for one in psutil.Process(run.pid).children()}


@main.command()
@data_folder
@click.option("--model", default="metapath2vec")
def kills(data: Path, model: str) -> None:
    """One process of each role is killed, at a quarter, a half and three quarters of the job."""
    settings = dataset(data, "gowalla") | {"model": model}
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        calm = run_job(Path(first), *cluster(2, 2, 2), **settings)
        started, run = time.perf_counter(), start(Path(second), **settings)
        for victim in ("trainer 1", "graph_server 1", "param_server 0"):
            time.sleep(calm.seconds / 4)
            children(run)[victim].send_signal(signal.SIGKILL)
        shaken = json.loads(run.communicate()[0])
    print_header("Run", "Seconds", "Pairs", "Recall@20")
    for name, seconds, result in (
        ("calm", calm.seconds, calm.result),
        ("three kills", time.perf_counter() - started, shaken),
    ):
        print_row(name, f"{seconds:.0f}", f"{result['pairs']:,}", f"{result['eval']['recall']:.4f}")


def recalls(
    users: Vectors, items: Vectors, train: list[list[str]], test: list[list[str]], wanted: set[str]
) -> float:
    """Recall@20 over the wanted users."""
    columns, table = {name: at for at, name in enumerate(items)}, np.stack(list(items.values()))
    seen, held = ({user: [] for user in wanted} for _ in range(2))
    for lists, edges in ((seen, train), (held, test)):
        for user, item in edges:
            if user in wanted:
                lists[user].append(columns.get(item, -1))
    found = []
    for user in (user for user in wanted if held[user]):
        scores = table @ users[user]
        scores[[at for at in seen[user] if at >= 0]] = -np.inf
        found.append(np.isin(held[user], np.argpartition(-scores, 20)[:20]).mean())
    return float(np.mean(found))


@main.command()
@data_folder
@click.argument("models", nargs=-1)
def warm(data: Path, models: tuple[str, ...]) -> None:
    """Yesterday lacked 5% of Gowalla's users and items, and 5% of the other edges."""
    train, test = (read_table(data / f"gowalla/{name}.tsv.gz") for name in ("user2item", "test"))
    random = np.random.default_rng(0)
    new = {
        node for node in sorted({node for edge in train for node in edge}) if random.random() < 0.05
    }
    old = [edge for edge in train if not new & set(edge) and random.random() > 0.05]
    users = sorted({user for user, _ in train})
    sample, new_users = set(users[::4]), new & set(users)
    print_header(
        "Model", "Start", "Seconds of training", "Recall@20", "New users", "With yesterday's items"
    )
    for model in models or ("metapath2vec", "lightgcn"):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)

            def night(
                task: str, edges: list[list[str]], folder: Path = folder, **more: str
            ) -> tuple[float, Vectors, Vectors]:
                files = {"user2item": write_table(folder / "edges.tsv", edges)}
                tally = run_job(folder, task_name=task, etype2files=files, **more).result[
                    "workers"
                ][0]["tally"]
                seconds = sum(value for key, value in tally.items() if key.endswith("_seconds"))
                return seconds, *(
                    read_vectors(folder / f"embeddings/{task}/{of}.tsv") for of in ("user", "item")
                )

            _, _, old_items = night("shop", old, model=model)
            nights = {
                "cold": night("cold", train, model=model),
                "warm": night("shop", train, model=model, warm_start_from="latest"),
            }
            for start_from, (seconds, of_users, items) in nights.items():
                figures = [
                    recalls(of_users, items, train, test, wanted) for wanted in (sample, new_users)
                ]
                # Items that are new since have only today's vectors.
                figures.append(recalls(of_users, items | old_items, train, test, sample))
                print_row(model, start_from, f"{seconds:.1f}", *(f"{one:.4f}" for one in figures))


@main.command()
@click.option("--minutes", default=30.0)
@click.option("--model", default="metapath2vec")
def memory(minutes: float, model: str) -> None:
    """Each process's highest resident memory, in each fifth of a long job."""
    with tempfile.TemporaryDirectory() as name:
        files = {"user2item": str(Shop.of(500_000, 50_000).write(Path(name, "edges.tsv")))}
        run = start(Path(name), model=model, etype2files=files, epochs=100_000, save_seconds=20)
        peaks: dict[str, list[int]] = {}
        try:
            time.sleep(10)
            started, watched = time.monotonic(), children(run) | {"run": psutil.Process(run.pid)}
            while (fifth := int(5 * (time.monotonic() - started) / (60 * minutes))) < 5:
                for role, process in watched.items():
                    of_role = peaks.setdefault(role, [0] * 5)
                    of_role[fifth] = max(of_role[fifth], process.memory_info().rss >> 20)
                time.sleep(0.5)
        finally:
            run.terminate()
            run.wait()
    print_header("Process", *(f"MiB to minute {minutes * (fifth + 1) / 5:g}" for fifth in range(5)))
    for role, of_role in sorted(peaks.items()):
        print_row(role, *of_role)


if __name__ == "__main__":
    main()
