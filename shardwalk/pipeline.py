"""A whole job: load, train, export, evaluate and publish. `run_job` shows it from end to end."""

import contextlib
import secrets
import shlex
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from shardwalk.cluster.ip_list import Role
from shardwalk.command import note_toy_data, start_log
from shardwalk.config.settings import Config
from shardwalk.errors import GateFailed, ShardwalkError
from shardwalk.evaluation.evaluate import evaluate
from shardwalk.evaluation.judge import Judge, stored_scores
from shardwalk.evaluation.queries import check_held_out
from shardwalk.evaluation.scores import Scores
from shardwalk.events import log
from shardwalk.formats.checkpoint import Checkpoint
from shardwalk.formats.embeddings import read_manifest, seal
from shardwalk.formats.manifest import EmbeddingsManifest
from shardwalk.formats.publishing import Output
from shardwalk.formats.run_record import HELD_BACK, Run, remembered
from shardwalk.machine import Usage, usage
from shardwalk.models.features.catalogues import Catalogues
from shardwalk.models.registry import require_trainable
from shardwalk.parallel import Pool
from shardwalk.report.names import read_names
from shardwalk.report.page import Report
from shardwalk.report.sample import Sampler
from shardwalk.result import RunResult
from shardwalk.training.export import Exporter, Trained
from shardwalk.training.graphs import Graphs
from shardwalk.training.locate import (
    find_checkpoints,
    output_folder,
    share_record_with,
    task_folder,
)
from shardwalk.training.new_data import prune_new_data
from shardwalk.training.warm.drift import warm_report
from shardwalk.training.warm.source import check_source
from shardwalk.training.worker import load_for_training, train_with_own_rows
from shardwalk.units import duration_text

if TYPE_CHECKING:
    from shardwalk.rpc.client import ClusterConnector

Usages = dict[Role, list[Usage]]


@dataclass(frozen=True)
class Runner:
    """A job's config, and what the command that runs it has set up."""

    config: Config
    command: str = "shardwalk infer"
    """The infer command for this job, as the user would type it."""
    network: "ClusterConnector | None" = None
    folder: Path | None = None
    """By default, the config's output folder."""
    catalogues: Catalogues | None = None
    """The feature tables, if they have been read already."""

    @property
    def output(self) -> Output:
        return Output(self.folder or output_folder(self.config))

    @property
    def publish_anyway(self) -> str:
        return f"{self.command} --set gate=null"

    def finish(self, graphs: Graphs) -> None:
        """Runs once the result is published, while the graph is still open."""

    def after_change(self) -> None:
        """Tells the keepers of the checkpoints what is published now, and drops unused new data."""
        config, output = self.config, self.output
        try:
            # The change has happened, so a server that has gone must not hold the command up.
            share_record_with(config, self.network and self.network.retrying_for(0), output)
            records = [output.record(), *remembered(task_folder(config))]
            prune_new_data(config, {run.new_data for one in records for run in one.runs_in_use})
        except (ShardwalkError, OSError) as error:
            log.info("The next job will update the record beside the checkpoints. %s", error)


def run_job(
    runner: Runner, trained: Trained | None = None, usages: Callable[[], Usages] = dict
) -> RunResult:
    """Runs a job in this process, or the rest of one that has been `trained` already.

    `usages` asks a cluster's servers what they have used.
    """
    config, output = runner.config, runner.output
    catalogues = runner.catalogues or Catalogues.read(config)
    with Graphs(config, runner.network) as graphs, Pool(config.thread_count) as pool:
        if trained is None:
            graphs.keep_training(graph := load_for_training(config))
            catalogues.check(graph)
            trained = Trained(train_with_own_rows(config, graph, run=secrets.token_hex(8)))
            # The graph may have to make room for another.
            del graph
        checkpoint = trained.checkpoint

        with output.drafting() as draft:
            exporter, sampler = Exporter(config, trained, graphs, catalogues, pool), Sampler()
            judge = Judge(config, output, trained, exporter.depends_on_edges)
            with _holding_back_on_failure(runner, exporter):
                if config.holds_out and judge.needs_scores:
                    # The scores must come from vectors that have not seen the held-out edges.
                    with exporter.for_scoring(draft) as unseen:
                        judge.score(unseen, graphs.training, pool)
                manifest = exporter.for_publishing(draft, sampler.watch)

            if not config.holds_out and judge.needs_scores:
                judge.score(draft, graphs.training, pool)
            reasons = judge.reasons_against(manifest)

            manifest = judge.complete(draft, manifest)
            result = _result(runner, checkpoint, manifest, judge.scores, usages())
            page = Report(config, checkpoint.manifest, manifest, result, judge.scores, sampler)
            page.write(draft, output.record(), exporter.notes, reasons, runner.publish_anyway)
            seal(draft, manifest)
            if reasons:
                _hold_back(runner, checkpoint, draft, manifest, reasons, judge.is_refresh)
            output.publish(draft, config.keep_outputs, trained.replaces)
        runner.after_change()
        _log_counts(output, manifest)
        runner.finish(graphs)
    if judge.failure:
        raise judge.failure
    return result


