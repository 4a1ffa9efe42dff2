"""Cuts a skip-gram job into episodes, partitions and slices. The estimate reads it too."""

import math
from dataclasses import dataclass
from itertools import accumulate

from shardwalk.arrays import padded_width
from shardwalk.formats.job import MAX_UNITS, Plan
from shardwalk.rpc.graph_pb2 import PairGrid

# One call makes about this many pairs. Each step of its walks is a call to every other server, so
# a larger cluster makes more at once.
_LOCAL_CHUNK_PAIRS, _CHUNK_PAIRS_PER_SERVER, _MAX_CHUNK_PAIRS = 1 << 18, 1 << 22, 1 << 26
_MAX_CHUNK_NODES = 1 << 24
_LOCAL_CHUNKS_PER_THREAD = 16
# With fewer episodes, a partition trains too long between exchanges, and quality falls.
_MIN_EPISODES, _MIN_EPISODES_OF_MANY, FEW_PARTS = 4, 5, 4
_MAX_EPISODES = 24
_EPISODE_PAIRS_PER_THREAD = 1 << 25
_ROW_BYTES_PER_PAIR = 2
# The calls that move a partition cost about a twentieth of what so many pairs do.
_BUCKET_PAIRS = 1 << 19
# A smaller partition arrives too soon for its transfer to be worth hiding.
_HALVED_BYTES = 4 << 20
# A bucket with more pairs than this for each output row touches nearly all of them.
DENSE_PAIRS_PER_ROW = 3
# The shares of a worker's memory that its partitions and its pairs may take.
_PARTITION_SHARE, _PAIR_SHARE = 0.4, 0.3
_MIN_PROBE_WALKS = 2000
_SMALL_TABLE_BYTES = 32 << 20
_SLICE_BYTES = 1 << 20
# A cell's size takes a byte on the wire, and four in the worker.
_MIN_CELL_PAIRS = 8
# Past this many groups of outputs, it shows in the vectors which negatives an input has met.
_FEW_GROUPS = 9
_CACHED_BYTES = 16 << 20
_MIN_SLICE_ROWS, _SHARED_SLICE_ROWS = 128, 1024


