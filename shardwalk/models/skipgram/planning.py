"""Cuts a skip-gram job into episodes and partitions that fit. The memory estimate reads it too."""

import math

from shardwalk.arrays import padded_width
from shardwalk.formats.job import MAX_UNITS, Plan

# A node of a prepared walk takes a little over 6 bytes, and one of the next episode's takes 4.
EPISODE_BYTES_PER_NODE = 10.5
# The nodes of the walks that one call fetches.
REMOTE_CHUNK_NODES, LOCAL_CHUNK_NODES = 1 << 21, 1 << 19
_SMALL_TABLE_BYTES = 64 << 20
_MAX_THREAD_BLOCKS = 8
_LOCAL_CHUNKS_PER_THREAD = 4
_MAX_EPISODES = 24
_EPISODE_NODES_PER_THREAD = 1 << 23
_ROW_BYTES_PER_PAIR = 1.5
# The shares of a worker's memory that its partitions and its walks may take.
_PARTITION_SHARE, _WALK_SHARE = 0.4, 0.3
_MIN_PROBE_WALKS = 2000
_FEW_THREADS = 2


def held_partition_bytes(nodes: int, columns: int, parts: int) -> int:
    """Size the rows that a worker holds: an input partition, and two outputs of half its size."""
    return 2 * math.ceil(nodes / parts) * padded_width(columns) * 4


def episode_row_bytes(nodes: int, columns: int, parts: int) -> int:
    """Size an episode's traffic: the input table once, and the output table for each part.

    Rows travel in 16 bits, there and back.
    """
    return nodes * columns * 2 * 2 * (1 + parts)


def local_walk_plan(walks: int, walk_len: int, nodes: int, threads: int) -> Plan:
    """Plan for one worker. Episodes only bound the walks in memory, and what a restart repeats."""
    visits = LOCAL_CHUNK_NODES * _LOCAL_CHUNKS_PER_THREAD * threads
    return Plan(walks, max(1, visits // walk_len), probe_size=_probe_walks(nodes))


def min_episodes(parts: int) -> int:
    """With fewer episodes, a partition trains too long between exchanges, and quality falls."""
    return 4 if parts <= 4 else 6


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
    """Plan as many episodes as traffic allows, and more parts and episodes if memory needs them."""
    min_parts = math.ceil(held_partition_bytes(nodes, columns, 1) / (_PARTITION_SHARE * memory))
    parts = max(workers, min_parts, 2)
    row_bytes = episode_row_bytes(nodes, columns, parts)
    pairs = walks * walk_len * (win_size + 1)
    # A very long job gets more episodes, so that it does not hold minutes of walks at once.
    most = max(_MAX_EPISODES, walks * walk_len // (_EPISODE_NODES_PER_THREAD * workers * threads))
    affordable = min(most, int(pairs * _ROW_BYTES_PER_PAIR / row_bytes))
    needed = math.ceil(walks * walk_len * EPISODE_BYTES_PER_NODE / (_WALK_SHARE * memory))
    episodes = max(min_episodes(parts), affordable, needed)
    # Halved output partitions cost more arithmetic once the table is out of cache. A worker with
    # few threads loses less than that by waiting for whole ones.
    halved = _is_small(nodes, columns) or threads > _FEW_THREADS
    return Plan(
        walks,
        math.ceil(walks / episodes),
        least_units=min(min_parts, MAX_UNITS),
        output_shift=int(halved),
        probe_size=_probe_walks(nodes),
    )


def thread_blocks_for(nodes: int, columns: int, threads: int) -> int:
    """Choose how many blocks to cut a partition into. Threads seldom collide in a large table."""
    return min(threads, _MAX_THREAD_BLOCKS) if _is_small(nodes, columns) else 1


def _is_small(nodes: int, columns: int) -> bool:
    return held_partition_bytes(nodes, columns, 1) <= _SMALL_TABLE_BYTES


def _probe_walks(nodes: int) -> int:
    """With fewer walks than this, moving the tables would hide the true speed of training."""
    return max(nodes // 4, _MIN_PROBE_WALKS)
