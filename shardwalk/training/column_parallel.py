"""Runs a job whose workers split the columns (feature split), over torch.distributed with gloo.

Each worker loads the whole graph, and holds one range of the rows. Worker 0 leads: it has the
coordinator, and broadcasts each lease to the others.
"""

import contextlib
import dataclasses
import datetime
import os
import threading
from typing import Any

import msgspec
import torch
import torch.distributed as distributed
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from shardwalk.cluster.ranks import MEETING_VARIABLE, PeerLost, Rank
from shardwalk.config.settings import Config, training_settings
from shardwalk.durable import write_synced, writing_to
from shardwalk.errors import Failure, JobError, ShardwalkError, StaleError, UserError
from shardwalk.events import log
from shardwalk.formats.checkpoint import Checkpoint
from shardwalk.formats.summary import digest
from shardwalk.graph.client import GraphClient
from shardwalk.graph.connect import open_local_graph
from shardwalk.models.base import WorkerContext
from shardwalk.models.column_group import ColumnGroup, reaching_peers
from shardwalk.models.meter import Meter
from shardwalk.models.registry import column_model_of
from shardwalk.models.spec import ModelSpec
from shardwalk.parallel import Pool
from shardwalk.params.checkpoint_client import CheckpointClient
from shardwalk.params.client import ParameterClient
from shardwalk.params.service import ParameterService
from shardwalk.rpc import params_pb2 as pb
from shardwalk.rpc.services import ParametersApi
from shardwalk.training.loop import work_of
from shardwalk.training.tables import TableAccess
from shardwalk.training.warm.source import check_source
from shardwalk.training.worker import ColumnLeader, layout_of, train_with_own_rows

_DONE, _FAILED, _STALE, _END = 0, 1, 2, -1
# Workers wait for the leader for as long as a set-up or a save takes. A death shows at once.
_NO_LIMIT = datetime.timedelta(days=30)


def train_in_team(config: Config, rank: Rank) -> Checkpoint | None:
    """Train as one of the workers that split the columns. Only the leader gets the checkpoint."""
    if config.freeze:
        cause = "it does not work when workers split the columns"
        raise UserError("freeze", cause, "Use one worker.")
    check_source(config)
    meeting = os.environ.get(MEETING_VARIABLE)
    with reaching_peers():
        distributed.init_process_group(
            "gloo",
            f"file://{meeting}" if meeting else "env://",
            rank=rank.number,
            world_size=rank.of,
            timeout=datetime.timedelta(seconds=config.wait_seconds),
        )
        # Calls to the workers' rows come from another thread, so they have a group of their own.
        calls, collectives = (distributed.new_group(timeout=_NO_LIMIT) for _ in range(2))
    group = ColumnGroup(collectives, in_bfloat16=config.compression not in ("auto", "none"))
    graph = open_local_graph(config)
    _require_alike(calls, digest([graph.fingerprint, training_settings(config)]))
    service = ParameterService(config, server_id=rank.number, servers=rank.of)
    if rank.number == 0:
        return _lead(config, graph, group, service, calls)
    threading.Thread(target=_serve, args=[calls, service], daemon=True).start()
    _follow(config, graph, group, service)
    return None


def _as_member(config: Config, group: ColumnGroup) -> ModelSpec:
    """Return the config's model, with a trainer that works as one member of the group."""
    model = column_model_of(config)
    make_trainer = model.column_trainer
    assert make_trainer is not None
    return dataclasses.replace(model, trainer=lambda context: make_trainer(context, group))


def _lead(
    config: Config, graph: GraphClient, group: ColumnGroup, own: ParameterService, calls: Any
) -> Checkpoint:
    log.info("Graph: %s", graph.summary)
    log.info("%d workers split the %d columns.", group.size, config.embed_size)
    links = [_Link(calls, rank) for rank in range(1, group.size)]
    others = [ParametersApi.over(link) for link in links]

    def announce(lease: pb.Lease) -> None:
        if lease.kind != lease.SET_UP:
            group.broadcast(lease.SerializeToString())

    leader = ColumnLeader(_as_member(config, group), own, others, announce)
    checkpoint = train_with_own_rows(config, graph, leader=leader)
    # Infer needs every part, and the other workers' disks may be their own.
    fetch = CheckpointClient(others).checkpoint(config.save_dir, checkpoint.manifest).fetch
    for part in checkpoint.manifest.parts:
        path = checkpoint.folder / part.file
        if not path.exists() and fetch and (data := fetch(part)):
            with writing_to(path, "save_dir"):
                write_synced(path, data)
    for link in links:
        link.end()
    announce(pb.Lease(kind=pb.Lease.FINISHED))
    group.barrier()
    return checkpoint