@dataclass(frozen=True)
class WalkJob:
    """The sizes that decide how a job is cut."""

    type_counts: tuple[int, ...]
    columns: int
    walks: int
    walk_len: int
    window: int
    graph_servers: int
    """It is 0 for a graph in this process."""

    @property
    def nodes(self) -> int:
        return sum(self.type_counts)

    @property
    def pairs_per_walk(self) -> float:
        """The mean for a walk that meets no dead end."""
        distances = range(1, min(self.window + 1, self.walk_len))
        return sum(2 * (self.walk_len - d) * (self.window + 1 - d) for d in distances) / self.window

    @property
    def pairs(self) -> float:
        return self.walks * self.pairs_per_walk

    def local_plan(self, threads: int) -> Plan:
        """Plan for one worker. Episodes bound the pairs in memory, and what a restart repeats."""
        pairs = _LOCAL_CHUNK_PAIRS * _LOCAL_CHUNKS_PER_THREAD * threads
        return Plan(self.walks, max(1, int(pairs / self.pairs_per_walk)), probe_size=self._probe)

    def shared_plan(self, workers: int, threads: int, memory: int) -> Plan:
        """Plan as many episodes as traffic allows, and more parts and episodes if memory needs."""
        min_parts = math.ceil(self.held_row_bytes(1) / (_PARTITION_SHARE * memory))
        parts = min(max(workers, min_parts, 2), MAX_UNITS)
        shift = int(self.partition_bytes(parts) >= _HALVED_BYTES)
        affordable = min(
            # A very long job gets more episodes, so that it does not hold minutes of pairs at once.
            max(_MAX_EPISODES, self.pairs / (_EPISODE_PAIRS_PER_THREAD * workers * threads)),
            self.pairs * _ROW_BYTES_PER_PAIR / self.episode_row_bytes(parts, in_8_bits=False),
            self.pairs / (_BUCKET_PAIRS * (parts * parts << shift)),
        )

        def held(episodes: int) -> float:
            count = math.ceil(self.walks / episodes)
            grid = self.grid(parts if workers > 1 else min_parts, shift, count, threads)
            return self.held_pair_bytes(grid, count)

        episodes = max(
            _MIN_EPISODES if parts <= FEW_PARTS else _MIN_EPISODES_OF_MANY, int(affordable)
        )
        while episodes < self.walks and (excess := held(episodes) / (_PAIR_SHARE * memory)) > 1:
            episodes = math.ceil(episodes * excess)
        return Plan(
            self.walks,
            math.ceil(self.walks / episodes),
            least_units=min(min_parts, MAX_UNITS),
            output_shift=shift,
            probe_size=self._probe,
        )

    def chunk_walks(self, count: int) -> int:
        """Return how many of an episode's `count` walks one call makes."""
        servers = self.graph_servers
        pairs = _CHUNK_PAIRS_PER_SERVER * max(2, servers) if servers else _LOCAL_CHUNK_PAIRS
        per_walk = self.walk_len * min(self.window + 1, self.walk_len)
        most = min(min(pairs, _MAX_CHUNK_PAIRS) / per_walk, _MAX_CHUNK_NODES / self.walk_len)
        calls = math.ceil(count / max(1, int(most)))
        return math.ceil(count / calls) if calls else 1

    def grid(self, parts: int, output_shift: int, count: int, threads: int) -> PairGrid:
        """Choose the slices for an episode of `count` walks. A small type gets fewer of them."""
        outputs = parts << output_shift
        slices = self._slices(parts, outputs, count, threads)
        bounds = []
        for first, rows in zip(accumulate((0, *self.type_counts)), self.type_counts, strict=False):
            used = min(slices, max(1, rows // outputs // _MIN_SLICE_ROWS))
            bounds += [first + rows * min(number, used) // used for number in range(slices)]
        bounds.append(self.nodes)
        return PairGrid(inputs=parts, output_shift=output_shift, slices=slices, bounds=bounds)

    def draws_inputs(self, grid: PairGrid) -> bool:
        """Whether negatives get inputs of their own, which are cheap only while they are cached."""
        is_cached = self.partition_bytes(grid.inputs * grid.slices) <= _CACHED_BYTES
        return is_cached and (grid.inputs << grid.output_shift) * grid.slices > _FEW_GROUPS

    def partition_bytes(self, parts: int) -> int:
        return math.ceil(self.nodes / parts) * padded_width(self.columns) * 4

    def held_row_bytes(self, parts: int) -> int:
        """Size the rows that a worker holds: an input partition, and as many outputs."""
        return 2 * self.partition_bytes(parts)

    def held_pair_bytes(self, grid: PairGrid, count: int) -> float:
        """Size a worker's pairs: those of an episode of `count` walks, and those of the next."""
        episodes = 2 if self.graph_servers else 1
        return episodes * self.episode_pair_bytes(grid, count, cell_bytes=5) / grid.inputs

    def episode_pair_bytes(self, grid: PairGrid, count: int, cell_bytes: int = 1) -> float:
        """Size all the workers' blocks of pairs, by default as they travel."""
        rows = max(b - a for a, b in zip(grid.bounds, grid.bounds[1:], strict=False))
        bits = 2 * math.ceil(rows / grid.inputs).bit_length() - grid.output_shift
        cells = ((len(grid.bounds) - 1) * grid.inputs) ** 2 << grid.output_shift
        chunks = math.ceil(count / self.chunk_walks(count))
        return count * self.pairs_per_walk * bits / 8 + chunks * cells * cell_bytes

    def episode_row_bytes(self, parts: float, in_8_bits: bool) -> float:
        """Size an episode's rows, there and back: the inputs once, the outputs for each part."""
        output = self.columns + 4 if in_8_bits else 2 * self.columns
        return 2 * self.nodes * (2 * self.columns + parts * output)

    def needs_8_bits(self, parts: int, count: int) -> bool:
        """Whether in 16 bits the rows would be too much of the traffic."""
        allowed = _ROW_BYTES_PER_PAIR * count * self.pairs_per_walk
        return self.episode_row_bytes(parts, in_8_bits=False) > 1.05 * allowed

    def _slices(self, parts: int, outputs: int, count: int, threads: int) -> int:
        rows = max(self.type_counts) // outputs
        if parts == 1:
            # Threads keep to different slices of a small table. They seldom collide in a large one,
            # where one worker's short episodes find more rows in cache in the order of the walks.
            is_contended = threads > 1 and self.partition_bytes(1) <= _SMALL_TABLE_BYTES
            return max(1, min(threads + 1, _FEW_GROUPS, rows // _MIN_SLICE_ROWS) * is_contended)
        # All workers must choose alike, whatever their threads, so that walks are cut once.
        slices = min(_FEW_GROUPS, rows // _SHARED_SLICE_ROWS)
        if count * self.pairs_per_walk / outputs >= 2 * self.nodes:
            largest = self.partition_bytes(parts) * max(self.type_counts) / self.nodes
            slices = max(slices, math.ceil(1.001 * largest / _SLICE_BYTES))
        cells = self.chunk_walks(count) * self.pairs_per_walk / _MIN_CELL_PAIRS
        return max(1, min(slices, int(math.sqrt(cells / parts / outputs) / len(self.type_counts))))

    @property
    def _probe(self) -> int:
        """With fewer walks than this, moving the tables would hide the true speed of training."""
        return max(self.nodes // 4, _MIN_PROBE_WALKS)
