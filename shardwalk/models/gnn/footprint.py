"""What a gradient model adds to a job's footprint. It does not import torch."""

import math
import sys
from functools import cached_property

from shardwalk.arrays import MESSAGE_BYTES
from shardwalk.graph.spmm_buffers import most_columns
from shardwalk.models.gnn.hyperparams import (
    EVAL_FANOUT_FACTOR,
    SMOOTHING_MODELS,
    Hyperparams,
    infer_step,
)
from shardwalk.models.gnn.positives import GROUP_PAIRS
from shardwalk.models.gnn.schedule import FIRST_GUESS_EPOCHS
from shardwalk.models.gnn.validation import MAX_CANDIDATES
from shardwalk.models.gnn.validation_split import MAX_SOURCES
from shardwalk.sizing.job_footprint import JobFootprint
from shardwalk.sizing.shard_footprint import MIB

# torch's libraries once they have run forwards. Training adds the backward pass's, and a
# validation's fixed scratch.
_TORCH_BYTES, _TORCH_TRAINING_BYTES = 215 * MIB, 325 * MIB
# Of one core, at 64 columns.
_NS_PER_PAIR, _NS_PER_FULL_EDGE, _NS_PER_SAMPLED_ROW = 5000, 20, 500
_ENTRY_BYTES, _ATTENTION_BYTES = 40, 100
# Rows that an encoder holds for each node of each layer. A user's own is taken to be like GIN.
_ACTIVATIONS = {
    "graphsage": 4,
    "gat": 4,
    "gin": 10,
    "gatne": 12,
    "custom": 10,
    "decoupled_gcn": 4,
    "decoupled_gat": 6,
}


