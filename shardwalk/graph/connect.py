"""Opens a graph: loads it into this process, or connects to its servers and checks them."""

import contextlib
from typing import TYPE_CHECKING

from shardwalk.cluster.ip_list import Member, Role
from shardwalk.config.settings import Config, differences
from shardwalk.data.sources import Inputs
from shardwalk.errors import UserError
from shardwalk.graph.client import GraphClient, wait_until_ready
from shardwalk.graph.loader import ShardLoader, visible_inputs
from shardwalk.graph.memory_guard import Footprint
from shardwalk.graph.service import GraphService, shared_settings
from shardwalk.rpc import graph_pb2 as pb

if TYPE_CHECKING:
    from shardwalk.rpc.client import ClusterConnector

_RESTART = "Use the servers' config, or restart them with this one."


def open_local_graph(
    config: Config,
    inputs: Inputs | None = None,
    footprint: Footprint | None = None,
) -> GraphClient:
    """Load the whole graph here. With a `footprint`, there must be room for that model too."""
    loader = ShardLoader(config, footprint=footprint)
    loader.load(inputs)
    service = GraphService(loader)
    return GraphClient([service], [service.describe(pb.DescribeRequest())])


def connect_graph(
    config: Config, network: "ClusterConnector", refresh: bool, compare_files: bool = False
) -> GraphClient:
    """Wait for the servers, and check that they hold the graph that `config` describes.

    With `refresh`, they first reload their files if those have changed. With that or with
    `compare_files`, their files must match any copies that this machine can see.
    """
    members = network.cluster.of(Role.GRAPH)
    with contextlib.ExitStack() as on_failure:
        servers = [on_failure.enter_context(network.graph(member)) for member in members]
        for member, server in zip(members, servers, strict=True):
            found = server.describe(pb.DescribeRequest())
            network.cluster.check_peer(member, found.server_id, found.cluster)
            check_graph_server(member, found, config)
            if refresh:
                server.describe(pb.DescribeRequest(refresh=True))
        descriptions = [wait_until_ready(server) for server in servers]
        graph = GraphClient(servers, descriptions)
        for name, ours in (visible_inputs(config) if refresh or compare_files else {}).items():
            if all(ours != description.inputs[name] for description in descriptions):
                cause = f"its {name} edges are not those in {config.etype2files[name]}"
                raise UserError(members[0], cause, _RESTART)
        on_failure.pop_all()
    return graph


def check_graph_server(member: Member, found: pb.Description, config: Config) -> None:
    """Refuse a server whose settings would shape the graph differently from ours."""
    if cause := differences(shared_settings(config), dict(found.settings), "there"):
        raise UserError(member, cause, _RESTART)
