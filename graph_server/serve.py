"""A graph server's life: bind, load, serve until stopped."""

import dataclasses
import threading

from shardwalk.cluster.ip_list import Address, Role
from shardwalk.command import Flags, note_toy_data, start_log
from shardwalk.config.settings import Config
from shardwalk.errors import UserError
from shardwalk.events import log
from shardwalk.graph.client import SERVICE
from shardwalk.graph.loader import ShardLoader
from shardwalk.graph.service import GraphService
from shardwalk.monitoring import serving_metrics
from shardwalk.rpc.server import Server

# Workers do the long waiting. A server that waited too would keep its threads from other calls.
_PEER_RETRY_SECONDS = 5.0


def serve(flags: Flags, config: Config, server_id: int, bind: str | None) -> None:
    network = dataclasses.replace(flags.network(config), retry_seconds=_PEER_RETRY_SECONDS)
    member = network.cluster.server(Role.GRAPH, server_id)
    members = network.cluster.of(Role.GRAPH)
    if len(members) > config.shard_num:
        cause = f"{config.shard_num} virtual shards cannot fill {len(members)} graph servers"
        raise UserError("shard_num", cause, "Raise it on every server, or leave it at its default.")
    server = Server(member, Address.parse(bind, "--bind") if bind else None, network.security)
    start_log(config, f"graph_server-{server_id}")
    note_toy_data(config)
    holder = ShardLoader(config, server_id, len(members))
    peers = [network.connect(other, SERVICE) for other in members]
    service = GraphService(holder, server, network.cluster.lines, peers)
    server.add(SERVICE, service)
    with server.running(), serving_metrics(config, "graph_server", server_id, service.figures):
        log.info(
            "Graph server %d of %d listens on %s", server_id, len(members), bind or member.address
        )
        holder.load()
        service.announce()
        if network.cluster.of(Role.PARAMETERS):
            start = flags.command_line("python -m param_server --server_id 0")
            log.info("Start any other servers in the list, as with: %s", start)
        log.info("Next, train with: %s", flags.command_line("python -m trainer"))
        threading.Event().wait()
