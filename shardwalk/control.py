"""Inspects a running cluster and stops it, for `shardwalk status` and `shardwalk stop`."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec

from shardwalk.cluster.ip_list import Member, Role, require_open_port
from shardwalk.config.settings import Config
from shardwalk.coordinator.client import job_status
from shardwalk.errors import JobError
from shardwalk.events import log
from shardwalk.formats.job import JobStatus
from shardwalk.graph.connect import check_graph_server
from shardwalk.machine import Usage
from shardwalk.rpc import graph_pb2, params_pb2
from shardwalk.rpc.calls import Unreachable, error_from, usage_from
from shardwalk.rpc.client import ClusterConnector
from shardwalk.rpc.common_pb2 import Empty
from shardwalk.rpc.services import AggregatorApi, ParametersApi
from shardwalk.units import count_text, plural, size_text

_STOP_SECONDS = 30.0


class ServerState(msgspec.Struct, kw_only=True):
    """What `status` shows for any server."""

    address: str
    reachable: bool = False
    ready: bool = False
    state: str = ""
    usage: Usage = Usage()


class GraphServerState(ServerState, kw_only=True):
    """A graph server's state, with the size of its shard."""

    stored_edges: int = 0
    adjacency_bytes: int = 0
    walk_steps: int = 0


class ParamServerState(ServerState, kw_only=True):
    """A parameter server's state, with the size of its tables."""

    table_bytes: int = 0


class ClusterStatus(msgspec.Struct):
    """Every server's state, and the latest job's. `status --json` prints these fields."""

    graph_servers: list[GraphServerState]
    param_servers: list[ParamServerState]
    aggregators: list[ServerState]
    job: JobStatus | None

    def require_all(self) -> None:
        servers: list[ServerState] = [*self.graph_servers, *self.param_servers, *self.aggregators]
        if silent := [server.address for server in servers if not server.reachable]:
            remedy = "Start the server, or run `shardwalk check` to see why it cannot be reached."
            raise JobError(", ".join(silent), "no answer", remedy)

    def __str__(self) -> str:
        lines = [
            f"{role.value} {number} at {server.address}: {server.state}"
            for role, servers in (
                (Role.GRAPH, self.graph_servers),
                (Role.PARAMETERS, self.param_servers),
                (Role.AGGREGATOR, self.aggregators),
            )
            for number, server in enumerate(servers)
        ]
        if job := self.job:
            lines.append(
                f"job {job.job_id} of task {job.task}: {job.state}, {job.share_done:.0%} done, "
                f"{count_text(job.pairs)} pairs, {plural(len(job.workers), 'worker')}"
            )
        return "\n".join(lines)


def survey(network: ClusterConnector) -> ClusterStatus:
    with ThreadPoolExecutor(64) as calls:
        states = list(calls.map(lambda member: _state(network, member), network.cluster.servers))
    param_servers = [state for state in states if isinstance(state, ParamServerState)]
    job = None
    if param_servers and param_servers[0].reachable:
        with network.coordinator() as coordinator:
            job = job_status(coordinator)
    return ClusterStatus(
        [s for s in states if isinstance(s, GraphServerState)],
        param_servers,
        [s for s in states if type(s) is ServerState],
        job,
    )


def usages(network: ClusterConnector) -> dict[Role, list[Usage]]:
    """Ask what each server has used, and wait for any that is not up."""
    return {
        role: [usage_from(describe(network, member).usage) for member in network.cluster.of(role)]
        for role in (Role.GRAPH, Role.PARAMETERS)
    }


def describe(
    network: ClusterConnector, member: Member
) -> graph_pb2.Description | params_pb2.Description:
    if member.role is Role.GRAPH:
        with network.graph(member) as graph:
            return graph.describe(graph_pb2.DescribeRequest())
    with _row_server(network, member) as server:
        return server.describe(params_pb2.DescribeRequest())


def check_server(network: ClusterConnector, member: Member, config: Config) -> bool:
    """Raise whatever keeps us from using a server. Return False while it is still loading."""
    require_open_port(member)
    found = describe(network, member)
    network.cluster.check_peer(member, found.server_id, found.cluster)
    if not isinstance(found, graph_pb2.Description):
        return True
    check_graph_server(member, found, config)
    # A failed load is tried again afterwards, and its error is shown if it still holds.
    return found.ready or found.HasField("failure")


def stop_servers(network: ClusterConnector) -> None:
    """Stop every server, and return once their ports are free."""
    param_servers = network.cluster.of(Role.PARAMETERS)
    # The coordinator needs the other parameter servers for a last checkpoint.
    stops = []
    for group in (
        param_servers[:1],
        [one for one in network.cluster.servers if one not in param_servers[:1]],
    ):
        with ThreadPoolExecutor(64) as calls:
            stops += [calls.submit(_stop, network, member) for member in group]
    for stop in stops:
        stop.result()


def _stop(network: ClusterConnector, member: Member) -> None:
    try:
        is_graph = member.role is Role.GRAPH
        with network.graph(member) if is_graph else _row_server(network, member) as server:
            server.stop(Empty())
    except Unreachable:
        if _port_is_free(member):
            log.info("%s is not running", member)
            return
        remedy = "It may be paused, cut off or using TLS. End it on its own machine."
        raise JobError(member, "it does not answer, and may still be running", remedy) from None
    deadline = time.monotonic() + _STOP_SECONDS
    while not _port_is_free(member):
        if time.monotonic() > deadline:
            raise JobError(member, "it was told to stop, and still holds its port", "See its log.")
        time.sleep(0.05)
    log.info("Stopped %s", member)


def _port_is_free(member: Member) -> bool:
    try:
        socket.create_connection((member.address.host, member.address.port), timeout=1).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def _row_server(network: ClusterConnector, member: Member) -> ParametersApi | AggregatorApi:
    is_aggregator = member.role is Role.AGGREGATOR
    return network.aggregator(member) if is_aggregator else network.parameters(member)


def _state(network: ClusterConnector, member: Member) -> ServerState:
    address = str(member.address)
    kind = {Role.GRAPH: GraphServerState, Role.PARAMETERS: ParamServerState}.get(
        member.role, ServerState
    )
    try:
        found = describe(network, member)
    except Unreachable as error:
        return kind(address=address, state=error.cause)
    state = kind(address=address, reachable=True, ready=True, usage=usage_from(found.usage))
    state.state = "ready"
    if isinstance(state, ParamServerState) and isinstance(found, params_pb2.Description):
        state.table_bytes = found.table_bytes
        state.state = f"ready, {size_text(found.table_bytes)} of rows"
    if isinstance(state, GraphServerState) and isinstance(found, graph_pb2.Description):
        state.ready, state.state = found.ready, found.activity
        if found.HasField("failure"):
            state.state = f"failed: {error_from(found.failure)}"
        if found.ready:
            state.stored_edges, state.adjacency_bytes = found.stored_edges, found.adjacency_bytes
            state.walk_steps = found.walk_steps
            state.state = (
                f"ready, {count_text(found.stored_edges)} stored edges in "
                f"{size_text(found.adjacency_bytes)}, "
                f"{count_text(found.walk_steps)} walk steps served"
            )
    return state