def _follow(config: Config, graph: GraphClient, group: ColumnGroup, own: ParameterService) -> None:
    """Carry out each lease that the leader announces, until the job ends."""
    with Pool(config.thread_count) as pool:
        model = _as_member(config, group)
        trainer = model.trainer(WorkerContext(config, graph, pool, model.tables(config)))
        access = TableAccess(ParameterClient([own]), own, layout_of(trainer), pool)
        while (lease := pb.Lease.FromString(group.broadcast())).kind != lease.FINISHED:
            phase = trainer.train if lease.kind == lease.TRAIN else trainer.validate
            phase(work_of(lease), access.under(lease), Meter())
    group.barrier()


class _Link:
    """Carries the leader's calls to another worker's rows, such as those that save a checkpoint.

    The workers know no address of each other's, so the calls go over gloo and not over gRPC.
    """

    def __init__(self, calls: Any, rank: int) -> None:
        self._calls, self._rank, self._lock = calls, rank, threading.Lock()

    def call(self, method: str, request: Message) -> Any:
        described = ParametersApi.descriptor.methods_by_name[method]
        with self._lock:
            _send(self._calls, self._rank, described.index, request.SerializeToString())
            outcome, data = _receive(self._calls, self._rank)
        if outcome == _FAILED:
            failure = msgspec.json.decode(data, type=Failure)
            raise msgspec.structs.replace(failure, place=f"{self}: {failure.place}").error()
        if outcome == _STALE:
            raise StaleError(f"{self}: {data.decode()}")
        return GetMessageClass(described.output_type).FromString(data)

    def end(self) -> None:
        with self._lock:
            _send(self._calls, self._rank, _END, b"")

    def close(self) -> None:
        pass

    def __str__(self) -> str:
        return f"worker {self._rank}"


def _serve(calls: Any, service: ParameterService) -> None:
    """Answer the leader's `_Link`."""
    # The main thread finds a broken connection too, and reports it.
    with contextlib.suppress(PeerLost):
        while (asked := _receive(calls, 0))[0] != _END:
            method = ParametersApi.descriptor.methods[asked[0]]
            try:
                request = GetMessageClass(method.input_type).FromString(asked[1])
                reply = _DONE, service.handler(method.name)(request).SerializeToString()
            except StaleError as error:
                reply = _STALE, str(error).encode()
            except ShardwalkError as error:
                reply = _FAILED, msgspec.json.encode(error.failure())
            except Exception as error:
                log.exception("%s failed", method.name)
                failure = JobError(method.name, repr(error), "See its log.").failure()
                reply = _FAILED, msgspec.json.encode(failure)
            _send(calls, 0, *reply)


@reaching_peers()
def _send(calls: Any, rank: int, kind: int, data: bytes) -> None:
    distributed.send(torch.tensor([kind, len(data)]), rank, calls)
    if data:
        distributed.send(torch.frombuffer(bytearray(data), dtype=torch.uint8), rank, calls)


@reaching_peers()
def _receive(calls: Any, rank: int) -> tuple[int, bytes]:
    distributed.recv(head := torch.tensor([0, 0]), rank, calls)
    data = torch.empty(int(head[1]), dtype=torch.uint8)
    if len(data):
        distributed.recv(data, rank, calls)
    return int(head[0]), data.numpy().tobytes()


def _require_alike(calls: Any, own_digest: str) -> None:
    """Refuse to go on unless every worker has the same graph and settings."""
    digests = [torch.tensor([0]) for _ in range(distributed.get_world_size())]
    with reaching_peers():
        distributed.all_gather(digests, torch.tensor([int(own_digest, 16) >> 1]), calls)
    for rank, theirs in enumerate(digests):
        if theirs != digests[0]:
            cause = "its edges or settings differ from worker 0's"
            raise UserError(f"worker {rank}", cause, "Give every worker the same config and files.")
