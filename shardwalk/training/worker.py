"""Sets a worker up, in one process or on a cluster, and sees it through a job."""

import contextlib
import time
from typing import TYPE_CHECKING

from shardwalk.cluster.ip_list import Role
from shardwalk.command import Terminated
from shardwalk.config.settings import Config, training_settings
from shardwalk.coordinator.service import LAST_SAVE_SECONDS, CoordinatorService
from shardwalk.coordinator.workers import HEARTBEAT_SECONDS
from shardwalk.events import log
from shardwalk.formats.checkpoint import Checkpoint
from shardwalk.formats.job import JobSpec, TableLayout
from shardwalk.graph.admission import only_worker, second_worker
from shardwalk.graph.client import SERVICE as GRAPH
from shardwalk.graph.client import GraphClient
from shardwalk.machine import allowed_cores
from shardwalk.models.base import WorkerContext
from shardwalk.models.registry import model_of, require_trainable
from shardwalk.models.warm_start import warm_tables
from shardwalk.monitoring import serving_metrics
from shardwalk.parallel import Pool
from shardwalk.params.client import COORDINATOR, ParameterClient
from shardwalk.params.service import ParameterService
from shardwalk.rpc import graph_pb2
from shardwalk.rpc.calls import Direct, Endpoint
from shardwalk.rpc.host import Host
from shardwalk.sizing.limits import is_skip_gram
from shardwalk.training import loop, stats
from shardwalk.training.compression import choose_wire
from shardwalk.training.infer import check_output
from shardwalk.training.session import Session, WorkerOptions, job_status
from shardwalk.training.warm.drift import warm_report
from shardwalk.training.warm.source import check_source
from shardwalk.units import plural

if TYPE_CHECKING:
    from shardwalk.models.gnn.column_group import ColumnGroup
    from shardwalk.rpc.client import ClusterConnector

_HEARTBEATS_MISSED = 6


def train_alone(config: Config) -> tuple[Checkpoint, GraphClient]:
    """Also returns the graph, so that what follows need not load it again."""
    require_trainable(config)
    check_source(config)
    graph = GraphClient.load(config, trains=True)
    log.info("Graph: %s", graph.summary)
    return train_with_own_rows(config, graph), graph


def train_with_own_rows(
    config: Config, graph: GraphClient, team: "ColumnGroup | None" = None
) -> Checkpoint:
    with ParameterClient(
        team.param_servers if team else [Direct(ParameterService(config, Host()))]
    ) as parameters:
        coordinator = CoordinatorService(config.save_dir, parameters)
        try:
            result = _train(config, graph, parameters, Direct(coordinator), WorkerOptions(), team)
        except Terminated:
            coordinator.shut_down(save=True, seconds=LAST_SAVE_SECONDS)
            raise
        finally:
            coordinator.shut_down(save=False, seconds=1)
    assert result is not None
    return result


def train_on_cluster(
    config: Config, network: "ClusterConnector", seat: WorkerOptions
) -> Checkpoint | None:
    """Returns None to a latecomer."""
    require_trainable(config)
    check_source(config)
    if not network.cluster.of(Role.PARAMETERS):
        return _train_on_graph_servers(config, network, seat)
    coordinator = network.connect(network.cluster.of(Role.PARAMETERS)[0], COORDINATOR)
    with (
        contextlib.closing(coordinator),
        ParameterClient.connect(network) as parameters,
        # A restarted worker of a run must get back in even if the files have changed since.
        GraphClient.connect(
            config, network, not job_is_running(network), compare_files=not seat.run
        ) as graph,
    ):
        log.info("Graph: %s", graph.summary)
        if not is_skip_gram(config):
            parameters.use_aggregator(network)
        return _train(config, graph, parameters, coordinator, seat)


def job_is_running(network: "ClusterConnector") -> bool:
    """While one is, graph servers must not look at their files again."""
    param_servers = network.cluster.of(Role.PARAMETERS)
    if not param_servers:
        with contextlib.closing(network.connect(network.cluster.servers[0], GRAPH)) as server:
            return server.call("Describe", graph_pb2.DescribeRequest()).has_lone_worker
    with contextlib.closing(network.connect(param_servers[0], COORDINATOR)) as coordinator:
        first = status = job_status(coordinator)
        # Workers that were killed are listed for a while yet, so wait for a heartbeat.
        deadline = time.monotonic() + _HEARTBEATS_MISSED * HEARTBEAT_SECONDS
        while first and status and status.state == "running" and status.workers:
            if status.heartbeats != first.heartbeats or time.monotonic() > deadline:
                return status.heartbeats != first.heartbeats
            time.sleep(0.05)
            status = job_status(coordinator)
    return False


def _train_on_graph_servers(
    config: Config, network: "ClusterConnector", seat: WorkerOptions
) -> Checkpoint:
    place = network.cluster.path or "the bundled ip_list.txt"
    if seat.worker_id:
        raise second_worker(place, f"this is worker {seat.worker_id}")
    with only_worker(network), GraphClient.connect(config, network, refresh=True) as graph:
        log.info("Graph: %s", graph.summary)
        return train_with_own_rows(config, graph)


def _train(
    config: Config,
    graph: GraphClient,
    parameters: ParameterClient,
    coordinator: Endpoint,
    seat: WorkerOptions,
    team: "ColumnGroup | None" = None,
) -> Checkpoint | None:
    check_output(config, graph)
    for rows in graph.summary.types:
        if rows.without_edges:
            log.info("Leaving out %s with no edge", plural(rows.without_edges, f"{rows.name} node"))
    if team is None:
        parameters.wire = choose_wire(config, graph, parameters)
        graph.packs_nodes = parameters.wire.packs_nodes
    with Pool(config.threads or allowed_cores()) as pool:
        bench = WorkerContext(config, graph, parameters, pool, seat.expected_workers, team)
        with contextlib.closing(model_of(config).make_step(bench)) as step:
            spec = JobSpec(
                task=config.task_name,
                settings=training_settings(config) | step.facts,
                inputs=graph.inputs,
                graph=graph.summary,
                layout=TableLayout(
                    step.numbering.types, step.tables + warm_tables(config), config.seed
                ),
                plan=step.plan,
                save_seconds=config.save_seconds,
                max_seconds=config.max_time,
            )
            session = Session(coordinator, spec, seat, pool.threads)
            with serving_metrics(config, "worker", seat.worker_id or 0, session.figures):
                result = loop.work(bench, step, session)
    if result:
        if report := warm_report(parameters.checkpoint(config.save_dir, result.manifest)):
            log.info("%s", report)
        stats.say_where_time_went(result.manifest, graph.is_local)
    return result
