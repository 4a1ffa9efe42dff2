"""Runs a graph server: binds its port, loads its shard, and serves until it is stopped."""

from shardwalk.cluster.ip_list import Role
from shardwalk.command import Flags, note_toy_data
from shardwalk.errors import UserError
from shardwalk.events import log
from shardwalk.graph.loader import ShardLoader
from shardwalk.graph.service import GraphService
from shardwalk.graph.team import Peers
from shardwalk.models import registry
from shardwalk.server_process import ServerProcess

# Workers do the long waiting. A server that waited too would keep its threads from other calls.
_PEER_RETRY_SECONDS = 5.0
# After this long, the servers that are left start their load again without one that is lost.
_LOADING_RETRY_SECONDS = 20.0


def serve(flags: Flags, server_id: int | None, mode: str | None, bind: str | None) -> None:
    process = ServerProcess(Role.GRAPH, flags, server_id, mode, bind, registry.validate)
    config, server, members = process.config, process.server, process.cluster.of(Role.GRAPH)
    if len(members) > config.shard_num:
        cause = f"{config.shard_num} virtual shards cannot fill {len(members)} graph servers"
        raise UserError("shard_num", cause, "Raise it on every server, or leave it at its default.")
    note_toy_data(config)
    stubs, quick_stubs = (
        list(map(process.network.retrying_for(seconds).graph, members))
        for seconds in (min(_LOADING_RETRY_SECONDS, config.wait_seconds), 0)
    )
    team = Peers(process.number, stubs, quick_stubs, config.wait_seconds)
    loader = ShardLoader(config, process.number, len(members), registry.footprint_of(config), team)
    peers = list(map(process.network.retrying_for(_PEER_RETRY_SECONDS).graph, members))
    service = GraphService(loader, server, process.cluster.lines, peers)
    server.add(service)
    with process.serving(service.metrics):
        log.info("Graph server %d of %d listens on %s", process.number, len(peers), server.address)
        loader.load()
        service.announce()
        if process.cluster.of(Role.PARAMETERS):
            start = flags.command_line("python -m param_server --server_id 0")
            log.info("Start any other servers in the list, as with: %s", start)
        log.info("Next, train with: %s", flags.command_line("python -m trainer"))
