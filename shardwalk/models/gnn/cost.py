"""The cost model of a gradient step. It chooses the propagation, and projects a job's time."""

from shardwalk.formats.summary import GraphSummary

# One core's nanoseconds, at 64 columns.
_NS_PER_PAIR, _NS_PER_FULL_EDGE, _NS_PER_SAMPLED_ROW = 3000, 20, 300
# The bytes for each entry of a sparse matrix, at the peak of building it.
ENTRY_BYTES = 40
# Full propagation's peak, in arrays of the embedding table's size. The job's tables are included.
_FULL_TABLES = 14


def full_nanoseconds(pairs: float, steps: float, layers: int, stored_edges: int) -> float:
    """Project the time of steps that each propagate over all edges, forwards and backwards."""
    return pairs * _NS_PER_PAIR + steps * 2 * layers * stored_edges * _NS_PER_FULL_EDGE


def sampled_nanoseconds(pairs: float, rows: float) -> float:
    """Project the time of steps whose sampled neighbourhoods have `rows` rows in all."""
    return pairs * _NS_PER_PAIR + rows * _NS_PER_SAMPLED_ROW


def full_bytes(summary: GraphSummary, columns: int, members: int, streams: bool = False) -> int:
    """Size full propagation for each of the `members` that split the columns."""
    stored = 0 if streams else summary.stored_edges
    return ENTRY_BYTES * stored + _FULL_TABLES * 4 * summary.nodes * columns // members
