"""Reads the categorical and dense features of the nodes that one step needs."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import Floats, RowArray
from shardwalk.config.schema import NodeType
from shardwalk.formats.summary import FeatureSummary, GraphSummary
from shardwalk.models.gnn.feature_sources import FeatureSource
from shardwalk.models.gnn.normalisation import Normalisation

Places = NDArray[np.intp]
# With this many edges, a node's own row and its features count alike. With few, a row of its own
# would only memorise them.
_EVEN_DEGREE = 20
_MAX_OWN_SHARE = 0.8


@dataclass(frozen=True)
class Features:
    """The features of some nodes. A slot value is one value of a categorical feature."""

    slot_values: RowArray
    """The slot values that these nodes have, each once, by their numbers in the graph."""
    owners: RowArray
    members: RowArray
    """The node at owners[i] has slot_values[members[i]]."""
    dense: dict[str, tuple[Places, Floats]]
    """For each type, the places of the nodes that have dense features, and those features."""
    has_any: NDArray[np.bool_]
    own_shares: Floats
    """The probability that training keeps each node's own row. Infer scales the row by it."""


class FeatureReader:
    """Reads features as a model expects them.

    `summary` describes the graph with the source's features, and `trained` the features that the
    model was trained on. `known` flags the slot values that it has rows for. Others are left out.
    """

    def __init__(
        self,
        source: FeatureSource,
        summary: GraphSummary,
        normalisation: Normalisation,
        trained: FeatureSummary,
        known: NDArray[np.bool_] | None = None,
    ) -> None:
        assert summary.features is not None
        self._source, self._summary, self._now = source, summary, summary.features
        self._trained, self._known = trained, known
        degrees = np.zeros(summary.nodes, np.float32)
        for counted in summary.directions:
            weighted = normalisation.capped_degrees[counted.relation]
            rows = summary.type(counted.relation.source).rows
            edges_per_weight = np.float32(counted.edges / weighted.sum(dtype=np.float64))
            degrees[rows.start : rows.stop] += weighted * edges_per_weight
        self._degrees = degrees

    def of_rows(self, rows: RowArray, every_slot_value: bool = False) -> Features:
        """Read nodes of the graph. With `every_slot_value`, all slot values are listed."""
        groups = []
        for of_type in self._summary.types:
            places = np.flatnonzero((rows >= of_type.first) & (rows < of_type.rows.stop))
            groups.append((of_type.name, places, rows[places] - np.uint32(of_type.first)))
        shares = self._degrees[rows] / (self._degrees[rows] + _EVEN_DEGREE)
        return self._read(np.minimum(shares, _MAX_OWN_SHARE), groups, every_slot_value)

    def of_isolated(self, node_type: NodeType, numbers: range) -> Features:
        """Read nodes that have no edge, by their numbers among those of their type."""
        nodes = self._summary.type(node_type).count + np.asarray(numbers, np.uint32)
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
                slots, numbers = self._source.features(name, nodes)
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
        """Standardise as in training. New nodes shift the means that the graph's store uses."""
        now, then = self._now.types[name], self._trained.types[name]
        if (now.means, now.spreads) == (then.means, then.spreads):
            return numbers
        return (
            (numbers * np.array(now.spreads) + np.subtract(now.means, then.means)) / then.spreads
        ).astype(np.float32)
