"""Runs `shardwalk check`, which tests the config, the data and the servers without training."""

import dataclasses
import socket
from concurrent.futures import ThreadPoolExecutor

import msgspec

from shardwalk.cluster.ip_list import DEFAULT_LIST, Member, Role
from shardwalk.command import Flags
from shardwalk.config.settings import Config
from shardwalk.control import describe
from shardwalk.diagnostics.profile import DataProfile, profile_data
from shardwalk.errors import ShardwalkError, UserError
from shardwalk.evaluation.queries import check_held_out
from shardwalk.events import log
from shardwalk.graph.client import GraphClient, check_graph_server
from shardwalk.models.registry import require_trainable
from shardwalk.rpc.client import ClusterConnector
from shardwalk.training.worker import job_is_running

_CONNECT_SECONDS = 3.0


class ServerCheck(msgspec.Struct):
    """What was found at one server's address."""

    server: str
    address: str
    ready: bool = False
    problem: str | None = None


class Checked(msgspec.Struct):
    """The result of a check. On a cluster it has servers, and otherwise data."""

    ok: bool
    data: DataProfile | None
    servers: list[ServerCheck]

    def __str__(self) -> str:
        states = [
            f"{one.server}: {'failed' if one.problem else 'ready' if one.ready else 'loading'}"
            for one in self.servers
        ]
        return "\n".join([*([str(self.data)] if self.data else []), *states])


def check(flags: Flags) -> tuple[Checked, list[ShardwalkError]]:
    config = flags.config()
    require_trainable(config)
    if not (flags.names_a_cluster or DEFAULT_LIST.exists()):
        return Checked(True, profile_data(config), []), []

    check_held_out(config)
    network = dataclasses.replace(flags.network(config), retry_seconds=0)
    members = network.cluster.servers
    with ThreadPoolExecutor(64) as calls:
        outcomes = list(calls.map(lambda member: _check_server(member, config, network), members))
    problems = [outcome for outcome in outcomes if isinstance(outcome, ShardwalkError)]
    servers = [
        ServerCheck(str(m), str(m.address), o is True, None if isinstance(o, bool) else str(o))
        for m, o in zip(members, outcomes, strict=True)
    ]
    if all(outcome is True for outcome in outcomes):
        # The servers have read the data, which may be far too large for this machine.
        with GraphClient.connect(config, network, refresh=not job_is_running(network)) as graph:
            log.info("The graph servers agree. They hold %s", graph.summary)
    return Checked(not problems, None, servers), problems


def _check_server(
    member: Member, config: Config, network: ClusterConnector
) -> bool | ShardwalkError:
    """Returns whether the server is ready, or else what is wrong with it."""
    try:
        require_open_port(member)
        found = describe(network, member)
        network.cluster.check_peer(member, found.server_id, list(found.cluster))
        if member.role is Role.GRAPH:
            check_graph_server(member, found, config)
            # A failed load is tried again afterwards, and its error shown if it still holds.
            return bool(found.ready or found.failure)
        return True
    except ShardwalkError as error:
        return error


def require_open_port(member: Member) -> None:
    """gRPC gives one error for all of these."""
    address, place = member.address, f"{member} ({member.place})"
    if not address.ips:
        remedy = "Correct its spelling, or use the machine's IP address."
        raise UserError(place, f"the name {address.host} does not resolve", remedy)
    try:
        socket.create_connection((address.host, address.port), _CONNECT_SECONDS).close()
    except ConnectionRefusedError:
        remedy = f"Start it there with --server_id {member.number}, or correct the port."
        raise UserError(
            place, "the connection was refused, so nothing listens there", remedy
        ) from None
    except TimeoutError:
        remedy = (
            f"A firewall is the likely cause: open TCP port {address.port}. Or the machine is down."
        )
        raise UserError(
            place, f"the port stayed silent for {_CONNECT_SECONDS:.0f} s", remedy
        ) from None
    except OSError as error:
        remedy = "Check the address, and the route or firewall between the machines."
        raise UserError(place, f"it cannot be reached: {error.strerror}", remedy) from None
