"""Reads a cluster, and this process's rank, from the variables that Paddle's launchers set.

Each node has a graph server on its first port. Parameter servers are Paddle's own, or else one on
each node's second port.
"""

import os

from shardwalk.environment import whole_number
from shardwalk.errors import UserError, excerpt

PLACE = "Paddle's environment"
_SERVERS = "PADDLE_PSERVERS_IP_PORT_LIST"


def is_present() -> bool:
    return any(os.environ.get(name) for name in ("PADDLE_TRAINERS", "PADDLE_TRAINER_ID", _SERVERS))


def lists_servers() -> bool:
    return _SERVERS in os.environ


def rank(is_worker: bool, is_param_server: bool) -> tuple[int, int]:
    """Return this process's id within its role, and how many workers there are."""
    stated = os.environ.get("TRAINING_ROLE", "TRAINER")
    if stated not in ("TRAINER", "PSERVER") or (stated == "PSERVER" and is_worker):
        cause = f"a {'worker' if is_worker else 'server'} cannot take the role {excerpt(stated)}"
        remedy = "Run `python -m trainer` as TRAINER, and `python -m param_server` as PSERVER."
        raise UserError("TRAINING_ROLE", cause, remedy)
    if is_param_server and (servers := _listed(_SERVERS)):
        own = f"{os.environ.get('POD_IP')}:{os.environ.get('PADDLE_PORT')}"
        return _position(own, servers, "POD_IP and PADDLE_PORT"), 1
    endpoint, nodes = os.environ.get("PADDLE_CURRENT_ENDPOINT"), _nodes()
    if not endpoint:
        # Without Paddle's launcher, the id numbers the node.
        return whole_number("PADDLE_TRAINER_ID"), len(nodes) or whole_number(
            "PADDLE_TRAINERS_NUM", "1"
        )
    if is_worker:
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
    """Group the endpoints into nodes by position, because two nodes may share a host."""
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
    # A host that is listed twice takes the next ports, because its first ones are in use.
    starts = [first + each * hosts[:at].count(host) for at, host in enumerate(hosts)]
    return [
        [f"{host}:{port}" for port in range(start, start + each)]
        for host, start in zip(hosts, starts, strict=True)
    ]
