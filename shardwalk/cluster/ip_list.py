"""`ip_list.txt`: the one file that describes a whole cluster."""

import contextlib
import ipaddress
import os
import re
import socket
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from pathlib import Path

from shardwalk.errors import UserError, excerpt, nearest_hint
from shardwalk.small_files import read_typed_file

IpAddress = ipaddress.IPv4Address | ipaddress.IPv6Address

DEFAULT_LIST = Path("ip_list.txt")
GRAPH_PORT, PARAMETER_PORT = 8813, 8900


class Role(Enum):
    GRAPH = "graph server"
    PARAMETERS = "parameter server"
    AGGREGATOR = "aggregator"
    WORKER = "worker"


_ROLE_WORDS = {
    "graph": Role.GRAPH,
    "ps": Role.PARAMETERS,
    "aggregator": Role.AGGREGATOR,
    "worker": Role.WORKER,
}


@dataclass(frozen=True)
class Address:
    host: str
    port: int | None

    @staticmethod
    def parse(text: str, place: str, needs_port: bool = True) -> "Address":
        match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|(\w[\w.-]*))(?::(\d{1,5}))?", text, re.ASCII)
        port = int(match[3]) if match and match[3] else None
        if not match or (needs_port and port is None) or not (port is None or 0 < port < 65536):
            remedy = "Write host:port, such as 10.0.0.1:8813, with a port from 1 to 65535."
            raise UserError(place, f"{excerpt(text)} is not an address", remedy)
        return Address((match[1] or match[2]).lower(), port)

    @cached_property
    def ips(self) -> frozenset[IpAddress]:
        """Empty for a name that does not resolve, which it may yet do once its pod is up."""
        with contextlib.suppress(OSError, UnicodeError):
            found = socket.getaddrinfo(self.host, None, type=socket.SOCK_STREAM)
            return frozenset(ipaddress.ip_address(entry[4][0]) for entry in found)
        return frozenset()

    @property
    def is_loopback(self) -> bool:
        return bool(self.ips) and all(ip.is_loopback for ip in self.ips)

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port is None else f"{host}:{self.port}"


@dataclass(frozen=True)
class Member:
    role: Role
    number: int
    address: Address
    place: str

    def __str__(self) -> str:
        return f"{self.role.value} {self.number} at {self.address}"


@dataclass(frozen=True)
class Cluster:
    members: tuple[Member, ...]
    path: Path | str | None = None
    """A file, or words for where else the list came from. None for the bundled list."""

    @staticmethod
    def read(path: Path) -> "Cluster":
        return Cluster.parse(read_typed_file(path), path.absolute())

    @staticmethod
    def find(path: Path | None) -> "Cluster":
        """The list that was named, else the working folder's, Paddle's, or the bundled one."""
        from shardwalk.graph4rec import paddle

        if path or DEFAULT_LIST.exists():
            cluster = Cluster.read(path or DEFAULT_LIST)
            if cluster.of(Role.PARAMETERS) or not (added := paddle.parameter_lines(True)):
                return cluster
            text = "\n".join([read_typed_file(path or DEFAULT_LIST), *added])
            return Cluster.parse(text, cluster.path)
        if lines := paddle.graph_lines():
            return Cluster.parse("\n".join(lines + paddle.parameter_lines(False)), paddle.PLACE)
        return Cluster.parse(f"127.0.0.1:{GRAPH_PORT}", None)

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
        """What every process's copy must agree on."""
        return [str(member) for member in self.servers]

    def server(self, role: Role, server_id: int) -> Member:
        members = self.of(role)
        if server_id >= len(members):
            word = next(word for word, known in _ROLE_WORDS.items() if known is role)
            line = "host:port" if role is Role.GRAPH else f"`host:port {word}`"
            last = f"the last {role.value} is {len(members) - 1}"
            if not members:
                last = f"no {role.value} is listed"
            raise UserError(
                self.path or "the bundled ip_list.txt",
                f"--server_id is {server_id}, but {last}",
                f"Ids count from 0. Pass a lower one, or add a {line} line on every machine.",
            )
        return members[server_id]

    def check_peer(self, member: Member, server_id: int, lines: list[str]) -> None:
        """Refuses a server that was started from another list, or as another line of this one."""
        # Graph4Rec's list has graph servers alone, and Paddle tells only some roles of the others.
        from_paddle = "PADDLE_PSERVERS_IP_PORT_LIST" in os.environ
        if lines != self.lines and not (
            from_paddle and lines == list(map(str, self.of(Role.GRAPH)))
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
        local = [member for member in self.servers if member.address.is_loopback]
        remote = [m for m in self.members if m.address.ips and not m.address.is_loopback]
        if local and remote:
            raise UserError(
                local[0].place,
                f"{local[0].address} is a loopback address, which {remote[0].address} "
                f"({remote[0].place}) cannot reach",
                "List each machine by an address that the others can reach.",
            )
