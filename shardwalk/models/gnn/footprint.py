"""Estimates the memory, time and traffic that a gradient model adds. It imports no torch."""

import math
import sys
from dataclasses import dataclass
from functools import cached_property

from shardwalk.arrays import MESSAGE_BYTES
from shardwalk.graph.spmm_buffers import most_columns
from shardwalk.models.gnn import cost
from shardwalk.models.gnn.architecture import Architecture
from shardwalk.models.gnn.cost import ENTRY_BYTES
from shardwalk.models.gnn.hyperparams import GROUP_PAIRS, Hyperparams, fan_outs_of, infer_batch
from shardwalk.models.gnn.propagation import choose_propagation
from shardwalk.models.gnn.schedule import FIRST_GUESS_EPOCHS
from shardwalk.models.gnn.validation import MAX_CANDIDATES
from shardwalk.models.gnn.validation_split import MAX_SOURCES
from shardwalk.sizing.job_footprint import JobFootprint
from shardwalk.sizing.limits import AGGREGATOR_POOL_BYTES
from shardwalk.sizing.shard_footprint import MIB

# What torch's libraries take once they have run a forward pass. Training adds the code of the
# backward pass, and validation's scratch space.
_TORCH_BYTES, _TORCH_TRAINING_BYTES = 215 * MIB, 325 * MIB
_ATTENTION_BYTES = 100


