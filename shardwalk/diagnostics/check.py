"""Runs `shardwalk check`, which tests the config, the data and the servers without training."""

from concurrent.futures import ThreadPoolExecutor

import msgspec

from shardwalk.cluster.ip_list import Member
from shardwalk.command import Flags
from shardwalk.config.settings import Config
from shardwalk.control import check_server
from shardwalk.diagnostics.profile import DataProfile, profile_data
from shardwalk.errors import ShardwalkError
from shardwalk.evaluation.queries import check_held_out
from shardwalk.events import log
from shardwalk.graph.connect import connect_graph
from shardwalk.models.registry import require_trainable, validate
from shardwalk.rpc.client import ClusterConnector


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
    config = flags.config(check=validate)
    require_trainable(config)
    if (network := flags.resolve_cluster(config, search_folder=True)) is None:
        return Checked(True, profile_data(config), []), []

    check_held_out(config)
    network = network.retrying_for(0)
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
        with connect_graph(config, network, refresh=not network.is_in_use()) as graph:
            log.info("The graph servers agree. They hold %s", graph.summary)
    return Checked(not problems, None, servers), problems


def _check_server(
    member: Member, config: Config, network: ClusterConnector
) -> bool | ShardwalkError:
    """Returns whether the server is ready, or else what is wrong with it."""
    try:
        return check_server(network, member, config)
    except ShardwalkError as error:
        return error
