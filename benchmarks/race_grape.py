"""Loading one edge file both ways, and walking it, against GRAPE."""

import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
from generator import Shop
from measure import PEERS, print_header, print_machine, print_ratio, print_row, spread, timed

from shardwalk.cli.walk import CHUNK_NODES
from shardwalk.config.settings import Config
from shardwalk.graph.connect import open_local_graph
from shardwalk.models.registry import model_of
from shardwalk.models.walks import WalkConfig
from shardwalk.parallel import Pool, chunks
from shardwalk.units import parse_count

WALK_LEN, WALKS = 80, 250_000


def ours(path: Path, threads: int, q: float) -> dict[str, float]:
    # GRAPE is given one kind of node, so here too users and items are one type.
    files = {"node2node": str(path)}
    config = Config(model="node2vec", etype2files=files, threads=threads, walk_len=WALK_LEN, q=q)
    started = time.perf_counter()
    graph = open_local_graph(config)
    loaded = time.perf_counter()
    plan, batches = (
        WalkConfig.of(config, graph.summary, model_of(config).walks).plan,
        chunks(0, WALKS, CHUNK_NODES // WALK_LEN),
    )
    with Pool(threads) as pool:
        made = list(pool.stream(lambda numbers: graph.walks(plan, numbers), batches))
    steps = sum(len(nodes) - len(lengths) for nodes, lengths in made)
    return {"load": loaded - started, "steps": steps / (time.perf_counter() - loaded)}


@click.command(help=__doc__)
@click.option("--peer_python", required=True, help="A Python that has ensmallen.")
@click.option("--edges", type=parse_count, default="10M")
@click.option("--nodes", type=parse_count, default="1M")
@click.option("--q", default=1.0, help="node2vec's. GRAPE 0.8.100 needs AVX-512 for any but 1.")
@click.option("--rounds", default=3)
@click.option("--threads", default=2)
def main(peer_python: str, edges: int, nodes: int, q: float, rounds: int, threads: int) -> None:
    results: dict[str, list[dict[str, float]]] = {"Shardwalk": [], "GRAPE": []}
    with tempfile.TemporaryDirectory() as name:
        path = Shop.of(edges, nodes).write(Path(name, "edges.tsv"))
        for _ in range(rounds):
            with ProcessPoolExecutor(1) as process:
                results["Shardwalk"].append(process.submit(ours, path, threads, q).result())
            peer = [peer_python, PEERS / "grape_walks.py", path, threads, WALKS, WALK_LEN, q]
            results["GRAPE"].append(timed(peer, Path(name)).result)
    print_machine()
    print_header("System", "Seconds to load", "Million steps a second")
    medians = []
    for system, runs in results.items():
        loads, speeds = [run["load"] for run in runs], [run["steps"] / 1e6 for run in runs]
        print_row(system, spread(loads), spread(speeds))
        medians.append((statistics.median(loads), statistics.median(speeds)))
    (our_load, our_speed), (their_load, their_speed) = medians
    print_ratio("Loading against GRAPE", their_load / our_load)
    print_ratio("Walks against GRAPE", our_speed / their_speed)


if __name__ == "__main__":
    main()
