"""Joins the workers of a feature-split job into a team, over torch.distributed with gloo."""

import contextlib
import datetime
import os
import threading
from collections.abc import Iterator
from typing import Any

import msgspec
import torch
import torch.distributed as distributed
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from shardwalk.cluster.ranks import MEETING_VARIABLE, Rank
from shardwalk.config.settings import Config, training_settings
from shardwalk.durable import write_synced, writing_to
from shardwalk.errors import Failure, JobError, ShardwalkError, StaleError, UserError
from shardwalk.events import log
from shardwalk.formats.checkpoint import Checkpoint
from shardwalk.formats.summary import digest
from shardwalk.graph.client import GraphClient
from shardwalk.machine import allowed_cores
from shardwalk.models.base import WorkerContext
from shardwalk.models.gnn.column_group import ColumnGroup
from shardwalk.models.gnn.trainer import GradientTrainer
from shardwalk.models.registry import encoder_of
from shardwalk.parallel import Pool
from shardwalk.params.client import SERVICE, ParameterClient
from shardwalk.params.service import ParameterService
from shardwalk.rpc import params_pb2 as pb
from shardwalk.rpc.calls import Direct
from shardwalk.rpc.host import Host
from shardwalk.training.warm.source import check_source
from shardwalk.training.worker import train_with_own_rows

_METHODS = list(SERVICE.methods)
_DONE, _FAILED, _SUPERSEDED, _END = 0, 1, 2, -1
# Members wait on the leader for as long as a set-up or a save takes. A death shows at once.
_NO_LIMIT = datetime.timedelta(days=30)


def train_in_team(config: Config, rank: Rank) -> Checkpoint | None:
    """The leader gets the checkpoint."""
    if config.freeze:
        raise UserError(
            "freeze", "it does not work when workers split the columns", "Use one worker."
        )
    check_source(config)
    with _explaining():
        meeting = os.environ.get(MEETING_VARIABLE)
        where = f"file://{meeting}" if meeting else "env://"
        retry_seconds = datetime.timedelta(seconds=config.wait_seconds)
        distributed.init_process_group(
            "gloo", where, rank=rank.number, world_size=rank.of, timeout=retry_seconds
        )
        calls = distributed.new_group(timeout=_NO_LIMIT)
        graph = GraphClient.load(config)
        _require_alike(calls, digest([graph.fingerprint, training_settings(config)]))
        service = ParameterService(config, Host(), rank.number, rank.of)
        team = ColumnGroup(
            service,
            distributed.new_group(timeout=_NO_LIMIT),
            halves=config.compression not in ("auto", "none"),
        )
        if rank.number == 0:
            return _lead(config, graph, team, calls)
        _follow(config, graph, team, calls)
    return None


def _lead(config: Config, graph: GraphClient, team: ColumnGroup, calls: Any) -> Checkpoint:
    log.info("Graph: %s", graph.summary)
    log.info("%d workers split the %d columns.", team.size, config.embed_size)
    others = [_Member(calls, rank) for rank in range(1, team.size)]
    team.param_servers = [Direct(team.service), *others]
    checkpoint = train_with_own_rows(config, graph, team)
    served = ParameterClient(team.param_servers).checkpoint(config.save_dir, checkpoint.manifest)
    # Infer needs every part, and the other members' disks may be their own.
    for part in checkpoint.manifest.parts:
        if (
            not (path := checkpoint.folder / part.file).exists()
            and served.fetch
            and (data := served.fetch(part))
        ):
            with writing_to(path, "save_dir"):
                write_synced(path, data)
    for member in others:
        member.end()
    team.lead(pb.Lease(kind=pb.Lease.FINISHED))
    team.meet()
    return checkpoint


def _follow(config: Config, graph: GraphClient, team: ColumnGroup, calls: Any) -> None:
    own = Direct(team.service)
    threading.Thread(target=_serve, args=[calls, own], daemon=True).start()
    with Pool(config.threads or allowed_cores()) as pool:
        GradientTrainer(
            WorkerContext(config, graph, ParameterClient([own]), pool, 1, team), encoder_of(config)
        ).follow()
    team.meet()


class _Member:
    """Another member's rows, as an endpoint."""

    def __init__(self, calls: Any, rank: int) -> None:
        self._calls, self._rank, self._lock = calls, rank, threading.Lock()

    def call(self, method: str, request: Message) -> Any:
        described = SERVICE.methods_by_name[method]
        with self._lock, _explaining():
            _send(self._calls, self._rank, described.index, request.SerializeToString())
            outcome, data = _receive(self._calls, self._rank)
        if outcome == _FAILED:
            failure = msgspec.json.decode(data, type=Failure)
            raise msgspec.structs.replace(failure, place=f"{self}: {failure.place}").error()
        if outcome == _SUPERSEDED:
            raise StaleError(f"{self}: {data.decode()}")
        return GetMessageClass(described.output_type).FromString(data)

    def end(self) -> None:
        with self._lock:
            _send(self._calls, self._rank, _END, b"")

    def close(self) -> None:
        pass

    def __str__(self) -> str:
        return f"worker {self._rank}"


def _serve(calls: Any, own: Direct) -> None:
    # The main thread meets a broken connection too, and reports it.
    with contextlib.suppress(RuntimeError):
        while (asked := _receive(calls, 0))[0] != _END:
            method = _METHODS[asked[0]]
            try:
                reply = (
                    _DONE,
                    own.call(
                        method.name, GetMessageClass(method.input_type).FromString(asked[1])
                    ).SerializeToString(),
                )
            except StaleError as error:
                reply = _SUPERSEDED, str(error).encode()
            except Exception as error:
                known = (
                    error
                    if isinstance(error, ShardwalkError)
                    else JobError(method.name, repr(error), "See its log.")
                )
                reply = _FAILED, msgspec.json.encode(known.failure())
            _send(calls, 0, *reply)


def _send(calls: Any, rank: int, kind: int, data: bytes) -> None:
    distributed.send(torch.tensor([kind, len(data)]), rank, calls)
    if data:
        distributed.send(torch.frombuffer(bytearray(data), dtype=torch.uint8), rank, calls)


def _receive(calls: Any, rank: int) -> tuple[int, bytes]:
    distributed.recv(head := torch.tensor([0, 0]), rank, calls)
    data = torch.empty(int(head[1]), dtype=torch.uint8)
    if len(data):
        distributed.recv(data, rank, calls)
    return int(head[0]), data.numpy().tobytes()


def _require_alike(calls: Any, ours: str) -> None:
    marks = [torch.tensor([0]) for _ in range(distributed.get_world_size())]
    distributed.all_gather(marks, torch.tensor([int(ours, 16) >> 1]), calls)
    for rank, mark in enumerate(marks):
        if mark != marks[0]:
            raise UserError(
                f"worker {rank}",
                "its edges or settings differ from worker 0's",
                "Give every worker the same config and files.",
            )


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, distributed.DistError) and "gloo" not in str(error).lower():
            raise
        cause = (
            f"another worker has ended, or cannot be reached ({str(error).splitlines()[0][-200:]})"
        )
        remedy = (
            "The same command resumes. If they never met, set GLOO_SOCKET_IFNAME to the "
            "network's interface."
        )
        raise JobError("the team", cause, remedy) from None
