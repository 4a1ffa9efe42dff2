"""The features of the nodes that one step reads."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import Floats, RowArray
from shardwalk.config.schema import NodeType
from shardwalk.formats.summary import FeatureSummary
from shardwalk.graph.client import GraphClient

Places = NDArray[np.intp]
# With this many edges, a node's own row and its features count alike. With few, a row of its own
# would only learn them by heart.
_EVEN_DEGREE = 20
_MAX_OWN_SHARE = 0.8


@dataclass(frozen=True)
class Features:
    slot_values: RowArray
    """Each once, by its number in the graph."""
    owners: RowArray
    members: RowArray
    """The node at owners[i] has slot_values[members[i]]."""
    dense: dict[str, tuple[Places, Floats]]
    """By type, for the nodes that have any."""
    has_any: NDArray[np.bool_]
    own_shares: Floats
    """How far each node's own row is trusted beside its features."""


class FeatureReader:
    """`trained` is what a model has learnt from, and `known` the slot values that it has met."""

    def __init__(
        self, graph: GraphClient, trained: FeatureSummary, known: NDArray[np.bool_] | None = None
    ) -> None:
        assert graph.summary.features is not None
        self._graph, self._now, self._trained, self._known = (
            graph,
            graph.summary.features,
            trained,
            known,
        )
        degrees = np.zeros(graph.summary.nodes, np.float32)
        for counted in graph.summary.directions:
            strengths, rows = (
                graph.strengths(counted.relation),
                graph.summary.type(counted.relation.source).rows,
            )
            degrees[rows.start : rows.stop] += strengths * np.float32(
                counted.edges / strengths.sum(dtype=np.float64)
            )
        self._degrees = degrees

    def of_rows(self, rows: RowArray, every_slot_value: bool = False) -> Features:
        groups = []
        for of_type in self._graph.summary.types:
            places = np.flatnonzero((rows >= of_type.first) & (rows < of_type.rows.stop))
            groups.append((of_type.name, places, rows[places] - np.uint32(of_type.first)))
        shares = self._degrees[rows] / (self._degrees[rows] + _EVEN_DEGREE)
        return self._read(np.minimum(shares, _MAX_OWN_SHARE), groups, every_slot_value)

    def of_loose(self, node_type: NodeType, numbers: range) -> Features:
        nodes = self._graph.summary.type(node_type).count + np.asarray(numbers, np.uint32)
        return self._read(
            np.zeros(len(nodes), np.float32), [(node_type, np.arange(len(nodes)), nodes)], False
        )

    def _read(
        self,
        own_shares: Floats,
        groups: Iterable[tuple[NodeType, Places, RowArray]],
        every_slot_value: bool,
    ) -> Features:
        owners, values, dense = [np.empty(0, np.uint32)], [np.empty(0, np.uint32)], {}
        has_any = np.zeros(len(own_shares), bool)
        for name, places, nodes in groups:
            if name in self._now.types and len(nodes):
                slots, numbers = self._graph.features(name, nodes)
                kept = slice(None) if self._known is None else self._known[slots.indices]
                owners.append(places[slots.rows][kept].astype(np.uint32))
                values.append(slots.indices[kept])
                has_any[owners[-1]] = True
                if numbers.size and name in self._trained.types and self._trained.types[name].means:
                    given = ~np.isnan(numbers[:, 0])
                    dense[str(name)] = (places[given], self._as_trained(name, numbers[given]))
                    has_any[places[given]] = True
        seen = _native.RowSet()
        seen.add(np.arange(self._now.slot_values * every_slot_value, dtype=np.uint32))
        members = seen.add(np.concatenate(values))
        return Features(
            seen.rows(),
            np.concatenate(owners),
            members,
            dense,
            has_any,
            np.where(has_any, own_shares, np.float32(1)),
        )

    def _as_trained(self, name: str, numbers: Floats) -> Floats:
        """New nodes shift the means and spreads that the servers standardise by."""
        now, then = self._now.types[name], self._trained.types[name]
        if (now.means, now.spreads) == (then.means, then.spreads):
            return numbers
        return (
            (numbers * np.array(now.spreads) + np.subtract(now.means, then.means)) / then.spreads
        ).astype(np.float32)
