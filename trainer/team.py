"""Trains with workers that torchrun has started, and that have no servers.

Each loads the graph, and is a parameter server as well. Worker 0 is also the coordinator. They
learn each other's addresses from torchrun's store, and all else goes over our own protocol.
"""

import contextlib
import dataclasses
import os
import secrets
import socket
from collections.abc import Iterator
from datetime import timedelta

from shardwalk.cluster.address import Address
from shardwalk.cluster.ip_list import Cluster, Member, Role
from shardwalk.cluster.ranks import Rank
from shardwalk.command import Flags
from shardwalk.config.settings import Config
from shardwalk.coordinator.service import CoordinatorService
from shardwalk.durable import write_synced, writing_to
from shardwalk.errors import JobError
from shardwalk.events import log
from shardwalk.formats.checkpoint import Checkpoint
from shardwalk.graph.connect import open_local_graph
from shardwalk.models.registry import require_trainable
from shardwalk.params.checkpoint_client import CheckpointClient
from shardwalk.params.client import ParameterClient
from shardwalk.params.service import ParameterService
from shardwalk.rpc.client import ClusterConnector
from shardwalk.rpc.security import Security
from shardwalk.rpc.server import Server
from shardwalk.signals import LAST_SAVE_SECONDS, Terminated
from shardwalk.training.session import WorkerOptions
from shardwalk.training.warm.model_choice import with_model_of_source
from shardwalk.training.warm.source import check_source
from shardwalk.training.worker import work_on_job

_PLACE = "MASTER_ADDR"
# Workers wait for each other for as long as a load or a copy takes. torchrun notices a death.
_NO_LIMIT = timedelta(days=7)


def train_in_team(flags: Flags, config: Config, rank: Rank) -> Checkpoint | None:
    """Worker 0 ends with every part of the checkpoint on its own disk."""
    require_trainable(config)
    check_source(config)
    meeting = _Meeting(rank, config.wait_seconds)
    security = Security.load(flags.token_file, flags.insecure, flags.tls_dir)
    made_up = meeting.tell("token", secrets.token_hex(16))[0]
    security = dataclasses.replace(security, token=security.token or made_up)
    graph = open_local_graph(config)
    log.info("Graph: %s", graph.summary)

    listening, named = _own_hosts(rank)
    server = Server(Address(listening, 0), _PLACE, security)
    address = Address(named, server.address.port)
    server.add(own := ParameterService(config, server, rank.number, rank.of))
    members = [
        Member(Role.PARAMETERS, number, Address.parse(text, _PLACE), f"worker {number}")
        for number, text in enumerate(meeting.tell("address", str(address)))
    ]
    network = ClusterConnector(Cluster(tuple(members)), security, config.wait_seconds)
    servers = [own if one.number == rank.number else network.parameters(one) for one in members]
    leading = None if rank.number else CoordinatorService(config.save_dir, ParameterClient(servers))
    if leading:
        server.add(leading)

    def save_before_leaving() -> None:
        if leading:
            leading.shut_down(save=True, seconds=LAST_SAVE_SECONDS)
        else:
            own.stay_for_last_save(LAST_SAVE_SECONDS)
        raise Terminated()

    with server.running(save_before_leaving), ParameterClient(servers) as parameters:
        config = with_model_of_source(config, CheckpointClient(servers))
        coordinator, options = leading or network.coordinator(), WorkerOptions(rank.number, rank.of)
        result = work_on_job(config, graph, parameters, coordinator, options)
        if leading and result:
            _fetch_parts(CheckpointClient(servers).checkpoint(config.save_dir, result.manifest))
        meeting.part()
    return result


class _Meeting:
    """The launcher's store. Without torchrun, worker 0 serves it."""

    def __init__(self, rank: Rank, seconds: float) -> None:
        from torch.distributed.rendezvous import rendezvous

        self._rank = rank
        with _reaching_store():
            limit = timedelta(seconds=seconds)
            self._store = next(rendezvous("env://", rank.number, rank.of, timeout=limit))[0]
            self._store.set_timeout(_NO_LIMIT)

    def tell(self, topic: str, text: str) -> list[str]:
        """Wait until every worker has given its text, and return them all."""
        return self._hear(self._say(topic, text))

    def part(self) -> None:
        """Wait for all. Worker 0 leaves last, because the others may need its store."""
        self.tell("done", "")
        keys = self._say("left", "")
        self._hear([] if self._rank.number else keys)

    def _say(self, topic: str, text: str) -> list[str]:
        # The store outlives the workers that torchrun restarts.
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
        keys = [f"shardwalk/{restarts}/{topic}/{number}" for number in range(self._rank.of)]
        with _reaching_store():
            self._store.set(keys[self._rank.number], text)
        return keys

    def _hear(self, keys: list[str]) -> list[str]:
        with _reaching_store():
            return [self._store.get(key).decode() for key in keys]


@contextlib.contextmanager
def _reaching_store() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        detail = str(error).partition("\n")[0][-200:]
        cause = f"the workers cannot reach each other there ({detail})"
        raise JobError(
            _PLACE, cause, "Check that all of them have started, and run again."
        ) from None


def _own_hosts(rank: Rank) -> tuple[str, str]:
    """Return where to listen, and how the others name this machine: by its route to the store."""
    master = Address(os.environ[_PLACE], int(os.environ["MASTER_PORT"]))
    if master.is_own_name and os.environ.get("LOCAL_WORLD_SIZE") != str(rank.of):
        return "0.0.0.0", master.host
    ip = min(master.ips, key=lambda one: one.version)
    with socket.socket(
        socket.AF_INET6 if ip.version == 6 else socket.AF_INET, socket.SOCK_DGRAM
    ) as way:
        # This sends nothing.
        way.connect((str(ip), master.port))
        return way.getsockname()[0], way.getsockname()[0]


def _fetch_parts(checkpoint: Checkpoint) -> None:
    """Infer needs every part, and the other workers' disks may be their own."""
    for part in checkpoint.manifest.parts:
        path = checkpoint.folder / part.file
        if not path.exists() and checkpoint.fetch and (data := checkpoint.fetch(part)):
            with writing_to(path, "save_dir"):
                write_synced(path, data)
