"""Sets a worker up, in one process or on a cluster, and sees it through a job."""

import contextlib
from typing import TYPE_CHECKING

from shardwalk.cluster.ip_list import Role
from shardwalk.config.settings import Config, training_settings
from shardwalk.coordinator.service import CoordinatorService
from shardwalk.events import log
from shardwalk.formats.checkpoint import Checkpoint
from shardwalk.formats.job import JobSpec, TableLayout
from shardwalk.graph.admission import only_worker, second_worker
from shardwalk.graph.client import GraphClient
from shardwalk.graph.connect import connect_graph, open_local_graph
from shardwalk.models.base import WorkerContext
from shardwalk.models.registry import footprint_of, model_of, require_trainable
from shardwalk.models.warm_start import warm_tables
from shardwalk.monitoring import serving_metrics
from shardwalk.parallel import Pool
from shardwalk.params.checkpoint_client import CheckpointClient
from shardwalk.params.client import ParameterClient
from shardwalk.params.service import ParameterService
from shardwalk.rpc.services import CoordinatorApi
from shardwalk.signals import LAST_SAVE_SECONDS, Terminated
from shardwalk.training import stats
from shardwalk.training.compression import choose_compression
from shardwalk.training.export import check_output
from shardwalk.training.locate import share_record
from shardwalk.training.loop import run_leases
from shardwalk.training.partition_buffer import PartitionBuffer
from shardwalk.training.session import Session, WorkerOptions
from shardwalk.training.tables import TableAccess
from shardwalk.training.warm.drift import warm_report
from shardwalk.training.warm.model_choice import with_model_of_source
from shardwalk.training.warm.source import check_source
from shardwalk.units import plural

if TYPE_CHECKING:
    from shardwalk.rpc.client import ClusterConnector


def train_alone(config: Config) -> tuple[Checkpoint, GraphClient]:
    """Check, load and train in this process. The graph is returned so that export can reuse it."""
    require_trainable(config)
    check_source(config)
    graph = load_for_training(config)
    return train_with_own_rows(config, graph), graph


def load_for_training(config: Config) -> GraphClient:
    """Load the graph into this process, if there is room for the model's tables as well."""
    graph = open_local_graph(config, footprint=footprint_of(config))
    log.info("Graph: %s", graph.summary)
    return graph


def train_with_own_rows(config: Config, graph: GraphClient, run: str = "") -> Checkpoint:
    """Train with the tables and the coordinator in this process."""
    with ParameterClient([ParameterService(config)]) as parameters:
        config = with_model_of_source(config, CheckpointClient(parameters.servers))
        coordinator = CoordinatorService(config.save_dir, parameters)
        try:
            result = work_on_job(config, graph, parameters, coordinator, WorkerOptions(run=run))
        except Terminated:
            coordinator.shut_down(save=True, seconds=LAST_SAVE_SECONDS)
            raise
        finally:
            coordinator.shut_down(save=False, seconds=1)
    assert result is not None
    return result


def train_on_cluster(
    config: Config, network: "ClusterConnector", options: WorkerOptions
) -> Checkpoint | None:
    """Work on a cluster's job. Return None if other workers had already finished it."""
    require_trainable(config)
    check_source(config)
    if not network.cluster.of(Role.PARAMETERS):
        return _train_on_graph_servers(config, network, options)
    with (
        network.coordinator() as coordinator,
        ParameterClient.connect(network) as parameters,
        # A restarted worker of a run must get back in, even if the files have changed since.
        connect_graph(
            config, network, not network.is_in_use(), compare_files=not options.run
        ) as graph,
    ):
        log.info("Graph: %s", graph.summary)
        config = with_model_of_source(config, CheckpointClient(parameters.servers))
        if model_of(config).pushes_gradients and config.propagation != "full":
            parameters.use_aggregator(network)
        return work_on_job(config, graph, parameters, coordinator, options)


def _train_on_graph_servers(
    config: Config, network: "ClusterConnector", options: WorkerOptions
) -> Checkpoint:
    """Train on a cluster that has no parameter server, and so can have only one worker."""
    place = network.cluster.path or "the bundled ip_list.txt"
    if options.worker_id:
        raise second_worker(place, f"this is worker {options.worker_id}")
    with (
        only_worker(network, is_run=bool(options.run)),
        connect_graph(config, network, refresh=True) as graph,
    ):
        log.info("Graph: %s", graph.summary)
        return train_with_own_rows(config, graph)


def work_on_job(
    config: Config,
    graph: GraphClient,
    parameters: ParameterClient,
    coordinator: CoordinatorApi,
    options: WorkerOptions,
) -> Checkpoint | None:
    """Build the model's trainer, and run it until the coordinator's job ends."""
    check_output(config, graph)
    share_record(config, CheckpointClient(parameters.servers))
    for rows in graph.summary.types:
        if rows.without_edges:
            log.info("Leaving out %s with no edge", plural(rows.without_edges, f"{rows.name} node"))
    parameters.compression = choose_compression(config, graph, parameters)
    graph.packs_nodes = parameters.compression.packs_nodes
    model, own = model_of(config), parameters.local
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(Pool(config.thread_count))
        tables = model.tables(config)
        context = WorkerContext(config, graph, pool, tables, options.expected_workers, own is None)
        trainer = model.trainer(context)
        stack.callback(trainer.close)
        job = JobSpec(
            task=config.task_name,
            settings=training_settings(config) | trainer.facts,
            inputs=graph.inputs,
            graph=graph.summary,
            layout=TableLayout(trainer.numbering.types, tables + warm_tables(config), config.seed),
            plan=trainer.plan(),
            save_seconds=config.save_seconds,
            max_seconds=config.max_time,
        )
        session = Session(coordinator, job, options, pool.threads)
        buffer = PartitionBuffer(parameters, session, job.layout)
        stack.callback(buffer.close)
        access = TableAccess(parameters, own, job.layout, pool, buffer)
        with serving_metrics(config, "worker", options.worker_id or 0, session.metrics):
            result = run_leases(trainer, access, session)
    if result:
        served = CheckpointClient(parameters.servers).checkpoint(config.save_dir, result.manifest)
        if report := warm_report(served):
            log.info("%s", report)
        stats.log_time_spent(result.manifest, graph.is_local)
    return result
