"""`shardwalk infer` and `shardwalk rollback`, which change the output without training."""

import contextlib
import dataclasses
import shlex
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from shardwalk.command import Flags, note_toy_data
from shardwalk.config.settings import Config, trained_with
from shardwalk.errors import UserError
from shardwalk.events import log
from shardwalk.formats.checkpoint import list_checkpoints
from shardwalk.formats.embeddings import EmbeddingsReader, seal
from shardwalk.formats.manifest import REPORT, manifest_in
from shardwalk.formats.publishing import Output
from shardwalk.formats.run_record import HELD_BACK
from shardwalk.graph.loader import visible_inputs
from shardwalk.pipeline import Runner, after_change, run_job
from shardwalk.report.page import as_published
from shardwalk.serving.new_rows import edge_lists, with_features
from shardwalk.serving.run import LoadedRun
from shardwalk.serving.saving import write_run
from shardwalk.training.export import Trained
from shardwalk.training.graphs import Graphs
from shardwalk.training.locate import find_checkpoints, output_folder, share_record, task_folder
from shardwalk.training.new_data import NewData


@dataclass
class InferRunner(Runner):
    """Takes a job that has been trained already."""

    source: Path | None = None
    new_edges: Sequence[str] = ()
    new_nodes: Sequence[str] = ()
    drops_new: bool = False
    task: Config | None = None
    """The config as it was before --output_dir changed it."""

    @property
    def adds_data(self) -> bool:
        return bool(self.new_edges or self.new_nodes)

    @property
    def publish_anyway(self) -> str:
        words = [
            *(["--infer_from", str(self.source)] if self.source else []),
            *(["--save_dir", str(self.folder)] if self.folder else []),
            *(word for one in self.new_edges for word in ("--new_edges", one)),
            *(word for one in self.new_nodes for word in ("--new_nodes", one)),
            *["--drop_new"] * self.drops_new,
        ]
        return f"{super().publish_anyway} {shlex.join(words)}".rstrip()

    def load(self) -> Graphs:
        return Graphs(self.config, self.network)

    @contextlib.contextmanager
    def train(self, graphs: Graphs) -> Iterator[Trained]:
        config, published = self.config, manifest_in(self.output.readable())
        with find_checkpoints(config, self.network, self.output, self.source) as checkpoints:
            checkpoint = checkpoints.for_infer(config.gate is None, self.adds_data)
            job, new_data = checkpoint.manifest.job, NewData()
            if published and published.job_id == checkpoint.manifest.job_id and not self.drops_new:
                new_data = NewData.open(config, published.new_data)
            trained = trained_with(config, job.settings)
            inputs = visible_inputs(config).items()
            yield Trained(
                checkpoint,
                new_data.with_files(trained, self.new_edges, self.new_nodes),
                files_changed=any(job.inputs.get(name, ours) != ours for name, ours in inputs),
                replaces=published,
            )


def infer(runner: InferRunner) -> None:
    runner.output.check_writable()
    # An export to another folder must know what the task's own output has rejected.
    share_record(runner.task or runner.config, None)
    if not (_publish_held_back(runner) or _go_on_without_files(runner)):
        run_job(runner)
    note_toy_data(runner.config)


def roll_back(flags: Flags, config: Config) -> None:
    output = Output(output_folder(config))
    output.check_writable()
    run = output.roll_back()
    after_change(config, flags.resolve_cluster(config), output)
    aside = output.slot(HELD_BACK)
    log.info("%s holds job %s again. What it held is in %s", output.folder, run.job_id, aside)


def _go_on_without_files(runner: InferRunner) -> bool:
    """While the edge files are still a rejected job's, works from the published vectors alone."""
    config, output = runner.config, runner.output
    published = manifest_in(output.folder)
    if not published or runner.source or runner.drops_new:
        return False
    with find_checkpoints(config, runner.network, output) as checkpoints:
        chosen, newest = (
            checkpoints.for_infer(config.gate is None, runner.adds_data),
            checkpoints.found[0],
        )
    is_rejected = any(run.job_id == newest.manifest.job_id for run in checkpoints.records[0].runs)
    has_its_files = (
        chosen.manifest.job.inputs != visible_inputs(config) == newest.manifest.job.inputs
    )
    if not (is_rejected and has_its_files and chosen.manifest.job_id == published.job_id):
        return False
    log.info("The edge files are still the rejected job's, so they are not read.")
    trained = trained_with(config, chosen.manifest.job.settings)
    given = NewData().with_files(trained, runner.new_edges, runner.new_nodes)
    if given.nodes:
        cause = "new nodes need the trained edges, and the edge files are a rejected job's"
        raise UserError("--new_nodes", cause, "Restore the edge files, or wait for a good run.")
    run = LoadedRun.read(output.folder)
    for node_type, path in given.table_paths():
        run = with_features(run, node_type, path)
    run = run.with_edges({name: edge_lists(rows) for name, rows in given.edges.items()})
    kept = NewData.open(config, published.new_data)
    name = kept.with_files(trained, runner.new_edges, runner.new_nodes).store(config)
    run = dataclasses.replace(run, manifest=replace(run.manifest, new_data=name))
    with output.drafting() as draft:
        write_run(run, draft, config.output_format)
        output.publish(draft, config.keep_outputs, replaces=published)
    after_change(config, runner.network, output)
    log.info("Wrote job %s to %s", published.job_id, output.folder)
    return True


def _publish_held_back(runner: InferRunner) -> bool:
    """With no gate, publishes the held-back files as they are, which needs no server or graph."""
    config, output = runner.config, runner.output
    run = output.record().held_back
    # Servers may hold a newer job, and the other flags ask for other vectors.
    if config.gate or runner.network or runner.source or runner.adds_data or runner.drops_new:
        return False
    if not (run and run.slot):
        return False
    finished = [
        one.manifest for one in list_checkpoints(task_folder(config)) if one.manifest.finished
    ]
    known = {one.job_id for one in output.record().runs}
    if finished and finished[0].job_id not in known:
        return False
    manifest = manifest_in(output.slot(HELD_BACK))
    if manifest is None or manifest.format != config.output_format:
        return False
    with EmbeddingsReader(output.slot(HELD_BACK)) as held, output.drafting() as draft:
        for name in held.manifest.file_names:
            shutil.copyfile(held.path(name), draft / name)
        as_published(draft / REPORT)
        files = {name: digest for name, digest in held.manifest.files.items() if name != REPORT}
        seal(draft, replace(held.manifest, files=files))
        output.publish(draft, config.keep_outputs)
    after_change(config, runner.network, output)
    log.info("Published job %s, which the gate had held back, to %s", run.job_id, output.folder)
    return True
