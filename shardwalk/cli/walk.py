"""`shardwalk walk`, which prints one epoch's walks as text."""

import sys

from shardwalk import _native
from shardwalk.command import Flags
from shardwalk.graph.connect import connect_graph, open_local_graph
from shardwalk.models.registry import model_of, validate
from shardwalk.models.walks import WalkConfig
from shardwalk.parallel import Pool, chunks
from shardwalk.rpc.calls import Unreachable
from shardwalk.rpc.client import ClusterConnector

CHUNK_NODES = 1 << 19


def _is_training(network: ClusterConnector) -> bool:
    """Tell whether a job is running. Walks need no parameter server, so none is waited for."""
    try:
        return network.retrying_for(0).is_in_use()
    except Unreachable:
        return False


def print_walks(flags: Flags) -> None:
    config = flags.config(check=validate)
    if network := flags.resolve_cluster(config):
        graph = connect_graph(config, network, refresh=not _is_training(network))
    else:
        graph = open_local_graph(config)
    with graph, Pool(config.thread_count) as pool:
        walks = WalkConfig.of(config, graph.summary, model_of(config).walks)
        types = graph.summary.types
        ids = graph.all_ids(range(graph.summary.nodes))
        names, starts = [str(rows.name) for rows in types], [rows.first for rows in types]

        def as_text(numbers: range) -> memoryview:
            nodes, lengths = graph.walks(walks.plan, numbers)
            return _native.format_walks(nodes, lengths, ids.text, ids.offsets, names, starts).data

        pieces = chunks(0, walks.walks_per_epoch, CHUNK_NODES // config.walk_len)
        for text in pool.stream(as_text, pieces):
            sys.stdout.buffer.write(text)
        sys.stdout.flush()
