"""Looks at a running cluster, and ends it."""

import contextlib
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec

from shardwalk.cluster.ip_list import Member, Role
from shardwalk.errors import Failure, JobError
from shardwalk.events import log
from shardwalk.formats.job import JobStatus
from shardwalk.graph.client import SERVICE as GRAPH
from shardwalk.machine import Usage
from shardwalk.params.aggregator_client import SERVICE as AGGREGATOR
from shardwalk.params.client import COORDINATOR
from shardwalk.params.client import SERVICE as PARAMETERS
from shardwalk.rpc import graph_pb2, params_pb2
from shardwalk.rpc.calls import Unreachable
from shardwalk.rpc.client import ClusterConnector
from shardwalk.training.session import job_status
from shardwalk.units import count_text, plural, size_text

_STOP_SECONDS = 30.0


class ServerState(msgspec.Struct, kw_only=True):
    address: str
    reachable: bool = False
    ready: bool = False
    state: str = ""
    usage: Usage = Usage()


class GraphServerState(ServerState, kw_only=True):
    stored_edges: int = 0
    adjacency_bytes: int = 0
    walk_steps: int = 0


class ParamServerState(ServerState, kw_only=True):
    table_bytes: int = 0


class ClusterStatus(msgspec.Struct):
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
        first = network.cluster.of(Role.PARAMETERS)[0]
        with contextlib.closing(network.connect(first, COORDINATOR)) as coordinator:
            job = job_status(coordinator)
    return ClusterStatus(
        [s for s in states if isinstance(s, GraphServerState)],
        param_servers,
        [s for s in states if type(s) is ServerState],
        job,
    )


def usages(network: ClusterConnector) -> dict[Role, list[Usage]]:
    """Waits for each server."""
    return {
        role: [_usage(describe(network, member)) for member in network.cluster.of(role)]
        for role in (Role.GRAPH, Role.PARAMETERS)
    }


def describe(network: ClusterConnector, member: Member) -> Any:
    is_graph = member.role is Role.GRAPH
    return _call(
        network,
        member,
        "Describe",
        graph_pb2.DescribeRequest() if is_graph else params_pb2.DescribeRequest(),
    )


def stop_servers(network: ClusterConnector) -> None:
    """Returns once the ports are free."""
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
        request = graph_pb2.StopRequest() if member.role is Role.GRAPH else params_pb2.Empty()
        _call(network, member, "Stop", request)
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


def _call(network: ClusterConnector, member: Member, method: str, request: Any) -> Any:
    service = {Role.GRAPH: GRAPH, Role.PARAMETERS: PARAMETERS}.get(member.role, AGGREGATOR)
    with contextlib.closing(network.connect(member, service)) as server:
        return server.call(method, request)


def _usage(description: Any) -> Usage:
    return msgspec.json.decode(description.usage, type=Usage)


def _state(network: ClusterConnector, member: Member) -> ServerState:
    address = str(member.address)
    kind = {Role.GRAPH: GraphServerState, Role.PARAMETERS: ParamServerState}.get(
        member.role, ServerState
    )
    try:
        found = describe(network, member)
    except Unreachable as error:
        return kind(address=address, state=error.cause)
    state = kind(address=address, reachable=True, ready=True, usage=_usage(found))
    if isinstance(state, ParamServerState):
        state.table_bytes = found.table_bytes
        state.state = f"ready, {size_text(found.table_bytes)} of rows"
    elif not isinstance(state, GraphServerState):
        state.state = "ready"
    elif found.ready:
        state.stored_edges, state.adjacency_bytes = found.stored_edges, found.adjacency_bytes
        state.walk_steps = found.walk_steps
        state.state = (
            f"ready, {count_text(found.stored_edges)} stored edges in "
            f"{size_text(found.adjacency_bytes)}, {count_text(found.walk_steps)} walk steps served"
        )
    else:
        failure = found.failure and msgspec.json.decode(found.failure, type=Failure)
        state.ready, state.state = (
            False,
            f"failed: {failure.error()}" if failure else found.activity,
        )
    return state
