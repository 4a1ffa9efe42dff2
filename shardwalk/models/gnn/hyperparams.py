"""The sizes that a gradient job takes from its config and its graph."""

import math
from dataclasses import dataclass

from shardwalk.config.settings import Config
from shardwalk.errors import UserError
from shardwalk.formats.summary import GraphSummary
from shardwalk.models.gnn.positives import GROUP_PAIRS
from shardwalk.sizing.limits import WALK_MODELS
from shardwalk.units import size_text

# On a dense graph a pass over every edge would be far more than the vectors need.
_MAX_PAIRS_PER_NODE = 30
_MIN_EPOCH_PAIRS = 16 * GROUP_PAIRS
# Full propagation costs the same for any batch, so steps are few and large.
_STEPS_PER_EPOCH = 24
_MAX_FULL_PAIRS, _MAX_SAMPLED_PAIRS = 1 << 20, 1 << 16
_MAX_SAMPLED_ROWS, _MAX_INFER_ROWS = 1 << 22, 1 << 20
# Scoring and infer look at this many times the neighbours that training does.
EVAL_FANOUT_FACTOR = 3
FULL_LAYERS, FAN_OUT = 3, 10
_FAN_OUTS = [FAN_OUT, 5]
_LABEL_LAYERS, _LABEL_STEPS_PER_EPOCH = 10, 20
# They propagate by one fixed matrix, and so can do it for the whole graph at once.
SMOOTHING_MODELS = ("lightgcn", "decoupled_gcn", "decoupled_gat")
# Bytes at the peak of full propagation, and nanoseconds of one core, as measured at 64 columns.
_FULL_BYTES_PER_EDGE, _FULL_TABLES = 40, 14
_NS_PER_PAIR, _NS_PER_FULL_EDGE, _NS_PER_SAMPLED_ROW = 3000, 20, 300


@dataclass(frozen=True)
class Hyperparams:
    is_full: bool
    reason: str
    layers: int
    fan_outs: list[int]
    epoch_groups: int
    batch_pairs: int
    """Of all the workers together."""
    negatives: int
    """For each group."""

    keeps_own: bool
    streams: bool
    """Full propagation reads the edges from the shard cache, and holds none."""

    @staticmethod
    def of(
        config: Config, summary: GraphSummary, shared: bool, memory: int, team: int = 1
    ) -> "Hyperparams":
        """`shared` says that the rows are on parameter servers. A `team` splits the columns."""
        fan_outs = fan_outs_of(config)
        if config.sample_num_list and config.num_layers not in (None, len(fan_outs)):
            cause = f"it has {len(fan_outs)} entries, but num_layers is {config.num_layers}"
            raise UserError(
                "sample_num_list", cause, "Give one for each layer, or leave num_layers out."
            )
        pairs = max(_MIN_EPOCH_PAIRS, min(summary.edges, _MAX_PAIRS_PER_NODE * summary.nodes))
        asked = (
            0 if config.model in WALK_MODELS else len(config.sample_num_list) or config.num_layers
        )
        full_layers = (_LABEL_LAYERS if config.labels else FULL_LAYERS) if asked is None else asked
        is_full, reason = _choose(config, summary, shared, memory, pairs, full_layers, team)
        # Features are worth spreading further than ids are.
        layers = full_layers if is_full or asked is not None else 1 + config.has_features
        most = _MAX_FULL_PAIRS
        if not is_full:
            reach = 3 * _reach(fan_outs, layers)
            crowded = summary.nodes > _MAX_SAMPLED_ROWS
            most = min(_MAX_SAMPLED_PAIRS, _MAX_SAMPLED_ROWS // reach if crowded else most)
        batch = config.batch_size or max(GROUP_PAIRS, min(most, pairs // _STEPS_PER_EPOCH))
        negatives = GROUP_PAIRS * (config.neg_num or 1) if config.loss == "bpr" else config.neg_num
        groups = math.ceil(pairs / GROUP_PAIRS)
        if config.labels:
            groups, batch = _LABEL_STEPS_PER_EPOCH, GROUP_PAIRS
        # Without its own row in the mean, a node cannot learn its edges by heart as easily. That
        # needs exact layers, and no node that has features instead of edges.
        drops_own = (
            is_full
            and layers > 1
            and summary.is_symmetric
            and config.loss == "softmax"
            and not config.has_features
        )
        streams = is_full and full_bytes(summary, config.embed_size, team) > memory
        return Hyperparams(
            is_full,
            reason,
            layers,
            fan_outs,
            groups,
            batch,
            negatives or GROUP_PAIRS,
            not drops_own,
            streams,
        )


def fan_outs_of(config: Config) -> list[int]:
    """The last serves for any further layers."""
    return config.sample_num_list or _FAN_OUTS


def infer_step(fan_outs: list[int], layers: int) -> int:
    """The nodes that a sampled infer takes at a time."""
    return max(1, _MAX_INFER_ROWS // (EVAL_FANOUT_FACTOR * _reach(fan_outs, layers)))


def _reach(fan_outs: list[int], layers: int) -> int:
    return math.prod(1 + fan_outs[min(layer, len(fan_outs) - 1)] for layer in range(layers))


def full_bytes(summary: GraphSummary, columns: int, team: int, streams: bool = False) -> int:
    stored = 0 if streams else sum(direction.edges for direction in summary.directions)
    return _FULL_BYTES_PER_EDGE * stored + _FULL_TABLES * 4 * summary.nodes * columns // team


def _choose(
    config: Config,
    summary: GraphSummary,
    shared: bool,
    memory: int,
    pairs: int,
    layers: int,
    team: int,
) -> tuple[bool, str]:
    if config.model not in SMOOTHING_MODELS:
        if config.propagation == "full":
            raise UserError(
                "propagation",
                f"{config.model} has no full propagation",
                f"Use one of {', '.join(SMOOTHING_MODELS)}.",
            )
        return False, ""
    stored = sum(direction.edges for direction in summary.directions)
    need = full_bytes(summary, config.embed_size, team)
    too_large = f"full propagation needs about {size_text(need)} of {size_text(memory)}"
    if config.propagation == "full" and need > memory:
        if (
            config.cache_dir
            and summary.is_symmetric
            and full_bytes(summary, config.embed_size, team, streams=True) <= memory
        ):
            return (
                True,
                "the config says so. The edges are too many to hold, and stream from the cache",
            )
        remedy = (
            "Set `propagation: sampled`, split the columns over more workers, or with symmetry "
            "set cache_dir to stream the edges."
        )
        raise UserError("propagation", too_large, remedy)
    if config.propagation:
        return config.propagation == "full", "the config says so"
    if shared:
        return False, "the rows are on parameter servers"
    if config.sample_num_list:
        return False, "sample_num_list is set"
    if need > memory * 0.7:
        return False, too_large
    steps = max(_STEPS_PER_EPOCH, pairs / _MAX_FULL_PAIRS)
    full = pairs * _NS_PER_PAIR + steps * 2 * layers * stored * _NS_PER_FULL_EDGE
    rows = min(
        3 * (1 + FAN_OUT) * pairs,
        max(_STEPS_PER_EPOCH, pairs / _MAX_SAMPLED_PAIRS) * summary.nodes,
    )
    sampled = pairs * _NS_PER_PAIR + rows * _NS_PER_SAMPLED_ROW
    # Exact propagation gives better vectors, which is worth some time.
    if full > 4 * sampled and full > 1e10:
        return False, f"full propagation would take about {full / sampled:.0f} times as long"
    return True, "the graph fits in this process"
