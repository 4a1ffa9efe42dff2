"""A whole job: load, train, export, evaluate and publish. `run_job` shows it from end to end.

A `Runner` says where the first two steps happen: in this process, on a cluster, or earlier.
"""

import contextlib
import functools
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from shardwalk.cluster.ip_list import Role
from shardwalk.command import note_toy_data, start_log
from shardwalk.config.settings import Config, trained_with
from shardwalk.errors import GateFailed, ShardwalkError, UserError
from shardwalk.evaluation.evaluate import evaluate
from shardwalk.evaluation.gate import count_shortfalls, score_shortfalls
from shardwalk.evaluation.queries import check_held_out
from shardwalk.evaluation.scores import Scores
from shardwalk.events import log, measure
from shardwalk.formats.checkpoint import Checkpoint
from shardwalk.formats.embeddings import seal, write_embeddings
from shardwalk.formats.manifest import EmbeddingsManifest, manifest_in
from shardwalk.formats.publishing import Output
from shardwalk.formats.run_record import HELD_BACK, Run, remembered
from shardwalk.graph.client import GraphClient
from shardwalk.graph.connect import connect_graph, open_local_graph
from shardwalk.machine import Usage, usage
from shardwalk.models.export import Export, GraphOpener
from shardwalk.models.registry import history_of, model_of, require_trainable
from shardwalk.parallel import Pool
from shardwalk.report.names import read_names
from shardwalk.report.page import write_report
from shardwalk.report.sample import Sampler
from shardwalk.result import RunResult
from shardwalk.training.infer import describe
from shardwalk.training.locate import (
    find_checkpoints,
    output_folder,
    share_record_with,
    task_folder,
)
from shardwalk.training.new_data import NewData, prune_new_data
from shardwalk.training.warm.drift import warm_report
from shardwalk.training.warm.source import check_source
from shardwalk.training.worker import load_for_training, train_with_own_rows
from shardwalk.units import duration_text

if TYPE_CHECKING:
    from shardwalk.rpc.client import ClusterConnector

Usages = dict[Role, list[Usage]]


def run_job(runner: "Runner") -> RunResult:
    config, output = runner.config, runner.output

    open_graph = runner.load()
    with (
        runner.train(open_graph) as trained,
        output.drafting() as draft,
        Pool(config.thread_count) as pool,
    ):
        sampler = Sampler()
        manifest = _export(runner, trained, open_graph, draft, sampler, pool)
        evaluation = _evaluate(runner, trained, manifest, open_graph, draft, pool)
        manifest = replace(manifest, scores=evaluation.headline)
        result = _result(runner, trained.checkpoint, manifest, evaluation.scores)
        write_report(
            draft,
            config,
            trained.checkpoint.manifest,
            manifest,
            result,
            evaluation.scores,
            sampler,
            evaluation.reasons,
            runner.publish_anyway,
        )
        _publish(runner, trained, draft, seal(draft, manifest), evaluation.reasons)
    if evaluation.failure:
        raise evaluation.failure
    return result


@dataclass(frozen=True)
class Trained:
    """A checkpoint, and what has come since it was trained."""

    checkpoint: Checkpoint
    new_data: NewData = field(default_factory=NewData)
    files_changed: bool = False
    replaces: EmbeddingsManifest | None = None
    """The output that infer started from, which must still be the published one at its end."""


@dataclass
class Runner:
    """Runs a job in this process."""

    config: Config
    command: str = "shardwalk infer"
    """The infer command for this job, as the user would type it."""
    network: "ClusterConnector | None" = None
    folder: Path | None = None
    """By default, the config's output folder."""

    @property
    def output(self) -> Output:
        return Output(self.folder or output_folder(self.config))

    @property
    def publish_anyway(self) -> str:
        return f"{self.command} --set gate=null"

    def load(self) -> GraphOpener:
        graph = load_for_training(self.config)
        return lambda: contextlib.nullcontext(graph)

    @contextlib.contextmanager
    def train(self, open_graph: GraphOpener) -> Iterator[Trained]:
        with open_graph() as graph:
            yield Trained(train_with_own_rows(self.config, graph, run=secrets.token_hex(8)))

    def usages(self) -> Usages:
        """What the servers have used."""
        return {}


