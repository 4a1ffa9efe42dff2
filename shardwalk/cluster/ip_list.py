"""Reads `ip_list.txt`, the one file that lists a cluster's processes and their roles."""

import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from shardwalk.cluster.address import Address
from shardwalk.errors import UserError, excerpt, nearest_hint
from shardwalk.graph4rec import paddle
from shardwalk.small_files import read_typed_file

DEFAULT_LIST = Path("ip_list.txt")
_CONNECT_SECONDS = 3.0


class Role(Enum):
    """The kinds of process in a cluster. A role's value is its name in messages."""

    word: str
    """Marks its lines in ip_list.txt."""
    module: str
    """What `python -m` starts."""
    process: str
    """Names its log file and labels its metrics."""
    port: int
    """The first port that a launcher gives it, or 0 if launchers give it none."""

    GRAPH = "graph server", "graph", "graph_server", "graph_server", 8813
    PARAMETERS = "parameter server", "ps", "param_server", "param_server", 8900
    AGGREGATOR = "aggregator", "aggregator", "param_server.aggregator", "aggregator", 0
    WORKER = "worker", "worker", "trainer", "worker", 0

    def __new__(cls, title: str, *facts: object) -> "Role":
        role = object.__new__(cls)
        role._value_ = title
        return role

    def __init__(self, _: str, word: str, module: str, process: str, port: int) -> None:
        self.word, self.module, self.process, self.port = word, module, process, port


_ROLE_WORDS = {role.word: role for role in Role}


@dataclass(frozen=True)
class Member:
    """One line of the list. `number` counts the lines of its role from 0."""

    role: Role
    number: int
    address: Address
    place: str

    def __str__(self) -> str:
        return f"{self.role.value} {self.number} at {self.address}"


@dataclass(frozen=True)
class Cluster:
    """A whole list, parsed and checked."""

    members: tuple[Member, ...]
    path: Path | str | None = None
    """The list's file, or a phrase for where else it came from. The bundled list has none."""

    @staticmethod
    def read(path: Path) -> "Cluster":
        return Cluster.parse(read_typed_file(path), path.absolute())

    @staticmethod
    def bundled() -> "Cluster":
        return Cluster.parse(f"127.0.0.1:{Role.GRAPH.port}", None)

    @staticmethod
    def parse(text: str, path: Path | str | None) -> "Cluster":
        name = path or "the bundled ip_list.txt"
        members: list[Member] = []
        counts = dict.fromkeys(Role, 0)
        for number, line in enumerate(text.splitlines(), 1):
            if words := re.findall(r"[^\s,;\"']+", line.partition("#")[0]):
                place = f"{name}, line {number}"
                word = " ".join(words[1:]).lower() or "graph"
                address = Address.parse(words[0], place, needs_port=word != "worker")
                if word not in _ROLE_WORDS:
                    cause = f"{excerpt(word)} is not a role"
                    raise UserError(place, cause, nearest_hint(word, _ROLE_WORDS))
                role = _ROLE_WORDS[word]
                members.append(Member(role, counts[role], address, place))
                counts[role] += 1
        if not counts[Role.GRAPH]:
            raise UserError(name, "it lists no graph server", "Add a host:port line with no role.")
        if counts[Role.AGGREGATOR] and not counts[Role.PARAMETERS]:
            raise UserError(
                name,
                "it lists an aggregator, but no parameter server",
                "Add a `host:port ps` line.",
            )
        cluster = Cluster(tuple(members), path)
        cluster._refuse_repeats()
        cluster._refuse_mixed_loopback()
        return cluster

    def of(self, role: Role) -> list[Member]:
        return [member for member in self.members if member.role is role]

    @property
    def servers(self) -> list[Member]:
        return self.of(Role.GRAPH) + self.of(Role.PARAMETERS) + self.of(Role.AGGREGATOR)

    @property
    def lines(self) -> list[str]:
        """The lines on which every process's copy of the list must agree."""
        return [str(member) for member in self.servers]

    def server(self, role: Role, server_id: int) -> Member:
        members = self.of(role)
        if server_id >= len(members):
            line = "host:port" if role is Role.GRAPH else f"`host:port {role.word}`"
            last = f"the last {role.value} is {len(members) - 1}"
            if not members:
                last = f"no {role.value} is listed"
            raise UserError(
                self.path or "the bundled ip_list.txt",
                f"--server_id is {server_id}, but {last}",
                f"Ids count from 0. Pass a lower one, or add a {line} line on every machine.",
            )
        return members[server_id]

    def listen_address(self, member: Member) -> Address:
        """Choose where a server listens so that the other machines in the list can reach it."""
        if member.address.is_own_name and not all(m.address.is_loopback for m in self.members):
            return Address("0.0.0.0", member.address.port)
        return member.address

    def check_peer(self, member: Member, server_id: int, lines: Sequence[str]) -> None:
        """Refuse a server that was started from another list, or as another line of this one."""
        # Graph4Rec's list has graph servers alone, and Paddle tells only some roles of the others.
        graph_lines = list(map(str, self.of(Role.GRAPH)))
        if list(lines) != self.lines and not (
            paddle.lists_servers() and list(lines) == graph_lines
        ):
            theirs = "; ".join(line for line in lines if line not in self.lines) or "nothing"
            ours = "; ".join(line for line in self.lines if line not in lines) or "nothing"
            raise UserError(
                member,
                f"its ip_list.txt differs from ours. Only it lists {theirs}. Only we list {ours}",
                "Give every machine the same file, and restart the servers that had another.",
            )
        if server_id != member.number:
            cause = f"it was started with --server_id {server_id}"
            raise UserError(member, cause, f"Restart it with --server_id {member.number}.")

    def _refuse_repeats(self) -> None:
        seen: dict[tuple[object, int | None], Member] = {}
        for member in self.servers:
            for spelling in (member.address.host, *member.address.ips):
                first = seen.setdefault((spelling, member.address.port), member)
                if first is not member:
                    cause = (
                        f"{member.address} is the same address as {first.address} ({first.place})"
                    )
                    raise UserError(member.place, cause, "Give each server its own host and port.")

    def _refuse_mixed_loopback(self) -> None:
        local = [m for m in self.servers if m.address.is_loopback and not m.address.is_own_name]
        remote = [m for m in self.members if m.address.ips and not m.address.is_loopback]
        if local and remote:
            raise UserError(
                local[0].place,
                f"{local[0].address} is a loopback address, which {remote[0].address} "
                f"({remote[0].place}) cannot reach",
                "List each machine by an address that the others can reach.",
            )


def resolve_cluster(named: Path | None, search_folder: bool = False) -> Cluster | None:
    """Find the cluster that a command is to use. None means that it runs in one process.

    A list that the user named comes first, then ./ip_list.txt, then Paddle's environment. Unless
    the command is one that searches the folder, ./ip_list.txt counts only under Paddle.
    """
    from_paddle = [] if named else paddle.graph_lines()
    if named or ((search_folder or from_paddle) and DEFAULT_LIST.exists()):
        path = named or DEFAULT_LIST
        cluster = Cluster.read(path)
        if cluster.of(Role.PARAMETERS) or not (added := paddle.parameter_lines(True)):
            return cluster
        return Cluster.parse("\n".join([read_typed_file(path), *added]), cluster.path)
    if from_paddle:
        return Cluster.parse("\n".join(from_paddle + paddle.parameter_lines(False)), paddle.PLACE)
    return None


def require_open_port(member: Member) -> None:
    """Say why a server cannot be reached. gRPC gives the same error for all of these causes."""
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
