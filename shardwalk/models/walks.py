"""Turns a config's walk settings into the plan that graph servers follow."""

from dataclasses import dataclass

import numpy as np

from shardwalk import _native
from shardwalk.arrays import Floats, RawWalks, RowArray
from shardwalk.config.schema import Metapath, Relation, Schema
from shardwalk.config.settings import Config
from shardwalk.formats.summary import GraphSummary
from shardwalk.graph.client import GraphClient
from shardwalk.rpc.graph_pb2 import Metapath as PlannedPath
from shardwalk.rpc.graph_pb2 import WalkPlan

# With walk_times unset, walks cross each stored edge about this often, within the bounds below.
_CROSSINGS = 40
_MIN_WALKS, _MAX_WALKS = 10, 200
_SMALL_JOB_NODES = 500_000


@dataclass(frozen=True)
class WalkStyle:
    """How a model walks where the config does not say."""

    default_window: int = 3
    follows_metapaths: bool = True
    """Otherwise a step takes any edge of the node."""
    is_biased: bool = False
    """Whether `p` and `q` bias each step, as in node2vec."""

    @property
    def keys(self) -> frozenset[str]:
        """The config keys that shape these walks and their pairs."""
        return frozenset({"meta_path", "walk_len", "win_size", *("p", "q") * self.is_biased})

    def window(self, config: Config) -> int:
        return config.win_size or self.default_window

    def metapaths(self, config: Config) -> tuple[Metapath, ...]:
        """Return the metapaths to follow, or none if walks take any edge."""
        schema = Schema.of(config)
        return schema.metapaths or (schema.default_metapaths if self.follows_metapaths else ())


@dataclass(frozen=True)
class WalkConfig:
    """The walk settings of one job on one graph."""

    plan: WalkPlan
    walk_times: int
    window: int

    @staticmethod
    def of(config: Config, summary: GraphSummary, style: WalkStyle) -> "WalkConfig":
        paths = [
            PlannedPath(
                first_start=summary.type(steps[0].source).first,
                starts=summary.type(steps[0].source).count,
                steps=[summary.direction_number(step) for step in steps],
                repeats=steps[-1].destination == steps[0].source,
            )
            for steps in style.metapaths(config)
        ]
        if not paths:
            has_one_way = len(summary.directions) == 1 and len(summary.types) == 1
            step = 0 if has_one_way else _native.ANY_DIRECTION
            paths = [PlannedPath(starts=summary.nodes, steps=[step], repeats=True)]
        p, q = (config.p, config.q) if style.is_biased else (1, 1)
        plan = WalkPlan(metapaths=paths, length=config.walk_len, seed=config.seed, p=p, q=q)
        times = walk_times(config, summary.stored_edges, sum(path.starts for path in paths))
        return WalkConfig(plan, times, style.window(config))

    @property
    def walks_per_epoch(self) -> int:
        return self.walk_times * sum(path.starts for path in self.plan.metapaths)


def walk_times(config: Config, stored_edges: int, starts: int) -> int:
    """Return how many walks start at each of the `starts` nodes in an epoch."""
    wanted = max(_CROSSINGS * stored_edges, _SMALL_JOB_NODES) / (starts * config.walk_len)
    return config.walk_times or round(min(max(wanted, _MIN_WALKS), _MAX_WALKS))


def pairs_of(walks: RawWalks, nodes: int, window: int, key: int) -> tuple[RowArray, RowArray]:
    """Return the inputs and the outputs of the walks' pairs."""
    grid = _native.Grid(1, 0, 1, [0, nodes])
    (packed,) = _native.cut_pairs(*walks, grid, window, key)
    return _native.PairBlock(packed, grid).rows(grid, 0)


def crossing_rates(graph: GraphClient, metapaths: tuple[Metapath, ...]) -> dict[Relation, float]:
    """Estimate how often walks cross an edge of weight 1 in each direction that they take."""
    if not metapaths:
        return dict.fromkeys(sorted(one.relation for one in graph.summary.directions), 1.0)
    # A metapath gives each step its fixed share, whatever the weights.
    shares: dict[Relation, float] = {}
    for steps in metapaths:
        walks = np.count_nonzero(graph.weighted_degrees(steps[0]))
        for step in steps:
            shares[step] = shares.get(step, 0.0) + walks / len(steps)
    return {
        step: float(share / graph.weighted_degrees(step).sum(dtype=np.float64))
        for step, share in shares.items()
    }


def visit_rates(graph: GraphClient, metapaths: tuple[Metapath, ...]) -> Floats:
    """Estimate how often walks visit each node, relative to the mean. Unreachable nodes get 0."""
    summary = graph.summary
    rates = np.zeros(summary.nodes, np.float64)
    for direction, rate in crossing_rates(graph, metapaths).items():
        for node_type, incoming in ((direction.source, False), (direction.destination, True)):
            rows = summary.type(node_type).rows
            degrees = graph.weighted_degrees(direction, incoming)
            rates[rows.start : rows.stop] += degrees * np.float64(rate)
    scaled = (rates / rates.mean()).astype(np.float32)
    return np.where(rates > 0, np.maximum(scaled, np.finfo(np.float32).tiny), scaled)
