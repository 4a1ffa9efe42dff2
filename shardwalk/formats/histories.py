"""The two files that say what nodes have edges to: popular items, and users' histories.

Each names its nodes by id, so it holds for the vectors in any format and any order.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from shardwalk.csr import Csr
from shardwalk.ids import Ids

POPULAR = "popular.json"
HISTORIES = "histories.safetensors"
MAX_POPULAR = 100_000


class Popular(msgspec.Struct, frozen=True):
    """A relation's destinations with the most weight, the heaviest first."""

    ids: list[str]
    weights: list[float]


@dataclass(frozen=True)
class EdgeLists:
    """One relation's edges: for each source, its destinations, the oldest first."""

    sources: Ids
    destinations: Ids
    lists: Csr

    def reversed(self) -> "EdgeLists":
        lists = self.lists
        order = np.argsort(lists.indices)
        sizes = np.bincount(lists.indices, minlength=len(self.destinations))
        weights = None if lists.weights is None else lists.weights[order]
        return EdgeLists(
            self.destinations, self.sources, Csr.of_sizes(sizes, lists.rows[order], weights)
        )


def encode_histories(relations: Mapping[str, EdgeLists]) -> bytes:
    arrays: dict[str, NDArray[Any]] = {}
    for name, edges in relations.items():
        own = {"offsets": edges.lists.offsets, "indices": edges.lists.indices}
        own |= {} if edges.lists.weights is None else {"weights": edges.lists.weights}
        for end, ids in (("source", edges.sources), ("destination", edges.destinations)):
            own |= {f"{end}-text": ids.text, f"{end}-offsets": ids.offsets}
        arrays |= {f"{name}/{key}": np.ascontiguousarray(array) for key, array in own.items()}
    return safetensors.numpy.save(arrays)


def decode_histories(data: bytes) -> dict[str, EdgeLists]:
    arrays = safetensors.numpy.load(data)

    def ids(name: str, end: str) -> Ids:
        return Ids(arrays[f"{name}/{end}-text"], arrays[f"{name}/{end}-offsets"])

    return {
        name: EdgeLists(
            ids(name, "source"),
            ids(name, "destination"),
            Csr(
                arrays[f"{name}/offsets"], arrays[f"{name}/indices"], arrays.get(f"{name}/weights")
            ),
        )
        for name in sorted({key.partition("/")[0] for key in arrays})
    }
