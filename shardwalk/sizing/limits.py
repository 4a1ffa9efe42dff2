"""Buffer sizes that both the graph's code and the memory estimate read."""

import math

# An aggregator's cached rows and summed gradients together.
AGGREGATOR_POOL_BYTES = 512 << 20
# Each thread holds this many edges at a time while packing, and more for a large graph.
BIN_EDGES = 1 << 18
_EDGES_PER_WRITE = 2048


def bin_growth(edges: int) -> float:
    """Return the factor on BIN_EDGES for a direction with this many edges.

    A thread reads a bin's worth of edges, and writes them out among all the bins. For those writes
    to stay large, bins must grow with the root of the edges.
    """
    return max(1.0, math.sqrt(_EDGES_PER_WRITE * edges) / BIN_EDGES)


def spill_record_bytes(weighted: bool) -> int:
    return 12 if weighted else 8