@dataclass(frozen=True, kw_only=True)
class GradientFootprint(JobFootprint):
    """The footprint of the models that torch trains."""

    architecture: Architecture

    @property
    def unavoidable(self) -> JobFootprint:
        # A gradient model cuts its own work to fit, so only the graph and the tables count.
        return JobFootprint(self.config, self.graph, self.on, self.mapped, self.tables)

    @property
    def serving(self) -> float:
        return 6 * MIB + self._slice + 5 * min(MESSAGE_BYTES, self._slice)

    @property
    def row_traffic(self) -> float:
        rows = self._step_rows / max(1, self.on.param_servers)
        return 4 * MIB + 6 * min(MESSAGE_BYTES, rows * self._row) * self.on.workers

    @property
    def aggregating(self) -> float:
        # The cache and the sum each grow by doubling. Every worker has a gather and a push under
        # way, each as a message and as decoded rows.
        rows = self._step_rows * self.on.workers
        pool = min(AGGREGATOR_POOL_BYTES, 4 * min(rows, self.rows) * self._row)
        return 4 * MIB + pool + 4 * rows * self._row

    def training(self, local_graph: bool) -> float:
        graph, activations = self.graph, self.architecture.activations
        by_node = 28 * graph.nodes + self.catalogues * self.architecture.takes_catalogues(
            self.config
        )
        batch = self._batch_nodes * self._row
        if self._is_full:
            tables = (10 + activations) * graph.nodes * self._row / self.on.workers
            whole = ENTRY_BYTES * graph.stored_edges + tables + self._features(graph.nodes)
            return _TORCH_TRAINING_BYTES + by_node + batch + whole
        asked = self._distinct(self._batch_nodes)
        step = batch + self._row * (5 * asked + 4 * self._step_rows)
        step += self._encoding(asked) + 2 * self._features(self._step_rows)
        validated = self._distinct(MAX_SOURCES + MAX_CANDIDATES)
        return _TORCH_TRAINING_BYTES + by_node + max(step, self._scoring(validated))

    @property
    def exporting(self) -> float:
        nodes, config = self.graph.nodes, self.config
        propagating = self.parts + 2.5 * self._slice + 12 * nodes
        if self.architecture.exports_without_torch(config):
            return propagating
        at_once = min(nodes, infer_batch(config, self._sizes.layers))
        slots = self.graph.features.slot_values * self._row
        if self.architecture.is_decoupled:
            return _TORCH_BYTES + slots + propagating + self._features(at_once)
        return _TORCH_BYTES + slots + self.parts + 28 * nodes + self._scoring(at_once)

    @property
    def train_nanoseconds(self) -> float:
        pairs, layers = self._step_pairs, self._sizes.layers
        if self._is_full:
            step = cost.full_nanoseconds(pairs, 1, layers, self.graph.stored_edges)
        else:
            step = cost.sampled_nanoseconds(pairs, self._step_rows)
        return self._steps * step * (0.5 + self.config.embed_size / 128)

    @property
    def wire_bytes(self) -> int:
        # Rows go in 16 bits, there and back, and infer sends each layer to every graph server.
        rows = self._step_rows * (self._row + 8) * bool(self.on.param_servers)
        draws = 0 if self._is_full else self._reach(self._distinct(self._batch_nodes))[1]
        layers = self._sizes.layers * self.graph.nodes * self._row * (self.on.graph_servers + 1)
        return round(self._steps * (rows + 14 * draws) + layers)

    @cached_property
    def _is_full(self) -> bool:
        config, summary, shared = self.config, self.graph.summary, bool(self.on.param_servers)
        # A job that insists on full propagation is sized even if it cannot fit.
        memory = sys.maxsize if config.propagation == "full" else self.on.memory
        return choose_propagation(config, self.architecture, summary, shared, memory).is_full

    @cached_property
    def _sizes(self) -> Hyperparams:
        return Hyperparams.of(self.config, self.architecture, self.graph.summary, self._is_full)

    @property
    def _row(self) -> int:
        return 4 * self.config.embed_size

    @property
    def _slice(self) -> int:
        """The bytes of the columns that infer propagates at a time."""
        return 4 * self.graph.nodes * min(self.config.embed_size, most_columns(self.graph.nodes))

    @property
    def _step_pairs(self) -> int:
        is_asynchronous = bool(self.on.param_servers) and not self._is_full
        return self._sizes.step_pairs(self.on.workers, is_asynchronous)

    @property
    def _steps(self) -> float:
        epochs = self.config.epochs or FIRST_GUESS_EPOCHS
        return epochs * self._sizes.epoch_groups * GROUP_PAIRS / self._step_pairs

    @property
    def _batch_nodes(self) -> float:
        groups = math.ceil(self._step_pairs / GROUP_PAIRS)
        return 2 * self._step_pairs + groups * self._sizes.negatives

    @property
    def _step_rows(self) -> float:
        if self._is_full:
            return self.graph.nodes
        return self._reach(self._distinct(self._batch_nodes))[0]

    @property
    def _attention_bytes(self) -> int:
        return _ATTENTION_BYTES * self.architecture.has_edge_attention

    def _encoding(self, asked: float) -> float:
        """Size what the neural layers keep for the backward pass."""
        if self.architecture.is_decoupled:
            return self.architecture.activations * self._row * self._reach(asked)[0]
        inner = sum(self._reach(asked, layers=n)[0] for n in range(self._sizes.layers))
        draws = self._reach(asked)[1] * self._attention_bytes
        return self.architecture.activations * self._row * inner + draws

    def _scoring(self, asked: float) -> float:
        """Size a forward pass over `asked` nodes, as validation and infer make it."""
        rows, entries = self._reach(asked, evaluating=True)
        layers = (
            self._row * asked * self.architecture.activations / 2 + self._attention_bytes * entries
        )
        return (
            self._row * (rows + 3 * asked) + ENTRY_BYTES * entries + layers + self._features(rows)
        )

    def _features(self, rows: float) -> float:
        size, share = self.graph.features, rows / self.graph.nodes
        entries = size.slot_entries * share
        slots = _drawn(entries, size.slot_values) if size.slot_values else 0
        inputs = 2 * rows * self.architecture.takes_features(self.config)
        return (
            ENTRY_BYTES * entries + 8 * size.dense_values * share + self._row * (inputs + 2 * slots)
        )

    def _reach(
        self, rows: float, evaluating: bool = False, layers: int | None = None
    ) -> tuple[float, float]:
        """Estimate the rows and the draws of a neighbourhood that is sampled for `rows` nodes."""
        graph, draws = self.graph, 0.0
        directions = sum(one.sources for one in graph.directions.values()) / graph.nodes
        for fan_out in fan_outs_of(self.config, self._sizes.layers, evaluating)[:layers]:
            draws += rows * directions * fan_out
            # Draws repeat once they near a node's degree.
            degree = graph.stored_edges / graph.nodes
            rows = self._distinct(rows * (1 + _drawn(directions * fan_out, degree)))
        return rows, draws

    def _distinct(self, draws: float) -> float:
        return _drawn(draws, self.graph.nodes)


def _drawn(draws: float, choices: float) -> float:
    """Estimate how many different choices turn up among uniform draws."""
    return -choices * math.expm1(-draws / choices)
