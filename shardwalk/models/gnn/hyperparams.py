"""The layers, fan-outs and batch sizes that a gradient job takes from its config and its graph."""

import math
from dataclasses import dataclass

from shardwalk.config.settings import Config
from shardwalk.formats.summary import GraphSummary
from shardwalk.models.gnn.architecture import Architecture

# A job's items are groups of this many pairs, which share their negatives.
GROUP_PAIRS = 512
# On a dense graph, a pass over every edge would be far more than the vectors need.
_MAX_PAIRS_PER_NODE = 30
_MIN_EPOCH_PAIRS = 16 * GROUP_PAIRS
# Full propagation costs the same for any batch, so steps are few and large.
STEPS_PER_EPOCH = 24
MAX_FULL_PAIRS, MAX_SAMPLED_PAIRS = 1 << 20, 1 << 16
_MAX_SAMPLED_ROWS, _MAX_INFER_ROWS = 1 << 22, 1 << 20
FAN_OUTS = [10, 5]
# In their first layer, validation and infer sample this many times the neighbours of training.
EVAL_FANOUT_FACTOR = 3
_FULL_LAYERS, _LABEL_LAYERS, _LABEL_STEPS_PER_EPOCH = 3, 10, 20
# A worker that overlaps its transfers with its arithmetic has this many steps under way.
_STEPS_IN_FLIGHT = 2


@dataclass(frozen=True)
class Hyperparams:
    """The sizes of one job, with every default filled in."""

    layers: int
    epoch_groups: int
    """The length of an epoch, in groups of `GROUP_PAIRS` pairs."""
    batch_pairs: int
    """The pairs that all workers together train at a time."""
    negatives: int
    """The negatives that each group of pairs shares."""
    keeps_own: bool
    """Whether LightGCN's mean takes in a node's own row."""

    @staticmethod
    def of(
        config: Config, architecture: Architecture, summary: GraphSummary, is_full: bool
    ) -> "Hyperparams":
        pairs, layers = epoch_pairs(summary), layers_of(config, architecture, is_full)
        most = MAX_FULL_PAIRS if is_full else MAX_SAMPLED_PAIRS
        if not is_full and summary.nodes > _MAX_SAMPLED_ROWS:
            most = min(most, _MAX_SAMPLED_ROWS // (3 * _reach(config, layers)))
        batch = config.batch_size or max(GROUP_PAIRS, min(most, pairs // STEPS_PER_EPOCH))
        groups = math.ceil(pairs / GROUP_PAIRS)
        if config.labels:
            groups, batch = _LABEL_STEPS_PER_EPOCH, GROUP_PAIRS
        negatives = GROUP_PAIRS * (config.neg_num or 1) if config.loss == "bpr" else config.neg_num
        # Without its own row in the mean, a node cannot memorise its edges as easily. That needs
        # exact layers, and no node that has features instead of edges.
        has_features = architecture.takes_features(config)
        is_plain = summary.is_symmetric and config.loss == "softmax" and not has_features
        drops_own = is_full and layers > 1 and is_plain
        return Hyperparams(layers, groups, batch, negatives or GROUP_PAIRS, not drops_own)

    def step_pairs(self, workers: int, is_shared: bool) -> int:
        """Size one worker's step.

        Workers that share tables miss each other's latest steps. Smaller steps keep the pairs
        that they miss at about one batch.
        """
        under_way = workers * _STEPS_IN_FLIGHT if is_shared else 1
        return max(min(GROUP_PAIRS, self.batch_pairs), self.batch_pairs // under_way)


def epoch_pairs(summary: GraphSummary) -> int:
    return max(_MIN_EPOCH_PAIRS, min(summary.edges, _MAX_PAIRS_PER_NODE * summary.nodes))


def layers_of(config: Config, architecture: Architecture, is_full: bool) -> int:
    if architecture.is_walk_model:
        return 0
    if (asked := len(config.sample_num_list) or config.num_layers) is not None:
        return asked
    if is_full:
        return _LABEL_LAYERS if config.labels else _FULL_LAYERS
    # Features are worth spreading further than ids are.
    return 1 + architecture.takes_features(config)


def fan_outs_of(config: Config, layers: int, evaluating: bool = False) -> list[int]:
    """Return how many neighbours each layer samples for each relation, from the batch outwards."""
    listed = config.sample_num_list or FAN_OUTS
    return [
        listed[min(layer, len(listed) - 1)]
        * (EVAL_FANOUT_FACTOR if evaluating and not layer else 1)
        for layer in range(layers)
    ]


def infer_batch(config: Config, layers: int) -> int:
    """Return how many nodes a sampled infer takes at a time."""
    return max(1, _MAX_INFER_ROWS // (EVAL_FANOUT_FACTOR * _reach(config, layers)))


def _reach(config: Config, layers: int) -> int:
    """Count the rows that one node's vector can depend on, in one relation."""
    return math.prod(1 + fan_out for fan_out in fan_outs_of(config, layers))
