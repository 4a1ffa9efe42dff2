"""Estimates the memory, time and traffic of the ranking models."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardwalk.arrays import padded_width
from shardwalk.models.ranking.matrix import BLOCK_ENTRIES
from shardwalk.models.ranking.method import Method
from shardwalk.models.ranking.validation import sample_edges
from shardwalk.sizing.graph_size import GraphSize
from shardwalk.sizing.job_footprint import JobFootprint
from shardwalk.sizing.shard_footprint import MIB

# Degrees, factors and offsets, for each node.
_NODE_BYTES = 60
# A validation graph in both directions, and the arrays that it is sorted through.
_SAMPLE_EDGE_BYTES = 40
# What merging the repeats takes, for each entry.
_UNPACKING_BYTES = 9
_UNPACK_NANOSECONDS = 8
MAX_UNPACKED_ENTRIES = 1 << 25


@dataclass(frozen=True)
class RankingFootprint(JobFootprint):
    """The cost of the dearest of the methods, since any of them may be chosen."""

    methods: Sequence[type[Method]] = ()
    is_quick: bool = False

    @property
    def row_traffic(self) -> float:
        return 32 * MIB

    def training(self, local_graph: bool) -> float:
        # A worker of parameter servers works on its own copy of the tables.
        copies = 1.3 * self.table_bytes(1) + 32 * MIB if self.on.param_servers else 0
        # A step's memory is still held while a checkpoint is written.
        steps = max(one.working_bytes(self.graph, self._row) for one in self._suited)
        saving = 0 if self.on.param_servers else self.parts / 2
        return max(self._matrix + copies + steps + saving, self._trials)

    @property
    def exporting(self) -> float:
        table = self.graph.nodes * self._row
        if self.config.eval and self.config.eval.hold_out:
            # The export trains on the held-out edges, in tables of its own.
            steps = max(one.working_bytes(self.graph, self._row) for one in self._suited)
            return self._matrix + self.table_bytes(1) + max(self.parts, steps)
        if any(one.propagates for one in self.methods) or self._is_timed:
            return self._matrix + table + max(self.parts, 2.5 * table)
        return self.parts

    @property
    def train_seconds(self) -> float:
        """One worker at a time makes the steps, so more workers do not shorten the job."""
        seconds = self.train_nanoseconds / 1e9 / self.threads(self.on.workers)
        return min(seconds, self.config.max_time or seconds)

    @property
    def train_nanoseconds(self) -> float:
        def job(method: type[Method], graph: GraphSize, steps: int) -> float:
            unpacking = _UNPACK_NANOSECONDS * (graph.stored_edges > MAX_UNPACKED_ENTRIES)
            passes, nanoseconds = method.step_cost(graph, self.config)
            return steps * (nanoseconds + passes * unpacking * graph.stored_edges)

        trials = sum(job(one, self._sample, one.trial_steps) for one in self._suited)
        whole = max(job(one, self.graph, self.config.epochs or one.steps) for one in self._suited)
        return whole + trials * self._validates

    @property
    def wire_bytes(self) -> int:
        steps = self.config.epochs or max(one.steps for one in self.methods)
        passes = max(one.step_cost(self.graph, self.config)[0] for one in self.methods)
        is_held = self.graph.stored_edges <= MAX_UNPACKED_ENTRIES
        edges = (
            self._entry * self.graph.stored_edges * (self.on.workers if is_held else steps * passes)
        )
        return round(edges + 2 * (steps + 1) * self.checkpoint * bool(self.on.param_servers))

    @property
    def _validates(self) -> bool:
        [first, *others] = self.graph.relations.values()
        return not self.is_quick or bool(others) or first.weighted or first.timed

    @property
    def _is_timed(self) -> bool:
        return any(one.timed for one in self.graph.relations.values())

    @property
    def _suited(self) -> list[type[Method]]:
        relation = next(iter(self.graph.relations))
        sources = self.graph.types[relation.source]
        return [one for one in self.methods if one.suits(relation, sources)] or list(self.methods)

    @property
    def _row(self) -> int:
        return 4 * padded_width(self.config.embed_size)

    @property
    def _entry(self) -> int:
        # The repeats of a log with times become weights.
        is_weighted = self._is_timed or any(one.weighted for one in self.graph.relations.values())
        return 4 + 4 * is_weighted + self._is_timed

    @property
    def _matrix(self) -> float:
        entries = self.graph.stored_edges
        if entries > MAX_UNPACKED_ENTRIES:
            entries = 4 * BLOCK_ENTRIES * self.threads(self.on.workers)
        return (self._entry + _UNPACKING_BYTES) * entries + _NODE_BYTES * self.graph.nodes

    @property
    def _sample(self) -> GraphSize:
        graph = self.graph
        edges = sample_edges(
            graph.edges, self.config, self.threads(self.on.workers), self.on.memory
        )
        # The sample has fewer sources, but soon meets most of the items.
        return graph.scaled(edges, round(graph.nodes * (edges / graph.edges) ** 0.5))

    @property
    def _trials(self) -> float:
        if not self._validates:
            return 0
        sample = self._sample
        steps = max(one.working_bytes(sample, self._row) for one in self._suited)
        return _SAMPLE_EDGE_BYTES * sample.edges + 3 * sample.nodes * self._row + steps
