"""Buffer sizes that both the graph's code and the memory estimate read."""

import math

# An aggregator's cached rows and summed gradients together.
AGGREGATOR_POOL_BYTES = 512 << 20
# Each thread holds up to this many edges at a time while packing, and more once there are _BINS.
BIN_EDGES = 1 << 18
_BINS = 128
# Each thread numbers about this many ids at a time.
BLOCK_IDS = 1 << 17
SEGMENT_IDS = 1 << 21


def bin_edges(edges: int) -> int:
    """Return the size of a bin for a direction with this many edges.

    A thread reads a bin's worth of edges, and writes them out among all the bins. For those writes
    to stay large, bins must grow with the root of the edges.
    """
    return max(BIN_EDGES, math.isqrt(BIN_EDGES // _BINS * edges))


def bin_shift(sources: int, edges: int) -> int:
    """Return the logarithm of a bin's sources. Rows are in random order, so bins fill evenly."""
    return min(
        sources * bin_edges(edges) // max(1, edges) // 2, sources - 1, 2**31 - 1
    ).bit_length()


def bins_a_fetch(servers: int) -> int:
    return min(servers, 8)


def segment_ids(edges: int, servers: int) -> int:
    """Return how many ids a server of a cluster holds while it reads.

    An id is sent once for each segment that has it, so the tables may grow as large as the
    adjacency lists will be.
    """
    return max(SEGMENT_IDS, edges // servers // 16)
