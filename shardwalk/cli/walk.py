"""`shardwalk walk`: one epoch's walks as text."""

import dataclasses
import sys

from shardwalk import _native
from shardwalk.command import Flags
from shardwalk.graph.client import GraphClient
from shardwalk.machine import allowed_cores
from shardwalk.models.walks import WalkConfig
from shardwalk.parallel import Pool, chunks
from shardwalk.rpc.calls import Unreachable
from shardwalk.rpc.client import ClusterConnector
from shardwalk.sizing.limits import LOCAL_CHUNK_NODES
from shardwalk.training.worker import job_is_running


def _is_training(network: ClusterConnector) -> bool:
    """Walks need no parameter server, so none is waited for."""
    try:
        return job_is_running(dataclasses.replace(network, retry_seconds=0))
    except Unreachable:
        return False


def print_walks(flags: Flags) -> None:
    config = flags.config()
    if flags.names_a_cluster:
        network = flags.network(config)
        graph = GraphClient.connect(config, network, refresh=not _is_training(network))
    else:
        graph = GraphClient.load(config)
    with graph, Pool(config.threads or allowed_cores()) as pool:
        walking, types = WalkConfig.of(config, graph.summary), graph.summary.types
        ids = graph.all_ids(range(graph.summary.nodes))
        names, starts = [str(rows.name) for rows in types], [rows.first for rows in types]

        def as_text(numbers: range) -> memoryview:
            nodes, lengths = graph.walks(walking.plan, numbers)
            return _native.format_walks(nodes, lengths, ids.text, ids.offsets, names, starts).data

        pieces = chunks(0, walking.walks_per_epoch, LOCAL_CHUNK_NODES // config.walk_len)
        for text in pool.stream(as_text, pieces):
            sys.stdout.buffer.write(text)
        sys.stdout.flush()
