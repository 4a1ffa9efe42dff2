"""Estimates the memory, time and traffic of the ranking models."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from shardwalk.arrays import padded_width
from shardwalk.models.als.method import Als
from shardwalk.models.ranking.matrix import BLOCK_ENTRIES, can_hold
from shardwalk.models.ranking.method import AdamMethod, Method
from shardwalk.models.ranking.split import TABLE_SHARE, columns_that_fit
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
# The passes that add up degrees and weights, for each entry.
_SURVEY_NANOSECONDS = 12
# Weights and whitening may each call for a second trial. Each further relation takes one more.
_TRIALS = 1.3
# Saving and exporting one value of a vector.
_WRITING_NANOSECONDS = 60
# The messages of one worker's exchanges, with their copies.
_ROUND_BYTES = 20 * MIB


@dataclass(frozen=True)
class RankingFootprint(JobFootprint):
    """The cost of the dearest of the methods, since any of them may be chosen."""

    methods: Sequence[type[Method]] = ()
    is_quick: bool = False

    @property
    def row_traffic(self) -> float:
        """An episode's rows are staged beside the old ones. Each worker has rounds under way."""
        servers = max(1, self.on.param_servers)
        return self.table_bytes(servers) + _ROUND_BYTES * math.ceil(self.on.workers / servers)

    def training(self, local_graph: bool) -> float:
        graph, row, members = self.graph, self._row, self.on.workers
        matrix = self._matrix(local_graph)
        if self.on.param_servers and members > 1:
            room = TABLE_SHARE * self.on.memory
            arrays = max(one.member_bytes(graph, row, members, room) for one in self._suited)
            return max(matrix + arrays + 2 * _ROUND_BYTES, self._trials)
        # A lone worker of parameter servers works on its own copy of the tables.
        copies = self.table_bytes(1) + 32 * MIB if self.on.param_servers else 0
        # A step's memory is still held while a checkpoint is written.
        steps = max(one.working_bytes(graph, row) for one in self._suited)
        saving = 0 if self.on.param_servers else self.parts / 2
        return max(matrix + copies + steps + saving, self._trials)

    @property
    def exporting(self) -> float:
        nodes, width = self.graph.nodes, self._row // 4
        matrix = self._matrix(local_graph=not self.on.param_servers)
        if self.config.eval and self.config.eval.hold_out:
            # The export trains on the held-out edges, in tables of its own.
            steps = max(one.working_bytes(self.graph, self._row) for one in self._suited)
            return matrix + self.table_bytes(1) + max(self.parts, steps)
        if any(one.propagates for one in self.methods) or self._is_timed:
            # Of a table that is too large, only a slice at a time is in memory.
            table = 4 * nodes * columns_that_fit(nodes, width, self.on.memory)
            return matrix + table + max(self.parts, 2.5 * table)
        return self.parts

    @property
    def train_nanoseconds(self) -> float:
        """It includes validation and the export."""
        graph, config, sample = self.graph, self.config, self._sample
        trials = sum(one.trial_steps * one.step_cost(sample, config) for one in self._suited)
        trials += Als.steps * Als.step_cost(sample, config)
        trials *= _TRIALS + len(graph.relations) - 1
        whole = max(
            (config.epochs or one.steps_for(graph.edges)) * one.step_cost(graph, config)
            + one.fixed_cost(graph, config)
            for one in self._suited
        )
        whole += _WRITING_NANOSECONDS * config.embed_size * graph.nodes
        return whole + _SURVEY_NANOSECONDS * graph.stored_edges + trials * self._validates

    @property
    def wire_bytes(self) -> int:
        graph, workers, table = self.graph, self.on.workers, self.graph.nodes * self._row / 2
        steps = self.config.epochs or max(one.steps_for(graph.edges) for one in self.methods)
        # Each worker reads the edges once if it can hold them, and so does the export.
        passes = (workers + 1) * (1 if can_hold(graph.stored_edges, self.on.memory) else 4 + steps)
        # ALS sends each row to every worker. A step of Adam has four exchanges, in and out.
        rows = Als.steps * workers * table * (workers > 1)
        if any(issubclass(one, AdamMethod) for one in self.methods):
            rows += steps * 8 * table * (1 - 1 / workers)
        rows += 5 * self.checkpoint * bool(self.on.param_servers)
        return round(self._entry * graph.stored_edges * passes + rows)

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
        given = relation, self.graph.types, self._row, self.on.memory
        return [one for one in self.methods if one.suits(*given)] or list(self.methods)

    @property
    def _row(self) -> int:
        return 4 * padded_width(self.config.embed_size)

    @property
    def _entry(self) -> int:
        # The repeats of a log with times become weights.
        is_weighted = self._is_timed or any(one.weighted for one in self.graph.relations.values())
        return 4 + 4 * is_weighted + self._is_timed

    def _matrix(self, local_graph: bool) -> float:
        entries, nodes = self.graph.stored_edges, self.graph.nodes
        blocks = min(entries, 4 * BLOCK_ENTRIES * self.threads(self.on.workers))
        # One direction is there twice while its blocks are joined.
        held = 1.5 * entries * (not local_graph and can_hold(entries, self.on.memory))
        return (self._entry + _UNPACKING_BYTES) * blocks + self._entry * held + _NODE_BYTES * nodes

    @property
    def _sample(self) -> GraphSize:
        graph = self.graph
        edges = sample_edges(
            graph.edges, graph.nodes, self.config, self.threads(self.on.workers), self.on.memory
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
