"""Turns a config's walk settings into the plan that graph servers follow."""

from dataclasses import dataclass

import numpy as np

from shardwalk import _native
from shardwalk.arrays import Floats
from shardwalk.config.schema import Schema
from shardwalk.config.settings import Config
from shardwalk.events import log
from shardwalk.formats.summary import GraphSummary
from shardwalk.graph.client import GraphClient
from shardwalk.rpc import graph_pb2 as pb
from shardwalk.sizing import limits


@dataclass(frozen=True)
class WalkConfig:
    plan: pb.WalkPlan
    walk_times: int
    window: int

    @staticmethod
    def of(config: Config, summary: GraphSummary) -> "WalkConfig":
        paths = [
            pb.Metapath(
                first_start=summary.type(steps[0].source).first,
                starts=summary.type(steps[0].source).count,
                steps=[summary.direction_number(step) for step in steps],
                repeats=steps[-1].destination == steps[0].source,
            )
            for steps in Schema.of(config).metapaths
        ]
        if not paths:
            step = (
                0
                if len(summary.directions) == 1 and len(summary.types) == 1
                else _native.ANY_DIRECTION
            )
            paths = [pb.Metapath(starts=summary.nodes, steps=[step], repeats=True)]
        p, q = (config.p, config.q) if config.model == "node2vec" else (1, 1)
        if (p, q) != (config.p, config.q):
            log.warning("p and q have no effect on %s. They are for node2vec.", config.model)
        plan = pb.WalkPlan(metapaths=paths, length=config.walk_len, seed=config.seed, p=p, q=q)
        stored = sum(direction.edges for direction in summary.directions)
        starts = sum(path.starts for path in paths)
        times = config.walk_times or limits.default_walk_times(stored, starts, config.walk_len)
        return WalkConfig(plan, times, config.win_size or limits.default_window(config.model))

    @property
    def walks_per_epoch(self) -> int:
        return self.walk_times * sum(path.starts for path in self.plan.metapaths)


def visit_rates(config: Config, graph: GraphClient) -> Floats:
    """About how often walks meet each node, up to a factor. It is 0 for a node that none can."""
    summary, schema = graph.summary, Schema.of(config)
    rates = np.zeros(summary.nodes, np.float64)
    shares = dict.fromkeys(() if schema.metapaths else schema.directions, 0.0)
    for steps in schema.metapaths:
        walks = np.count_nonzero(graph.strengths(steps[0]))
        for step in steps:
            shares[step] = shares.get(step, 0.0) + walks / len(steps)
    for direction, walked in shares.items():
        for node_type, incoming in ((direction.source, False), (direction.destination, True)):
            rows = summary.type(node_type).rows
            strengths = graph.strengths(direction, incoming).astype(np.float64)
            # Walks that take any edge follow weight. A metapath gives each step its fixed share.
            rates[rows.start : rows.stop] += strengths * (walked / strengths.sum() if walked else 1)
    scaled = (rates / rates.mean()).astype(np.float32)
    return np.where(rates > 0, np.maximum(scaled, np.finfo(np.float32).tiny), scaled)
