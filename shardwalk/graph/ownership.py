"""Decides which graph server owns which nodes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwalk.arrays import RowArray
from shardwalk.formats.summary import TypeRows


@dataclass(frozen=True)
class Ownership:
    """Divides the rows into a run for each type and server, in row order. A run may be empty."""

    run_starts: list[int]
    run_owners: list[int]

    @staticmethod
    def balanced(
        shard_edges: NDArray[np.uint64], shard_starts: list[RowArray], servers: int
    ) -> "Ownership":
        """Gives each server a range of virtual shards, with about the same number of edges in each.

        `shard_starts` has, for each type, the first row of each virtual shard.
        """
        middles = np.cumsum(shard_edges) - shard_edges / 2
        cuts = np.searchsorted(middles, shard_edges.sum() * np.arange(servers) / servers)
        starts = [int(row) for of_type in shard_starts for row in of_type[cuts]]
        return Ownership(starts, list(range(servers)) * len(shard_starts))

    @property
    def servers(self) -> int:
        return self.run_owners[-1] + 1

    def rows(self, node_type: TypeRows, server: int) -> range:
        # Every type has a node, so no two types start at the same row.
        group = self.run_starts[:: self.servers].index(node_type.first) * self.servers
        ends = [*self.run_starts[group + 1 : group + self.servers], node_type.rows.stop]
        return range(self.run_starts[group + server], ends[server])
