"""Decides which graph server owns which nodes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwalk.formats.summary import TypeRows


def balanced_cuts(shard_edges: NDArray[np.uint64], servers: int) -> list[int]:
    """Returns each server's first virtual shard, so that each has about as many edges."""
    middles = np.cumsum(shard_edges) - shard_edges / 2
    return np.searchsorted(middles, shard_edges.sum() * np.arange(servers) / servers).tolist()


@dataclass(frozen=True)
class Ownership:
    """Divides the rows into a run for each type and server, in row order. A run may be empty."""

    run_starts: list[int]
    run_owners: list[int]

    @property
    def servers(self) -> int:
        return self.run_owners[-1] + 1

    def rows(self, node_type: TypeRows, server: int) -> range:
        # Every type has a node, so no two types start at the same row.
        group = self.run_starts[:: self.servers].index(node_type.first) * self.servers
        ends = [*self.run_starts[group + 1 : group + self.servers], node_type.rows.stop]
        return range(self.run_starts[group + server], ends[server])
