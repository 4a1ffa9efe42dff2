"""A whole job, from the checks before it to its last line, on any shape of cluster."""

import contextlib
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from shardwalk.cluster.ip_list import DEFAULT_LIST, Role
from shardwalk.command import Flags, note_toy_data, start_log
from shardwalk.config.settings import Config, trained_with
from shardwalk.errors import UserError
from shardwalk.evaluation.evaluate import evaluate
from shardwalk.evaluation.queries import check_held_out
from shardwalk.evaluation.scores import Scores
from shardwalk.events import log
from shardwalk.formats.embeddings import MANIFEST, check_replaceable, read_manifest
from shardwalk.formats.publishing import named_folder, roll_back
from shardwalk.graph.admission import second_worker
from shardwalk.graph.loader import visible_inputs
from shardwalk.machine import allowed_cores
from shardwalk.models.registry import require_trainable
from shardwalk.parallel import Pool
from shardwalk.pipeline import Finish, finish_on_cluster, graph_opener, loaded_once
from shardwalk.report.names import read_names
from shardwalk.result import RunResult
from shardwalk.training.infer import output_folder
from shardwalk.training.locate import locate_checkpoint
from shardwalk.training.new_data import NewData
from shardwalk.training.session import WorkerOptions
from shardwalk.training.worker import train_alone, train_on_cluster
from shardwalk.units import duration_text


@dataclass(frozen=True)
class RoleCounts:
    """The counts of roles that the user asked for."""

    graph_servers: int | None = None
    param_servers: int | None = None
    workers: int | None = None


def check_job(config: Config) -> None:
    """Whatever would fail after training must fail now."""
    require_trainable(config)
    check_replaceable(output_folder(config))
    check_held_out(config)
    for path in config.names.values():
        read_names(path, config.encoding)


def launched(config: Config, run: Callable[[], RunResult]) -> RunResult:
    """What every way of starting a job does around it."""
    started = time.monotonic()
    start_log(config, "run")
    note_toy_data(config)
    check_job(config)
    result = run()
    note_toy_data(config)
    result.seconds = time.monotonic() - started
    log.info(
        "Done in %s. The embeddings are in %s", duration_text(result.seconds), result.embeddings
    )
    return result


def run_job(flags: Flags, shape: RoleCounts) -> RunResult:
    config = flags.config()
    if flags.names_a_cluster:
        if shape.graph_servers or shape.param_servers:
            remedy = "Leave out --graph_servers and --param_servers."
            raise UserError(
                flags.ip_config or "the environment",
                "the list already says which servers there are",
                remedy,
            )
        return launched(
            config, partial(_run_on_standing_cluster, flags, config, shape.workers or 1)
        )
    if shape != RoleCounts():
        return launched(config, partial(_run_on_new_cluster, flags, config, shape))
    if DEFAULT_LIST.exists():
        log.info("Running in one process. To use %s, pass it as --ip_config.", DEFAULT_LIST)
    return launched(config, partial(run_alone, config))


def run_alone(config: Config) -> RunResult:
    checkpoint, graph = train_alone(config)
    return Finish(config, output_folder(config), lambda: contextlib.nullcontext(graph))(checkpoint)


def infer_job(
    flags: Flags, config: Config, source: Path | None, folder: str | None, news: NewData
) -> None:
    network = flags.network(config) if flags.names_a_cluster else None
    target = named_folder(folder) if folder else output_folder(config)
    with locate_checkpoint(config, network, source) as checkpoint:
        job = checkpoint.manifest.job
        opener = graph_opener(config, network)
        if news:
            opener = loaded_once(partial(news.graph, trained_with(config, job.settings)))
        has_changed = any(
            job.inputs.get(name, ours) != ours for name, ours in visible_inputs(config).items()
        )
        Finish(config, target, opener, always_scores=False, has_new_data=bool(news) or has_changed)(
            checkpoint
        )
    note_toy_data(config)


def eval_job(flags: Flags) -> Scores:
    config = flags.config()
    network = flags.network(config) if flags.names_a_cluster else None
    with Pool(config.threads or allowed_cores()) as pool:
        return evaluate(config, output_folder(config), graph_opener(config, network), pool)


def roll_back_job(config: Config) -> None:
    folder = output_folder(config)
    check_replaceable(folder)
    aside = roll_back(folder, MANIFEST)
    log.info(
        "%s holds job %s again. What it held is in %s", folder, read_manifest(folder).job_id, aside
    )


def _run_on_new_cluster(flags: Flags, config: Config, shape: RoleCounts) -> RunResult:
    from shardwalk.launch.local import run_here, run_team_here
    from shardwalk.launch.spec import LaunchSpec

    workers = shape.workers or 1
    if config.propagation == "full" and shape == RoleCounts(workers=workers):
        return run_alone(config) if workers == 1 else run_team_here(flags, config, workers)
    param_servers = 1 if shape.param_servers is None else shape.param_servers
    if workers > 1 and not param_servers:
        raise second_worker("--param_servers 0", f"--workers is {workers}")
    return run_here(flags, LaunchSpec.of(config, shape.graph_servers or 1, param_servers, workers))


def _run_on_standing_cluster(flags: Flags, config: Config, workers: int) -> RunResult:
    from shardwalk.control import usages
    from shardwalk.launch.local import run_workers_here
    from shardwalk.launch.spec import LaunchSpec

    network = flags.network(config)
    if workers > 1 and not network.cluster.of(Role.PARAMETERS):
        raise second_worker(flags.ip_config, f"--workers is {workers}")
    before = usages(network)
    if workers == 1:
        expected = max(1, len(network.cluster.of(Role.WORKER)))
        train_on_cluster(
            config, network, WorkerOptions(expected_workers=expected, run=secrets.token_hex(8))
        )
    else:
        run_workers_here(flags, LaunchSpec.of_list(config, network.cluster, workers), network)
    return finish_on_cluster(config, network, before)
