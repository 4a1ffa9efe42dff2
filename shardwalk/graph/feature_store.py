"""Holds a shard's node features, in the narrowest numeric types that fit."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwalk.arrays import RowArray
from shardwalk.csr import Csr
from shardwalk.ids import Ids
from shardwalk.rpc.calls import MAX_MESSAGE_BYTES, require


@dataclass(frozen=True)
class TypeFeatures:
    """The features of one type's nodes on this server, from the node `first` on."""

    first: int
    starts: NDArray[Any]
    values: NDArray[Any]
    dense: NDArray[np.float16]
    loose_ids: Ids
    """The ids of the nodes that have features but no edge. Only the last server holds them."""

    def take(self, nodes: RowArray) -> tuple[Csr, NDArray[np.float16]]:
        places = nodes.astype(np.int64) - self.first
        require(bool(np.all((places >= 0) & (places < len(self.dense)))), "not this server's nodes")
        begins = self.starts[places].astype(np.int64)
        sizes = self.starts[places + 1].astype(np.int64) - begins
        require(
            4 * sizes.sum() + 2 * len(places) * self.dense.shape[1] < MAX_MESSAGE_BYTES,
            "too many nodes for one call",
        )
        wanted = np.repeat(begins - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
        return Csr.of_sizes(sizes, self.values[wanted].astype(np.uint32)), self.dense[places]


@dataclass(frozen=True)
class FeatureStore:
    """The features of every type that has any."""

    slot_values: Ids
    """The vocabulary of categorical features, each written as `slot:value`."""
    types: dict[str, TypeFeatures]

    def of(self, node_type: str) -> TypeFeatures:
        require(node_type in self.types, "that type has no features")
        return self.types[node_type]
