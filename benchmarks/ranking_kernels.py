"""The ranking kernels on Gowalla and one core, each against the limit that bounds it."""

import time
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
from datasets import dataset
from measure import print_header, print_machine, print_row
from threadpoolctl import threadpool_limits

from shardwalk import _native
from shardwalk.arrays import aligned_zeros
from shardwalk.config.settings import Config
from shardwalk.graph.connect import open_local_graph
from shardwalk.machine import instruction_set
from shardwalk.models.als.method import Als
from shardwalk.models.dense import empty_like
from shardwalk.models.lightgcn.method import NEGATIVES, LightGcn
from shardwalk.models.ranking.edges import Edges
from shardwalk.models.ranking.matrix import GraphMatrix
from shardwalk.models.ranking.softmax import Negatives, SoftmaxLoss
from shardwalk.models.ranking.state import RankingState
from shardwalk.parallel import Pool

DIM = 64


def fastest(work: Callable[[], object]) -> float:
    seconds = []
    for _ in range(9):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
def main(data: Path) -> None:
    threadpool_limits(1)
    config = Config(model="als", etype2files=dataset(data, "gowalla")["etype2files"])
    state = RankingState(target="user2item", whitens=True)
    graph = GraphMatrix(Edges.of(open_local_graph(config)), state, config, Pool(1))
    als, lightgcn = Als.by_default(graph, config), LightGcn(graph, config, state)
    tables, rng = lightgcn.new_tables(), np.random.default_rng(0)
    lightgcn.start(tables[0])
    table, out, entries = tables[0], empty_like(tables[0]), sum(graph.pairs.values())
    factors = graph.factors(*np.ones((2, graph.nodes), np.float32))
    loss = SoftmaxLoss(graph, factors, dict.fromkeys(factors, Negatives(NEGATIVES)), graph, 0.1)

    square = np.ones((2048, 2048), np.float32)
    operation = fastest(lambda: square @ square) / (2 * len(square) ** 3)
    # One endless list has no rows to begin and end, and so does nothing but fetch.
    items, one_sum = graph.of_type(table, graph.target.destination), aligned_zeros(1, DIM)
    drawn = rng.integers(len(items), size=entries, dtype=np.uint32)
    terms = [((np.array([0, entries]), drawn, None, None, None), items)]
    fetching = fastest(lambda: _native.propagate(terms, out[:0], one_sum, instruction_set()))
    halves = np.ascontiguousarray(items[:, : DIM // 2]).view(np.uint32)
    halved = fastest(
        lambda: _native.propagate_halves(terms[0][0], halves, out[:0], one_sum, instruction_set())
    )
    scoring = 6 * DIM * NEGATIVES * graph.nodes * operation
    # A sweep makes three passes of two products over the edges, and rotates each row four times.
    solving = fetching + (12 * DIM * entries + 8 * DIM**2 * graph.nodes) * operation

    product = fastest(lambda: graph.multiply(factors, table, out))
    softmax = fastest(lambda: loss.gradient(table, out, rng)) - product
    step = fastest(lambda: lightgcn.step(tables, 0, 1))
    print_machine()
    print_header("Work", "Milliseconds", "Limit", "Our share")
    for name, seconds, bound, least in (
        ("One sparse product", product, "fetching rows", fetching),
        ("The softmax's denominators", softmax, "arithmetic", scoring),
        ("A step of LightGCN", step, "both", scoring + (1 + 2 * state.layers) * halved),
        ("A sweep of ALS", fastest(lambda: als.step([table], 0, 1)), "both", solving),
    ):
        print_row(name, f"{1000 * seconds:.0f}", bound, f"{least / seconds:.0%}")
    speed, fetch = 1e-9 / operation, 1e9 * fetching / entries
    print(f"\nThe limits are {speed:.0f} GFLOP/s, and {fetch:.1f} ns a row.")


if __name__ == "__main__":
    main()
