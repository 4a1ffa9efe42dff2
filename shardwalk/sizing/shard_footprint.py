"""Estimates what a graph costs the process that loads and holds it, in bytes of resident memory."""

from dataclasses import dataclass
from functools import cached_property

from shardwalk.config.schema import Relation
from shardwalk.sizing import limits
from shardwalk.sizing.graph_size import DirectionSize, FeatureSize, GraphSize

MIB = 1 << 20
# Every process holds Python, numpy and our own modules. One that uses the network also has gRPC.
PROCESS_BYTES = 46 * MIB
NETWORK_BYTES = 18 * MIB
_READER_BYTES = 7 * MIB
_LIST_START_BYTES, _ALIAS_BYTES = 16, 8
# An id table's buckets of 64 bytes hold from 1.75 to 3.5 ids each.
_ID_TABLE_BYTES = 30
# An id's record without its counts, and its place among the records.
_ID_RECORD_BYTES = 16
# What the numbering of a block holds for each of its ids.
_NUMBERING_BYTES = 130
_SLOT_VALUE_BYTES = 24
# An edge's time as the store keeps it, and as a spill does.
_TIME_BYTES, _SPILT_TIME_BYTES = 2, 8


@dataclass(frozen=True)
class ShardFootprint:
    """The cost of the fullest of `servers` shards, without the process around it."""

    graph: GraphSize
    servers: int
    threads: int
    mapped: bool = False
    """Whether to leave out the adjacency lists, which can be paged out to a cache file."""

    @property
    def adjacency(self) -> int:
        lists = sum(map(_adjacency, self.graph.directions.values()))
        times = sum(_TIME_BYTES * one.edges for one in self.graph.relations.values() if one.timed)
        return round(self._share * (lists + times))

    @property
    def node_data(self) -> int:
        """The ids and weighted degrees, which are the server's own unless there are features."""
        graph = self.graph
        degrees = sum(
            one.sources + one.destinations * (not graph.symmetry)
            for one in graph.directions.values()
        )
        holders = self.servers if graph.features == FeatureSize() else 1
        return round(graph.nodes * (graph.id_length + 8) / holders + 4 * degrees / self.servers)

    @property
    def at_rest(self) -> int:
        """The size of the finished shard, which is also that of its cache file."""
        return self.adjacency + self.node_data

    @property
    def resident(self) -> int:
        """What stays in memory once the load has ended."""
        return self._features + (self.node_data if self.mapped else self.at_rest)

    @property
    def loading(self) -> int:
        """The peak over the stages of a load."""
        last_stages = self.resident + max(self._packing, self._reading_features)
        return max(self.reading, self._numbering, last_stages)

    @property
    def spill(self) -> int:
        """The peak on disk of a server that reads all the input, as one that was lost may."""
        return self.spill_among(1)

    def spill_among(self, readers: int) -> int:
        """The peak on disk. The logs shrink as the bins grow, and the ids stay throughout."""
        graph = self.graph
        logs = sum(
            one.edges * _record_bytes(one.weighted, one.timed) for one in graph.relations.values()
        )
        bins = sum(one.edges * self._bin_record_bytes(d) for d, one in graph.directions.items())
        if not graph.symmetry:
            bins += sum(one.edges * 12 for one in graph.relations.values() if one.weighted)
        # An id has a record in each segment that has met it, so at worst one for each of its edges.
        is_cut = self.servers > 1 and graph.nodes > limits.segment_ids(graph.edges, self.servers)
        records = 2 * graph.edges / readers if is_cut else graph.nodes
        counts = self._counts / max(1, graph.nodes)
        ids = records * (_ID_RECORD_BYTES + 4 + counts + graph.text_ids * graph.id_length)
        ids += graph.nodes / readers * (graph.id_length + 8 + counts)
        return round(max(logs / readers, bins * self._share) + ids)

    def _bin_record_bytes(self, direction: Relation) -> int:
        one, declared = self.graph.directions[direction], self.graph.relations.get(direction)
        bits = limits.bin_shift(one.sources, one.edges) + (one.destinations - 1).bit_length()
        return _record_bytes(one.weighted, bool(declared and declared.timed)) - 4 * (bits <= 32)

    @cached_property
    def _share(self) -> float:
        """The fullest server's share of the edges. A hub is never split, so it may exceed 1/n."""
        graph = self.graph
        hub = max(one.largest_degree for one in graph.directions.values())
        hub_share = hub / max(1, graph.stored_edges)
        return min(1.0, max(1 / self.servers + hub_share / 2, hub_share))

    @property
    def _features(self) -> int:
        size = self.graph.features
        owned = 4 * size.slot_entries + 2 * size.dense_values
        return round(owned / self.servers) + _SLOT_VALUE_BYTES * size.slot_values

    @property
    def _reading_features(self) -> int:
        """The peak while features are read. All lines are held, and then sorted by node."""
        size = self.graph.features
        if size == FeatureSize():
            return 0
        owned = 32 * size.slot_entries + 4 * size.dense_values
        indexes = _ID_TABLE_BYTES * (self.graph.nodes + size.slot_values)
        return round(owned / self.servers) + indexes + self.threads * _READER_BYTES

    @property
    def _counts(self) -> int:
        """Each relation's degrees at both ends."""
        types = self.graph.types
        return sum(4 * (types[one.source] + types[one.destination]) for one in self.graph.relations)

    @property
    def reading(self) -> int:
        """The peak of the scan, when the id tables grow or are written out."""
        graph = self.graph
        held = limits.segment_ids(graph.edges, self.servers) if self.servers > 1 else graph.nodes
        tables = graph.nodes * (_ID_TABLE_BYTES + graph.text_ids * (graph.id_length + 8))
        growing = max(graph.types.values()) * _ID_TABLE_BYTES / 2
        written = graph.nodes * (_ID_RECORD_BYTES + graph.text_ids * graph.id_length) + self._counts
        peak = tables + self._counts + max(growing, written)
        return round(peak * min(1, held / max(1, graph.nodes)) + self.threads * _READER_BYTES)

    @property
    def _numbering(self) -> int:
        ids = self.threads * limits.BLOCK_IDS * max(2, self.servers) / 2
        return round(min(ids, self.graph.nodes) * (_NUMBERING_BYTES + 2 * self.graph.id_length))

    @property
    def _packing(self) -> int:
        def scratch(direction: Relation) -> float:
            one = self.graph.directions[direction]
            size = one.edges * 2 ** limits.bin_shift(one.sources, one.edges) / max(1, one.sources)
            held = min(one.edges * self._share, self.threads * size) + max(
                0, one.largest_degree - size
            )
            # The records as they were fetched, and twice more for the sort.
            return (
                held * (limits.bins_a_fetch(self.servers) + 2) * self._bin_record_bytes(direction)
            )

        return round(max(map(scratch, self.graph.directions)))


def _record_bytes(weighted: bool, timed: bool) -> int:
    return 8 + 4 * weighted + _SPILT_TIME_BYTES * timed


def _adjacency(one: DirectionSize) -> int:
    starts = _LIST_START_BYTES * one.sources
    return starts + one.packed_bytes + _ALIAS_BYTES * one.edges * one.weighted
