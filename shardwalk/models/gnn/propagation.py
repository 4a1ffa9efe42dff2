"""Chooses between exact propagation over the whole graph and sampled neighbours."""

from dataclasses import dataclass

from shardwalk.config.settings import Config
from shardwalk.errors import UserError
from shardwalk.formats.summary import GraphSummary
from shardwalk.models.gnn import cost
from shardwalk.models.gnn import hyperparams as sizes
from shardwalk.models.gnn.architecture import Architecture
from shardwalk.units import size_text

_MEMORY_SHARE = 0.7
# Exact propagation gives better vectors, so it may take this many times as long, or any multiple
# if it takes one core less than this for each epoch.
_MAX_SLOWDOWN, _QUICK_NANOSECONDS = 4, 1e10


@dataclass(frozen=True)
class Propagation:
    """How a job propagates."""

    is_full: bool
    reason: str = ""
    """Why, for the log. It is empty for a model that has no choice."""
    streams: bool = False
    """Whether full propagation reads the edges from the shard cache, and holds none."""


def choose_propagation(
    config: Config,
    architecture: Architecture,
    summary: GraphSummary,
    is_shared: bool,
    memory: int,
    members: int = 1,
) -> Propagation:
    """Follow the config, or else the cluster, the memory and the likely time.

    `members` counts the workers that split the columns.
    """
    if not architecture.is_decoupled:
        return Propagation(False)
    need = cost.full_bytes(summary, config.embed_size, members)
    too_large = f"full propagation needs about {size_text(need)} of {size_text(memory)}"
    if config.propagation == "full" and need > memory:
        streaming_need = cost.full_bytes(summary, config.embed_size, members, streams=True)
        if config.cache_dir and summary.is_symmetric and streaming_need <= memory:
            reason = "the config says so. The edges are too many to hold, and stream from the cache"
            return Propagation(True, reason, streams=True)
        remedy = (
            "Set `propagation: sampled`, split the columns over more workers, or with symmetry "
            "set cache_dir to stream the edges."
        )
        raise UserError("propagation", too_large, remedy)
    if config.propagation:
        return Propagation(config.propagation == "full", "the config says so")
    if is_shared:
        return Propagation(False, "the rows are on parameter servers")
    if config.sample_num_list:
        return Propagation(False, "sample_num_list is set")
    if need > _MEMORY_SHARE * memory:
        return Propagation(False, too_large)
    full, sampled = _epoch_nanoseconds(summary, sizes.layers_of(config, architecture, True))
    if full > max(_MAX_SLOWDOWN * sampled, _QUICK_NANOSECONDS):
        reason = f"full propagation would take about {full / sampled:.0f} times as long"
        return Propagation(False, reason)
    return Propagation(True, "the graph fits in this process")


def _epoch_nanoseconds(summary: GraphSummary, layers: int) -> tuple[float, float]:
    """Project an epoch's time with `layers` exact layers, and with one sampled layer."""
    pairs, stored = sizes.epoch_pairs(summary), summary.stored_edges
    full_steps = max(sizes.STEPS_PER_EPOCH, pairs / sizes.MAX_FULL_PAIRS)
    sampled_steps = max(sizes.STEPS_PER_EPOCH, pairs / sizes.MAX_SAMPLED_PAIRS)
    rows = min(3 * (1 + sizes.FAN_OUTS[0]) * pairs, sampled_steps * summary.nodes)
    full = cost.full_nanoseconds(pairs, full_steps, layers, stored)
    return full, cost.sampled_nanoseconds(pairs, rows)