def finish_on_cluster(
    runner: Runner, network: "ClusterConnector", before: Usages | None = None
) -> RunResult:
    """Exports, evaluates and publishes the job that a launcher's workers have just finished.

    `before` is what standing servers had used when the job began.
    """
    from shardwalk.control import usages

    def used() -> Usages:
        now = usages(network)
        if before is None:
            return now
        return {role: list(map(Usage.since, now[role], before[role])) for role in now}

    with find_checkpoints(runner.config, network, runner.output) as checkpoints:
        return run_job(replace(runner, network=network), Trained(checkpoints.newest()), used)


def score_output(config: Config, network: "ClusterConnector | None") -> Scores:
    """Scores the published vectors, or those from before the held-out edges were added to them."""
    output = Output(output_folder(config))
    with Graphs(config, network) as graphs, Pool(config.thread_count) as pool:
        if config.holds_out:
            with graphs.training() as graph:
                fingerprint = graph.fingerprint
            if scores := stored_scores(config, output.folder, fingerprint):
                return scores
            if (manifest := read_manifest(output.folder)).graph != fingerprint:
                with find_checkpoints(config, network, output) as checkpoints:
                    for one in checkpoints.found:
                        is_ours = one.manifest.name == manifest.checkpoint
                        if is_ours and one.manifest.job.graph.fingerprint == fingerprint:
                            return _score_checkpoint(config, one, graphs, pool)
        return evaluate(config, output.folder, graphs.training, pool)


def _score_checkpoint(config: Config, checkpoint: Checkpoint, graphs: Graphs, pool: Pool) -> Scores:
    exporter = Exporter(config, Trained(checkpoint), graphs, Catalogues.read(config), pool)
    with (
        tempfile.TemporaryDirectory(prefix="shardwalk-") as scratch,
        exporter.for_scoring(Path(scratch)) as unseen,
    ):
        return evaluate(config, unseen, graphs.training, pool)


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


def launched(config: Config, command: str, run: Callable[[Runner], RunResult]) -> RunResult:
    """Wraps any way of starting a job in its log file, its checks and its last line."""
    started = time.monotonic()
    start_log(config, "run")
    note_toy_data(config)
    check_job(config)
    # Export needs the feature tables only after training, which is late to refuse one.
    result = run(Runner(config, command, catalogues=Catalogues.read(config)))
    result.seconds = time.monotonic() - started
    log.info("Done in %s", duration_text(result.seconds))
    return result


@contextlib.contextmanager
def _holding_back_on_failure(runner: Runner, exporter: Exporter) -> Iterator[None]:
    """Records a job whose vectors are not finite as rejected, so that nothing builds on it."""
    try:
        yield
    except GateFailed as error:
        runner.output.hold_back(Run.of(exporter.describe()), [error.cause], None)
        runner.after_change()
        raise


def _hold_back(
    runner: Runner,
    checkpoint: Checkpoint,
    draft: Path,
    manifest: EmbeddingsManifest,
    reasons: list[str],
    is_refresh: bool,
) -> NoReturn:
    output = runner.output
    if is_refresh:
        # The job itself is good, and the held-back folder may hold last night's result.
        command = f"{runner.publish_anyway} --infer_from {shlex.quote(str(checkpoint.folder))}"
        remedy = f"{output.folder} is unchanged. To publish this all the same, run: {command}"
    else:
        output.hold_back(Run.of(manifest), reasons, draft)
        runner.after_change()
        remedy = (
            f"{output.folder} is unchanged, and this result is in {output.slot(HELD_BACK)}. "
            f"To publish it all the same, run: {runner.publish_anyway}"
        )
    raise GateFailed("gate", "; ".join(reasons), remedy)


def _log_counts(output: Output, manifest: EmbeddingsManifest) -> None:
    for text, counts in (
        (f"Wrote to {output.folder} the vectors of", manifest.nodes),
        ("Inferred and not trained, as the .inferred files list:", manifest.inferred),
        ("Left out, because no walk or edge reached them:", manifest.left_out),
    ):
        if shown := ", ".join(f"{count:,} {name}" for name, count in counts.items() if count):
            log.info("%s %s", text, shown)


def _result(
    runner: Runner,
    checkpoint: Checkpoint,
    manifest: EmbeddingsManifest,
    scores: Scores,
    used: Usages,
) -> RunResult:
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