@dataclass
class ClusterRunner(Runner):
    """Takes over a job that other processes have loaded and trained."""

    used_before: Usages | None = None
    """What standing servers had used when the job began."""

    def load(self) -> GraphOpener:
        return graph_opener(self.config, self.network)

    @contextlib.contextmanager
    def train(self, open_graph: GraphOpener) -> Iterator[Trained]:
        with find_checkpoints(self.config, self.network, self.output) as checkpoints:
            yield Trained(checkpoints.newest())

    def usages(self) -> Usages:
        from shardwalk.control import usages

        now, before = usages(self.network) if self.network else {}, self.used_before
        if before is None:
            return now
        return {role: list(map(Usage.since, now[role], before[role])) for role in now}


def finish_on_cluster(
    config: Config,
    network: "ClusterConnector | None",
    before: Usages | None = None,
    command: str = Runner.command,
) -> RunResult:
    """Exports, evaluates and publishes the job that a launcher's workers have just finished."""
    return run_job(ClusterRunner(config, command, network, used_before=before))


def check_job(config: Config) -> None:
    """Fails now on whatever would otherwise fail after training."""
    require_trainable(config)
    check_source(config)
    output = Output(output_folder(config))
    output.check_writable()
    output.record()
    check_held_out(config)
    for node_type, path in config.names.items():
        read_names(path, config.encoding, node_type)


def launched(config: Config, run: Callable[[], RunResult]) -> RunResult:
    """Wraps any way of starting a job in its log file, its checks and its last line."""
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


def graph_opener(config: Config, network: "ClusterConnector | None") -> GraphOpener:
    """Opens the graph only if it is needed, and reads its files at most once."""
    if network:
        return lambda: connect_graph(config, network, refresh=False)
    return _loaded_once(lambda: open_local_graph(config))


def _loaded_once(load: Callable[[], GraphClient]) -> GraphOpener:
    cached = functools.cache(load)
    return lambda: contextlib.nullcontext(cached())


def _export(
    runner: Runner,
    trained: Trained,
    open_graph: GraphOpener,
    draft: Path,
    sampler: Sampler,
    pool: Pool,
) -> EmbeddingsManifest:
    checkpoint, new_data = trained.checkpoint, trained.new_data
    config = trained_with(runner.config, checkpoint.manifest.job.settings)
    if new_data:
        open_graph = _loaded_once(lambda: new_data.graph(config))
    log.info("Reading checkpoint %s", checkpoint.folder)
    export = Export(config, checkpoint, open_graph, pool, bool(new_data) or trained.files_changed)
    described = replace(
        describe(checkpoint, config), chosen=dict(history_of(config, checkpoint.manifest).choices)
    )
    try:
        pieces = map(sampler.watch, model_of(config).exporter(export))
        manifest = write_embeddings(draft, described, pieces, pool)
    except GateFailed as error:
        runner.output.hold_back(Run.of(described), [error.cause], None)
        share_record_with(config, runner.network, runner.output)
        raise
    graph = "" if export.has_changed else manifest.graph
    return seal(draft, replace(manifest, graph=graph, new_data=new_data.store(config)))


@dataclass(frozen=True)
class _Evaluation:
    scores: Scores
    headline: dict[str, float]
    reasons: list[str]
    """Why the gate holds the result back, if it does."""
    failure: UserError | None
    """A fault in the held-out data, which does not cost the vectors if the gate can do without."""


