"""Estimates what a graph costs the process that loads and holds it, in bytes of resident memory."""

from dataclasses import dataclass
from functools import cached_property

from shardwalk.sizing import limits
from shardwalk.sizing.graph_size import DirectionSize, FeatureSize, GraphSize, feeds_of

MIB = 1 << 20
# Every process holds Python, numpy and our own modules. One that uses the network also has gRPC.
PROCESS_BYTES = 46 * MIB
NETWORK_BYTES = 18 * MIB
_READER_BYTES = 7 * MIB
_LIST_START_BYTES, _ALIAS_BYTES = 16, 8
# An id table's 16-byte slots are between a third and a half full.
_ID_TABLE_BYTES = 40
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
        """The ids and weighted degrees, which every server keeps for every node."""
        graph = self.graph
        degrees = sum(
            one.sources + one.destinations * (not graph.symmetry)
            for one in graph.directions.values()
        )
        return round(graph.nodes * (graph.id_length + 8)) + 4 * degrees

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
        """The peak on disk: the edges that have still to be read, and one direction's bins."""
        graph, record = self.graph, limits.spill_record_bytes
        logs = {
            relation: one.edges * (record(one.weighted) + _SPILT_TIME_BYTES * one.timed)
            for relation, one in graph.relations.items()
        }
        reads = dict.fromkeys(logs, 1 + graph.symmetry)
        peak = unread = float(sum(logs.values()))
        for direction, size in graph.directions.items():
            bins = 0.0
            for relation, is_reversed in feeds_of(direction, graph.symmetry):
                if relation in reads:
                    reads[relation] -= 1
                    feed = graph.relations[relation]
                    times = _SPILT_TIME_BYTES * (feed.timed and not is_reversed)
                    bins += feed.edges * (record(size.weighted) + times) * self._share
                    unread -= 0 if reads[relation] else logs[relation]
                    peak = max(peak, bins + unread)
        return round(peak)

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
    def _tables(self) -> float:
        """The id tables, and each relation's counts at both ends."""
        graph = self.graph
        counts = sum(
            (graph.types[relation.source] + graph.types[relation.destination]) * (8 << one.weighted)
            for relation, one in graph.relations.items()
        )
        return graph.nodes * (_ID_TABLE_BYTES + graph.text_ids * (graph.id_length + 8)) + counts

    @property
    def reading(self) -> int:
        growing = max(self.graph.types.values()) * _ID_TABLE_BYTES * 2 / 3
        return round(self._tables + growing + self.threads * _READER_BYTES)

    @property
    def _numbering(self) -> int:
        sorting = max(self.graph.types.values()) * (16 + 4 + 1 + self.graph.id_length + 8)
        return round(self._tables + sorting)

    @property
    def _packing(self) -> int:
        def scratch(one: DirectionSize) -> float:
            owned = round(one.edges * self._share)
            size = limits.BIN_EDGES * limits.bin_growth(one.edges)
            held = min(owned, self.threads * size) + max(0, one.largest_degree - size)
            return (
                held * 2 * limits.spill_record_bytes(one.weighted) + 2 * one.sources * self._share
            )

        return round(4 * self.graph.nodes + max(map(scratch, self.graph.directions.values())))


def _adjacency(one: DirectionSize) -> int:
    starts = _LIST_START_BYTES * one.sources
    return starts + one.packed_bytes + _ALIAS_BYTES * one.edges * one.weighted
