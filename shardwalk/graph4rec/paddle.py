"""A cluster as Paddle's environment describes it.

Each node has a graph server on its first port. Parameter servers are Paddle's own, or else one on
each node's second port.
"""

import os

from shardwalk.cluster.ip_list import Role
from shardwalk.errors import UserError, excerpt

PLACE = "Paddle's environment"
_SERVERS = "PADDLE_PSERVERS_IP_PORT_LIST"


def is_present() -> bool:
    return any(os.environ.get(name) for name in ("PADDLE_TRAINERS", "PADDLE_TRAINER_ID", _SERVERS))


def whole_number(name: str, default: str | None = None) -> int:
    text = os.environ.get(name, "").strip() or default
    if text is None:
        raise UserError(name, "this variable is not set", "Set it, or pass the id as a flag.")
    if not (text.isascii() and text.isdecimal() and len(text) < 7):
        cause = f"{excerpt(text)} is not a whole number"
        raise UserError(name, cause, "Correct or unset the variable.")
    return int(text)


def place_of(role: Role) -> tuple[int, int]:
    """This process's id within its role, and how many workers there are."""
    stated = os.environ.get("TRAINING_ROLE", "TRAINER")
    if stated not in ("TRAINER", "PSERVER") or (stated == "PSERVER" and role is Role.WORKER):
        cause = f"a {role.value} cannot take the role {excerpt(stated)}"
        remedy = "Run `python -m trainer` as TRAINER, and `python -m param_server` as PSERVER."
        raise UserError("TRAINING_ROLE", cause, remedy)
    if role is Role.PARAMETERS and (servers := _listed(_SERVERS)):
        own = f"{os.environ.get('POD_IP')}:{os.environ.get('PADDLE_PORT')}"
        return _position(own, servers, "POD_IP and PADDLE_PORT"), 1
    endpoint, nodes = os.environ.get("PADDLE_CURRENT_ENDPOINT"), _nodes()
    if not endpoint:
        # Without Paddle's launcher, the id numbers the node.
        return whole_number("PADDLE_TRAINER_ID"), len(nodes) or whole_number(
            "PADDLE_TRAINERS_NUM", "1"
        )
    if role is Role.WORKER:
        ranks = len(_listed("PADDLE_TRAINER_ENDPOINTS")) or 1
        return whole_number("PADDLE_TRAINER_ID"), whole_number("PADDLE_TRAINERS_NUM", str(ranks))
    every = [one for node in nodes for one in node]
    return _position(endpoint, every, "PADDLE_CURRENT_ENDPOINT") // len(nodes[0]), 1


def graph_lines() -> list[str]:
    return [node[0] for node in _nodes()]


def parameter_lines(with_own_list: bool) -> list[str]:
    spare = [] if with_own_list else [node[1] for node in _nodes() if len(node) > 1]
    return [f"{address} ps" for address in _listed(_SERVERS) or spare]


def _listed(name: str) -> list[str]:
    return os.environ.get(name, "").replace(",", " ").split()


def _position(wanted: str, addresses: list[str], place: str) -> int:
    if wanted not in addresses:
        cause = f"{excerpt(wanted)} is not among {excerpt(', '.join(addresses), 400)}"
        raise UserError(place, cause, "Correct the variable, or pass --server_id.")
    return addresses.index(wanted)


def _nodes() -> list[list[str]]:
    """Each node's endpoints. They go by position, because two nodes may share a host."""
    hosts, endpoints = _listed("PADDLE_TRAINERS"), _listed("DISTRIBUTED_TRAINER_ENDPOINTS")
    if endpoints:
        each = whole_number(
            "TRAINER_PORTS_NUM", str(len(endpoints) // (len(hosts) or len(endpoints)))
        )
        if not each or len(endpoints) % each:
            cause = f"{len(endpoints)} endpoints do not make nodes of {each} ports"
            raise UserError("DISTRIBUTED_TRAINER_ENDPOINTS", cause, "Check TRAINER_PORTS_NUM.")
        nodes = [endpoints[first : first + each] for first in range(0, len(endpoints), each)]
        return nodes[: len(hosts) or None]
    if not (hosts and os.environ.get("PADDLE_PORT")):
        return [[one] for one in _listed("PADDLE_TRAINER_ENDPOINTS")]
    first, each = whole_number("PADDLE_PORT"), max(1, whole_number("TRAINER_PORTS_NUM", "1"))
    # A host that comes again goes on counting, since its first ports are taken.
    starts = [first + each * hosts[:at].count(host) for at, host in enumerate(hosts)]
    return [
        [f"{host}:{port}" for port in range(start, start + each)]
        for host, start in zip(hosts, starts, strict=True)
    ]