class GradientFootprint(JobFootprint):
    @property
    def serving(self) -> float:
        return 6 * MIB + self._slice + 5 * min(MESSAGE_BYTES, self._slice)

    @property
    def row_traffic(self) -> float:
        rows = self._step_rows / max(1, self.on.param_servers)
        return 4 * MIB + 6 * min(MESSAGE_BYTES, rows * self._row) * self.on.workers

    def training(self, local_graph: bool) -> float:
        graph, recipe = self.graph, self._recipe
        by_node = 28 * graph.nodes
        batch = self._batch_nodes * self._row
        if recipe.is_full:
            tables = (10 * graph.nodes + self._activations * graph.nodes) * self._row
            whole = _ENTRY_BYTES * graph.stored_edges + tables + self._features(graph.nodes)
            return _TORCH_TRAINING_BYTES + by_node + batch + whole
        asked = self._distinct(self._batch_nodes)
        step = batch + self._row * (5 * asked + 4 * self._step_rows)
        step += self._encoding(asked) + 2 * self._features(self._step_rows)
        judged = self._distinct(MAX_SOURCES + MAX_CANDIDATES)
        return _TORCH_TRAINING_BYTES + by_node + max(step, self._scoring(judged))

    @property
    def exporting(self) -> float:
        nodes, config = self.graph.nodes, self.config
        smoothing = self.parts + 2.5 * self._slice + 12 * nodes
        if config.model == "lightgcn" and not config.has_features:
            return smoothing
        at_once = min(nodes, infer_step(self._recipe.fan_outs, self._recipe.layers))
        slots = self.graph.features.slot_values * self._row
        if config.model in SMOOTHING_MODELS:
            return _TORCH_BYTES + slots + smoothing + self._features(at_once)
        return _TORCH_BYTES + slots + self.parts + 28 * nodes + self._scoring(at_once)

    @property
    def train_nanoseconds(self) -> float:
        recipe = self._recipe
        spreading = self._step_rows * _NS_PER_SAMPLED_ROW
        if recipe.is_full:
            spreading = 2 * recipe.layers * self.graph.stored_edges * _NS_PER_FULL_EDGE
        step = self._step_pairs * _NS_PER_PAIR + spreading
        return self._steps * step * (0.5 + self.config.embed_size / 128)

    @property
    def wire_bytes(self) -> int:
        # Rows go in 16 bits, there and back, and infer sends each layer to every graph server.
        rows = self._step_rows * (self._row + 8) * bool(self.on.param_servers)
        draws = 0 if self._recipe.is_full else self._reach(self._distinct(self._batch_nodes))[1]
        layers = self._recipe.layers * self.graph.nodes * self._row * (self.on.graph_servers + 1)
        return round(self._steps * (rows + 14 * draws) + layers)

    @cached_property
    def _recipe(self) -> Hyperparams:
        shared = bool(self.on.param_servers)
        # A job that insists on full propagation is sized even if it cannot fit.
        memory = sys.maxsize if self.config.propagation == "full" else self.on.memory
        return Hyperparams.of(self.config, self.graph.summary, shared, memory)

    @property
    def _row(self) -> int:
        return 4 * self.config.embed_size

    @property
    def _slice(self) -> int:
        """The columns that infer propagates at a time."""
        return 4 * self.graph.nodes * min(self.config.embed_size, most_columns(self.graph.nodes))

    @property
    def _step_pairs(self) -> int:
        pairs = self._recipe.batch_pairs
        overlap = 2 * self.on.workers if self.on.param_servers else 1
        return max(min(GROUP_PAIRS, pairs), pairs // overlap)

    @property
    def _steps(self) -> float:
        epochs = self.config.epochs or FIRST_GUESS_EPOCHS
        return epochs * self._recipe.epoch_groups * GROUP_PAIRS / self._step_pairs

    @property
    def _batch_nodes(self) -> float:
        groups = math.ceil(self._step_pairs / GROUP_PAIRS)
        return 2 * self._step_pairs + groups * self._recipe.negatives

    @property
    def _step_rows(self) -> float:
        if self._recipe.is_full:
            return self.graph.nodes
        return self._reach(self._distinct(self._batch_nodes))[0]

    @property
    def _activations(self) -> int:
        return _ACTIVATIONS.get(self.config.model, 0)

    def _encoding(self, asked: float) -> float:
        """What neural layers keep for the backward pass."""
        if self.config.model in SMOOTHING_MODELS:
            return self._activations * self._row * self._reach(asked)[0]
        inner = sum(self._reach(asked, layers=n)[0] for n in range(self._recipe.layers))
        draws = self._reach(asked)[1] * (_ATTENTION_BYTES if self.config.model == "gat" else 0)
        return self._activations * self._row * inner + draws

    def _scoring(self, asked: float) -> float:
        """A forward pass, as validation and infer make."""
        rows, entries = self._reach(asked, EVAL_FANOUT_FACTOR)
        attention = _ATTENTION_BYTES if self.config.model == "gat" else 0
        layers = self._row * asked * self._activations / 2 + attention * entries
        return (
            self._row * (rows + 3 * asked) + _ENTRY_BYTES * entries + layers + self._features(rows)
        )

    def _features(self, rows: float) -> float:
        size, share = self.graph.features, rows / self.graph.nodes
        entries = size.slot_entries * share
        slots = _drawn(entries, size.slot_values) if size.slot_values else 0
        inputs = 2 * rows * self.config.has_features
        return (
            _ENTRY_BYTES * entries
            + 8 * size.dense_values * share
            + self._row * (inputs + 2 * slots)
        )

    def _reach(
        self, rows: float, first_factor: int = 1, layers: int | None = None
    ) -> tuple[float, float]:
        """The rows that a sample around so many nodes takes in, and its draws."""
        graph, fan_outs, draws = self.graph, self._recipe.fan_outs, 0.0
        directions = sum(one.sources for one in graph.directions.values()) / graph.nodes
        for layer in range(self._recipe.layers if layers is None else layers):
            fan_out = fan_outs[min(layer, len(fan_outs) - 1)] * (1 if layer else first_factor)
            draws += rows * directions * fan_out
            # Draws repeat once they near a node's degree.
            degree = graph.stored_edges / graph.nodes
            rows = self._distinct(rows * (1 + _drawn(directions * fan_out, degree)))
        return rows, draws

    def _distinct(self, draws: float) -> float:
        return _drawn(draws, self.graph.nodes)


def _drawn(draws: float, choices: float) -> float:
    """How many different ones turn up."""
    return -choices * math.expm1(-draws / choices)
