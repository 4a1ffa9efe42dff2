"""Opens a graph: loads it into this process, or connects to its servers and checks them."""

import contextlib
import time
from typing import TYPE_CHECKING

import msgspec

from shardwalk.cluster.ip_list import Member, Role
from shardwalk.config.graph import GraphOptions
from shardwalk.config.schema import Relation
from shardwalk.config.settings import differences
from shardwalk.data.sources import Inputs, held_out_source
from shardwalk.errors import JobError, UserError
from shardwalk.graph.admission import only_worker
from shardwalk.graph.client import GraphClient, wait_until_ready
from shardwalk.graph.loader import KeptScan, ShardLoader, visible_inputs
from shardwalk.graph.memory_guard import Footprint
from shardwalk.graph.service import GraphService, shared_settings
from shardwalk.rpc import graph_pb2 as pb
from shardwalk.rpc.services import GraphApi

if TYPE_CHECKING:
    from shardwalk.rpc.client import ClusterConnector

_RESTART = "Use the servers' config, or restart them with this one."


def open_local_graph(
    config: GraphOptions,
    inputs: Inputs | None = None,
    footprint: Footprint | None = None,
    whole: bool = False,
    kept_scan: KeptScan | None = None,
) -> GraphClient:
    """Load the graph here. With a `footprint`, there must be room for that model too.

    With `whole`, it includes the edges that `eval.hold_out` keeps from training. The training
    graph's `kept_scan` then saves reading the files again.
    """
    loader = ShardLoader(config, footprint=footprint)
    loader.kept_scan = kept_scan
    loader.load(inputs, whole)
    return _client_of(loader)


def open_held_out_graph(
    config: GraphOptions, relation: Relation, kept_scan: KeptScan | None = None
) -> GraphClient:
    """Load the edges that `eval` scores, one way."""
    # A node that is rare among them may well have a vector.
    loader = ShardLoader(msgspec.structs.replace(config, min_count=1, symmetry=False))
    if not (kept_scan and loader.load_held_out(kept_scan, relation)):
        loader.load(Inputs({relation: held_out_source(config, relation)}))
    return _client_of(loader)


def _client_of(loader: ShardLoader) -> GraphClient:
    service = GraphService(loader)
    graph = GraphClient([service], [service.describe(pb.DescribeRequest())], loader.store)
    graph.kept_scan = loader.kept_scan
    return graph


def connect_graph(
    config: GraphOptions,
    network: "ClusterConnector",
    refresh: bool,
    compare_files: bool = False,
    whole: bool = False,
) -> GraphClient:
    """Wait for the servers, and check that they hold the graph that `config` describes.

    With `refresh`, they first reload their files if those have changed. With that or with
    `compare_files`, their files must match any copies that this machine can see. `whole` is as
    for a local graph. Servers that hold the other kind reload, once nobody is using them.
    """
    whole = whole and bool(config.eval and config.eval.hold_out)
    members = network.cluster.of(Role.GRAPH)
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(network.graph(member)) for member in members]
        for member, server in zip(members, servers, strict=True):
            found = server.describe(pb.DescribeRequest())
            network.cluster.check_peer(member, found.server_id, found.cluster)
            check_graph_server(member, found, config)
        if refresh and not whole:
            _refresh(servers, whole)
        descriptions = [wait_until_ready(server) for server in servers]
        if is_other_kind := any(one.whole != whole for one in descriptions):
            _wait_until_idle(network)
        if whole:
            stack.enter_context(only_worker(network, is_run=True))
        if is_other_kind or (refresh and whole):
            _refresh(servers, whole)
            descriptions = [wait_until_ready(server) for server in servers]
        if any(one.whole != whole for one in descriptions):
            raise JobError(members[0], "another command has reloaded its graph", "Run this again.")
        graph = GraphClient(servers, descriptions)
        for name, ours in (visible_inputs(config) if refresh or compare_files else {}).items():
            if all(ours != description.inputs[name] for description in descriptions):
                cause = f"its {name} edges are not those in {config.etype2files[name]}"
                raise UserError(members[0], cause, _RESTART)
        graph.resources.push(stack.pop_all())
    return graph


def check_graph_server(member: Member, found: pb.Description, config: GraphOptions) -> None:
    """Refuse a server whose settings would shape the graph differently from ours."""
    if cause := differences(shared_settings(config), dict(found.settings), "there"):
        raise UserError(member, cause, _RESTART)


def _refresh(servers: list[GraphApi], whole: bool) -> None:
    for server in servers:
        server.describe(pb.DescribeRequest(refresh=True, whole=whole))


def _wait_until_idle(network: "ClusterConnector") -> None:
    deadline = time.monotonic() + network.retry_seconds
    while network.is_in_use():
        if time.monotonic() > deadline:
            cause = "the graph must be reloaded, and another job is using it"
            raise JobError(network.cluster.servers[0], cause, "Wait for its end.")
        time.sleep(0.5)
