"""metapath2vec on 1M nodes and 10M edges: one core against two one-core hosts.

The runs between network namespaces need root, and iproute2.
"""

import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import click
from generator import Shop
from hosts import CORES, HOSTS, running, two_hosts
from measure import (
    Timed,
    cluster,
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

from shardwalk.models.skipgram.planning import min_episodes

SETTINGS = {"model": "metapath2vec", "walk_times": 10, "walk_len": 24, "win_size": 5, "threads": 1}
LINK_BYTES_PER_SECOND, MACHINE_CORES = 10e9 / 8, 32


def run_on_two_hosts(folder: Path, rate: str | None, settings: dict[str, Any]) -> Timed:
    lines = [f"{host}:{end}\n" for end in ("8813", "8900 ps") for host in HOSTS]
    (folder / "hosts.txt").write_text(
        "".join(lines) + "".join(f"{host} worker\n" for host in HOSTS)
    )
    flags = ["--conf", write_config(folder, **settings), "--ip_config", "hosts.txt", "--insecure"]
    with two_hosts(rate) as hosts, contextlib.ExitStack() as stack:
        started = time.perf_counter()
        roles = [
            (i, [module, "--server_id", i])
            for module in ("graph_server", "param_server")
            for i in (0, 1)
        ]
        for i, words in [*roles, (1, ["trainer"])]:
            argv = [*hosts[i], sys.executable, "-m", *words, *flags, "--set", f"save_dir=disk-{i}"]
            stack.enter_context(running(argv, folder))
        run = timed(
            [*hosts[0], *shardwalk("run", *flags, "--set", "save_dir=disk-0", "--json")], folder
        )
        return Timed(time.perf_counter() - started, run.result)


def costs(result: dict[str, Any]) -> dict[str, tuple[float, float]]:
    """CPU seconds and bytes sent for each million pairs, by role."""
    graph, rows = result["graph_servers"], result["param_servers"]
    workers = [worker["tally"]["usage"] for worker in result["workers"]]

    def total(usages: list[dict[str, float]], key: str) -> float:
        return sum(usage[key] for usage in usages) * 1e6 / result["pairs"]

    # What graph servers receive, they have sent to each other.
    graph_bytes = total(graph, "sent_bytes") + total(graph, "received_bytes")
    return {
        "graph servers": (total(graph, "cpu_seconds"), graph_bytes),
        "parameter servers": (total(rows, "cpu_seconds"), total(rows, "sent_bytes")),
        "workers": (total(workers, "cpu_seconds"), total(rows, "received_bytes")),
    }


def print_projection(result: dict[str, Any], alone: Timed) -> None:
    """Every machine runs all three roles. Traffic grows with the workers, and costs what it did."""
    pairs, by_role = result["pairs"], costs(result)
    questions = sum(one["received_bytes"] for one in result["graph_servers"]) / pairs * 14 / 10
    walks = by_role["graph servers"][1] / 1e6 - questions
    rows = (by_role["parameter servers"][1] + by_role["workers"][1]) / 1e6
    own_cpu = alone.result["workers"][0]["tally"]["usage"]["cpu_seconds"] / pairs
    extra_cpu = sum(cpu for cpu, _ in by_role.values()) / 1e6 - own_cpu
    print_header("Machines", "Bytes a pair", "CPU limit, M pairs/s", "10 Gbit/s limit, M pairs/s")
    print_row(1, 0, f"{MACHINE_CORES / own_cpu / 1e6:.0f}", "")
    for count in (4, 16, 64):
        remote = (count - 1) / count
        episodes = min_episodes(count) / min_episodes(2)
        traffic = questions * 2 * remote + walks * count / 2 + rows * episodes * (1 + count) / 3
        cpu = own_cpu + max(0.0, extra_cpu) * traffic / (questions + walks + rows)
        by_link = (
            count
            * LINK_BYTES_PER_SECOND
            / (questions * 2 * remote + (traffic - questions * 2 * remote) * remote)
        )
        print_row(
            count,
            f"{traffic:.0f}",
            f"{count * MACHINE_CORES / cpu / 1e6:.0f}",
            f"{by_link / 1e6:.0f}",
        )


@click.command(help=__doc__)
@click.option("--rounds", default=3)
@click.option("--namespaces/--no_namespaces", default=True)
def main(rounds: int, namespaces: bool) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        edges = Shop.of(10_000_000, 1_000_000).write(folder / "edges.tsv")
        settings = {**SETTINGS, "etype2files": {"user2item": str(edges)}}
        one_core, two_cores = (["taskset", "-c", ",".join(map(str, CORES[:n]))] for n in (1, 2))
        ways = {
            "One process, one core": lambda: run_job(folder, prefix=one_core, **settings),
            "2 + 2 + 2 on loopback": lambda: run_job(
                folder, *cluster(2, 2, 2), prefix=two_cores, **settings
            ),
        }
        if namespaces:
            ways["Two hosts"] = lambda: run_on_two_hosts(folder, None, settings)
            ways["Two hosts, 1 Gbit/s"] = lambda: run_on_two_hosts(folder, "1gbit", settings)
        runs: dict[str, list[Timed]] = {way: [] for way in ways}
        for _ in range(rounds):
            for way, run in ways.items():
                runs[way].append(run())
                print(way, f"{runs[way][-1].seconds:.0f} s", file=sys.stderr)
    alone, shared, *_ = runs.values()
    print_machine()
    print_header("Way", "Seconds", "Speed-up", "Bytes a pair")
    ratios = {}
    for way, done in runs.items():
        ratios[way] = ratio = statistics.median(
            a.seconds / b.seconds for a, b in zip(alone, done, strict=True)
        )
        traffic = done[0].result["wire_bytes"] / done[0].result["pairs"]
        print_row(way, spread([run.seconds for run in done], 0), f"{ratio:.2f}", f"{traffic:.1f}")
    if namespaces:
        print_ratio("Two hosts against one", ratios["Two hosts"])
    print()
    print_header("Role, on loopback", "CPU seconds for 1M pairs", "MB sent for 1M pairs")
    for role, (cpu, sent) in costs(shared[0].result).items():
        print_row(role, f"{cpu:.4f}", f"{sent / 1e6:.2f}")
    print("\nProjected, for machines of 32 cores:\n")
    print_projection(shared[0].result, alone[0])


if __name__ == "__main__":
    main()
