"""What `python -m trainer` does around the job: it chooses a cluster, and says what to run next."""

import dataclasses
import os
import socket

import click

from shardwalk.cluster.ip_list import DEFAULT_LIST, Role
from shardwalk.cluster.ranks import team_rank
from shardwalk.command import Flags, note_toy_data, start_log
from shardwalk.config.settings import Config
from shardwalk.errors import ShardwalkError, UserError
from shardwalk.events import log
from shardwalk.formats.checkpoint import Checkpoint
from shardwalk.graph.connect import connect_graph
from shardwalk.models.registry import validate
from shardwalk.rpc.calls import Unreachable
from shardwalk.rpc.client import ClusterConnector
from shardwalk.training.session import WorkerOptions
from shardwalk.training.worker import train_alone, train_on_cluster
from shardwalk.units import plural


def train(flags: Flags, options: WorkerOptions) -> None:
    config = flags.config(check=validate)
    name = (
        f"{socket.gethostname()}-{os.getpid()}" if options.worker_id is None else options.worker_id
    )
    start_log(config, f"worker-{name}")
    if config.propagation == "full" and not flags.resolve_cluster(config) and (rank := team_rank()):
        from .team import train_in_team

        result = train_in_team(flags, config, rank)
        if rank.number:
            return
    else:
        result = _train_by_the_list(flags, config, options)
    if options.run:
        # The run that started this worker goes on to infer by itself.
        return
    if result is None:
        log.info(
            "This worker is a latecomer: the job has finished. `shardwalk run` starts another."
        )
    else:
        log.info(
            "Wrote %s to %s. They are a checkpoint, and not yet embeddings.",
            plural(len(result.manifest.parts), "part file"),
            result.folder,
        )
    note_toy_data(config)
    log.info("Next, turn the part files into embeddings:")
    # A list that was found, not named, must be named to infer, or it would look on this disk only.
    listed = flags.ip_config or (DEFAULT_LIST if DEFAULT_LIST.exists() else None)
    click.echo(dataclasses.replace(flags, ip_config=listed).command_line("shardwalk infer"))


def _train_by_the_list(flags: Flags, config: Config, options: WorkerOptions) -> Checkpoint | None:
    network = flags.network(config)
    alone_because = "" if network.cluster.path else _bundled_server_problem(config, network)
    if alone_because and options.expected_workers > 1:
        cause = f"{options.expected_workers} workers were started, but {alone_because}"
        raise UserError(
            "--ip_config", cause, "Pass the list of the cluster that they are to share."
        )
    if alone_because:
        log.info("Training in one process, because %s.", alone_because)
        note_toy_data(config)
        return train_alone(config)[0]
    cluster = network.cluster
    log.info(
        "Training on %s", f"the cluster in {cluster.path}" if cluster.path else cluster.servers[0]
    )
    if not options.run:
        note_toy_data(config)
    expected = max(options.expected_workers, len(cluster.of(Role.WORKER)))
    return train_on_cluster(
        config, network, dataclasses.replace(options, expected_workers=expected)
    )


def _bundled_server_problem(config: Config, network: ClusterConnector) -> str:
    """Say why the graph server on the default port cannot be used, or return "" if it can."""
    once = network.retrying_for(0)
    try:
        with connect_graph(config, once, refresh=not once.is_in_use(), compare_files=True):
            return ""
    except Unreachable:
        return (
            f"there is no ip_list.txt and no graph server at {network.cluster.servers[0].address}"
        )
    except ShardwalkError as error:
        return f"there is no ip_list.txt, and {error.place} does not fit: {error.cause}"