def _evaluate(
    runner: Runner,
    trained: Trained,
    manifest: EmbeddingsManifest,
    open_graph: GraphOpener,
    draft: Path,
    pool: Pool,
) -> _Evaluation:
    config, gate, output = runner.config, runner.config.gate, runner.output
    record = output.record()
    # Deleting the output folder starts the task anew.
    last = record.current if manifest_in(output.readable()) or record.rollback_target else None
    before = record.last_scores if last else None
    # The published job has passed already. Only edges that have changed under it can spoil it.
    is_refresh = last is not None and last.job_id == manifest.job_id
    settings = trained_with(config, trained.checkpoint.manifest.job.settings)
    may_be_spoilt = gate and trained.files_changed and model_of(settings).export_needs_graph
    scores, failure, reasons = Scores(), None, []
    if config.eval and (may_be_spoilt or not is_refresh):
        ks = [int(name.partition("@")[2]) for name in before or () if name.startswith("recall@")]
        try:
            scores = evaluate(config, draft, open_graph, pool, ks, allow_leak=True)
        except UserError as error:
            failure = error
        if gate and failure and (gate.needs_score or (before and gate.min_recall_ratio != 0)):
            reasons.append(f"it could not be scored: {failure.place}: {failure.cause}")
        elif gate:
            reasons += score_shortfalls(gate, scores, before)
    if gate and last:
        reasons += count_shortfalls(gate, Run.of(manifest), last)
    if last and is_refresh:
        return _Evaluation(Scores(), last.scores, reasons, None)
    if config.eval and config.eval.hold_out and scores.edges:
        with open_graph() as graph:
            # These vectors may have seen today's held-out edges, so only the gate may use them.
            scores = scores if manifest.graph == graph.fingerprint else Scores()
    if scores.headline:
        log.info("%s", scores)
        figures = {name.replace("@", "_at_"): score for name, score in scores.headline.items()}
        measure(trained.checkpoint.manifest.pairs, **figures)
    return _Evaluation(scores, scores.headline, reasons, failure)


def _publish(
    runner: Runner, trained: Trained, draft: Path, manifest: EmbeddingsManifest, reasons: list[str]
) -> None:
    config, output = runner.config, runner.output
    if reasons:
        output.hold_back(Run.of(manifest), reasons, draft)
    else:
        output.publish(draft, config.keep_outputs, trained.replaces)
    after_change(config, runner.network, output)
    if reasons:
        remedy = (
            f"{output.folder} is unchanged, and this result is in {output.slot(HELD_BACK)}. "
            f"To publish it all the same, run: {runner.publish_anyway}"
        )
        raise GateFailed("gate", "; ".join(reasons), remedy)
    for text, counts in (
        (f"Wrote to {output.folder} the vectors of", manifest.nodes),
        ("Inferred and not trained, as the .inferred files list:", manifest.inferred),
        ("Left out, because no walk or edge reached them:", manifest.left_out),
    ):
        if shown := ", ".join(f"{count:,} {name}" for name, count in counts.items() if count):
            log.info("%s %s", text, shown)


def after_change(config: Config, network: "ClusterConnector | None", output: Output) -> None:
    """Tells the keepers of the checkpoints what is published now, and drops unused new data."""
    try:
        # The change has happened, so a server that has gone must not hold the command up.
        once = network and network.retrying_for(0)
        share_record_with(config, once, output)
        records = [output.record(), *remembered(task_folder(config))]
        prune_new_data(config, {run.new_data for one in records for run in one.runs_in_use})
    except (ShardwalkError, OSError) as error:
        log.info("The next job will update the record beside the checkpoints. %s", error)


def _result(
    runner: Runner, checkpoint: Checkpoint, manifest: EmbeddingsManifest, scores: Scores
) -> RunResult:
    used = runner.usages()
    servers = [one for of_role in used.values() for one in of_role]
    return RunResult(
        job_id=checkpoint.manifest.job_id,
        checkpoint=str(checkpoint.folder),
        embeddings=str(runner.folder or output_folder(runner.config)),
        nodes={str(name): count for name, count in manifest.nodes.items()},
        pairs=checkpoint.manifest.pairs,
        # Every message has a server at one end, and only that end counts it.
        wire_bytes=sum(one.sent_bytes + one.received_bytes for one in servers),
        workers=list(checkpoint.manifest.workers.values()),
        graph_servers=used.get(Role.GRAPH, []),
        param_servers=used.get(Role.PARAMETERS, []),
        run=usage(),
        warm_start=warm_report(checkpoint),
        eval=scores.as_json() or None,
    )
