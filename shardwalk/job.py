"""A whole job: train, infer and evaluate, on any shape of cluster."""

import contextlib
import secrets
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from graph_server.admission import second_worker
from graph_server.client import Graph
from shardwalk.evaluate import Scores, evaluate
from shardwalk.held_out import check_held_out
from shardwalk_core.checkpoint import Checkpoint
from shardwalk_core.cluster import DEFAULT_LIST, Role
from shardwalk_core.command import Flags, note_toy_data, start_log
from shardwalk_core.embeddings import EmbeddingsManifest, check_replaceable
from shardwalk_core.errors import UserError
from shardwalk_core.events import log
from shardwalk_core.job import WorkerRecord
from shardwalk_core.machine import Usage, allowed_cores, usage
from shardwalk_core.settings import Config
from shardwalk_core.units import duration_text
from trainer.infer import infer, output_folder
from trainer.locate import locate_checkpoint
from trainer.models import require_trainable
from trainer.session import Seat
from trainer.worker import train_alone, train_on_cluster

if TYPE_CHECKING:
    from shardwalk_core.rpc_client import Network


@dataclass(frozen=True)
class Shape:
    """The counts of roles that the user asked for."""

    graph_servers: int | None = None
    param_servers: int | None = None
    workers: int | None = None


class RunResult(msgspec.Struct, kw_only=True):
    job_id: str
    checkpoint: str
    embeddings: str
    nodes: dict[str, int]
    pairs: int
    wire_bytes: int
    workers: list[WorkerRecord]
    graph_servers: list[Usage]
    param_servers: list[Usage]
    run: Usage
    seconds: float = 0.0
    eval: Scores | None = None


def run_job(flags: Flags, shape: Shape) -> RunResult:
    started, config = time.monotonic(), flags.config()
    start_log(config, "run")
    note_toy_data(config)
    # Whatever would fail after training must fail now.
    require_trainable(config.model)
    check_replaceable(output_folder(config))
    check_held_out(config)

    if flags.ip_config:
        if shape.graph_servers or shape.param_servers:
            remedy = "Leave out --graph_servers and --param_servers."
            raise UserError(
                flags.ip_config, "the list already says which servers there are", remedy
            )
        result = _run_on_standing_cluster(flags, config, shape.workers or 1)
    elif shape != Shape():
        result = _run_on_new_cluster(flags, config, shape)
    else:
        if DEFAULT_LIST.exists():
            log.info("Running in one process. To use %s, pass it as --ip_config.", DEFAULT_LIST)
        checkpoint, graph = train_alone(config)
        written = infer(
            config, checkpoint, lambda: contextlib.nullcontext(graph), output_folder(config)
        )
        del graph
        result = _result(config, checkpoint, written, [], [])

    if config.eval:
        result.eval = evaluate(config)
        log.info("%s", result.eval)
    note_toy_data(config)
    result.seconds = time.monotonic() - started
    log.info(
        "Done in %s. The embeddings are in %s", duration_text(result.seconds), result.embeddings
    )
    return result


def infer_job(flags: Flags, config: Config, source: Path | None, folder: Path | None) -> None:
    network = flags.network(config) if flags.ip_config else None
    _infer(config, network, source, (folder or output_folder(config)).absolute())
    note_toy_data(config)


def _infer(
    config: Config, network: "Network | None", source: Path | None, folder: Path
) -> tuple[Checkpoint, EmbeddingsManifest]:
    def open_graph() -> Graph:
        return Graph.connect(config, network, refresh=False) if network else Graph.load(config)

    with locate_checkpoint(config, network, source) as checkpoint:
        return checkpoint, infer(config, checkpoint, open_graph, folder)


def _run_on_new_cluster(flags: Flags, config: Config, shape: Shape) -> RunResult:
    from shardwalk.local_cluster import LocalCluster

    workers = shape.workers or 1
    param_servers = 1 if shape.param_servers is None else shape.param_servers
    if workers > 1 and not param_servers:
        raise second_worker("--param_servers 0", f"--workers is {workers}")
    with LocalCluster(flags, config) as local:
        network = local.start_servers(shape.graph_servers or 1, param_servers)
        local.run_workers(workers)
        # The workers have ended, and infer can have all their threads.
        if config.threads:
            config = msgspec.structs.replace(
                config, threads=min(config.threads * workers, allowed_cores())
            )
        return local.supervisor.keeping_servers_up(lambda: _finish(config, network, before=None))


def _run_on_standing_cluster(flags: Flags, config: Config, workers: int) -> RunResult:
    from shardwalk.control import usages
    from shardwalk.local_cluster import LocalCluster

    network = flags.network(config)
    if workers > 1 and not network.cluster.of(Role.PARAMETERS):
        raise second_worker(flags.ip_config, f"--workers is {workers}")
    before = usages(network)
    if workers == 1:
        expected = max(1, len(network.cluster.of(Role.WORKER)))
        train_on_cluster(config, network, Seat(expected_workers=expected, run=secrets.token_hex(8)))
    else:
        with LocalCluster(flags, config) as local:
            local.run_workers(workers)
    return _finish(config, network, before)


def _finish(
    config: Config, network: "Network", before: dict[Role, list[Usage]] | None
) -> RunResult:
    from shardwalk.control import usages

    checkpoint, written = _infer(config, network, None, output_folder(config))
    used = usages(network)
    if before:
        used = {role: list(map(Usage.since, used[role], before[role])) for role in used}
    return _result(config, checkpoint, written, used[Role.GRAPH], used[Role.PARAMETERS])


def _result(
    config: Config,
    checkpoint: Checkpoint,
    written: EmbeddingsManifest,
    graph_servers: list[Usage],
    param_servers: list[Usage],
) -> RunResult:
    return RunResult(
        job_id=checkpoint.manifest.job_id,
        checkpoint=str(checkpoint.folder),
        embeddings=str(output_folder(config)),
        nodes={str(name): count for name, count in written.nodes.items()},
        pairs=checkpoint.manifest.pairs,
        # Every message has a server at one end, and only that end counts it.
        wire_bytes=sum(
            one.sent_bytes + one.received_bytes for one in graph_servers + param_servers
        ),
        workers=list(checkpoint.manifest.workers.values()),
        graph_servers=graph_servers,
        param_servers=param_servers,
        run=usage(),
    )
