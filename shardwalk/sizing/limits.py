"""How a job is cut up to fit. Both the code that allocates and the calculator read it here."""

import math

from shardwalk.arrays import padded_width
from shardwalk.config.settings import Config
from shardwalk.formats.job import MAX_UNITS, Plan

WALK_MODELS = ("deepwalk", "node2vec", "metapath2vec")
# Over all the nodes of a type, a few columns drift as much as any others.
ORIGIN_COLUMNS = 4
WALK_CACHE_BYTES = 128 << 20
# A prepared node takes 6 bytes and a little more, and the next episode's raw one takes 4.
EPISODE_BYTES_PER_NODE = 10.5
REMOTE_CHUNK_NODES = 1 << 21
LOCAL_CHUNK_NODES = 1 << 19
LANE_TABLE_BYTES = 64 << 20
# Each thread holds this many edges at a time while packing, and more of a large graph's.
BIN_EDGES = 1 << 18
_EDGES_PER_WRITE = 2048
_MAX_LANES = 8
_LOCAL_CHUNKS_PER_THREAD = 4
_MAX_EPISODES = 24
_EPISODE_NODES_PER_THREAD = 1 << 23
_ROW_BYTES_PER_PAIR = 1.5
# The shares of a worker's memory that its partitions and its walks may take.
_PARTITION_SHARE, _WALK_SHARE = 0.4, 0.3
# With walk_times unset, walks cross each stored edge about this often, within the bounds below.
_CROSSINGS = 40
_MIN_WALKS, _MAX_WALKS = 10, 200
_SMALL_JOB_NODES = 500_000
_MIN_PROBE_WALKS = 2000
_FEW_THREADS = 2


def bin_growth(edges: int) -> float:
    """The factor on BIN_EDGES for a direction with this many edges.

    A thread reads a bin's worth of edges, and writes them out among all the bins. For those writes
    to stay large, bins must grow with the root of the edges.
    """
    return max(1.0, math.sqrt(_EDGES_PER_WRITE * edges) / BIN_EDGES)


def spill_record_bytes(weighted: bool) -> int:
    return 12 if weighted else 8


def default_walk_times(stored_edges: int, starts: int, walk_len: int) -> int:
    wanted = max(_CROSSINGS * stored_edges, _SMALL_JOB_NODES) / (starts * walk_len)
    return round(min(max(wanted, _MIN_WALKS), _MAX_WALKS))


def default_window(model: str) -> int:
    return 5 if model in ("deepwalk", "node2vec") else 3


def row_floats(config: Config, padded: bool) -> int:
    """A node's values in all of a model's tables."""
    columns = config.embed_size
    # Whether a warm start kept it, and where it began.
    warm = (1 + min(ORIGIN_COLUMNS, columns)) * bool(config.warm_start_from)
    if is_skip_gram(config):
        # Its input and output vectors, and its visit rate.
        return 2 * (padded_width(columns) if padded else columns) + 1 + warm
    # Its vector, Adam's two moments, and the best vector so far.
    return 4 * columns + warm


def is_skip_gram(config: Config) -> bool:
    """With features, a walk model is the gradient step with no layers."""
    return config.model in WALK_MODELS and not config.has_features


def held_partition_bytes(nodes: int, columns: int, units: int) -> int:
    """One input partition and two outputs of half its size, or with one unit both tables."""
    return 2 * math.ceil(nodes / units) * padded_width(columns) * 4


def episode_row_bytes(nodes: int, columns: int, units: int) -> int:
    """In 16 bits and both ways: the input table once, and the output table for each unit."""
    return nodes * columns * 2 * 2 * (1 + units)


def local_walk_plan(walks: int, walk_len: int, nodes: int, threads: int) -> Plan:
    """Episodes here only bound the walks in memory, and the work that a restart repeats."""
    visits = LOCAL_CHUNK_NODES * _LOCAL_CHUNKS_PER_THREAD * threads
    return Plan(walks, max(1, visits // walk_len), probe_size=_probe_walks(nodes))


def least_episodes(units: int) -> int:
    """With fewer, partitions see too much between exchanges, and quality falls."""
    return 4 if units <= 4 else 6


def shared_walk_plan(
    walks: int,
    walk_len: int,
    win_size: int,
    nodes: int,
    columns: int,
    workers: int,
    threads: int,
    memory: int,
) -> Plan:
    """As many episodes as traffic allows, and more partitions and episodes if memory needs them."""
    least_units = math.ceil(held_partition_bytes(nodes, columns, 1) / (_PARTITION_SHARE * memory))
    units = max(workers, least_units, 2)
    row_bytes = episode_row_bytes(nodes, columns, units)
    pairs = walks * walk_len * (win_size + 1)
    # A very long job gets more, so that it does not hold minutes of walks at once.
    most = max(_MAX_EPISODES, walks * walk_len // (_EPISODE_NODES_PER_THREAD * workers * threads))
    affordable = min(most, int(pairs * _ROW_BYTES_PER_PAIR / row_bytes))
    needed = math.ceil(walks * walk_len * EPISODE_BYTES_PER_NODE / (_WALK_SHARE * memory))
    episodes = max(least_episodes(units), affordable, needed)
    # Halved partitions cost a tenth more arithmetic once the table is out of cache. A worker with
    # few threads loses less than that by waiting for whole ones.
    halved = _is_small(nodes, columns) or threads > _FEW_THREADS
    return Plan(
        walks,
        math.ceil(walks / episodes),
        least_units=min(least_units, MAX_UNITS),
        output_shift=int(halved),
        probe_size=_probe_walks(nodes),
    )


def lanes_for(nodes: int, columns: int, threads: int) -> int:
    """Threads seldom meet in a large table, and there lanes would only cost memory and time."""
    return min(threads, _MAX_LANES) if _is_small(nodes, columns) else 1


def _is_small(nodes: int, columns: int) -> bool:
    return held_partition_bytes(nodes, columns, 1) <= LANE_TABLE_BYTES


def _probe_walks(nodes: int) -> int:
    """With fewer, moving the tables would hide the true speed."""
    return max(nodes // 4, _MIN_PROBE_WALKS)
