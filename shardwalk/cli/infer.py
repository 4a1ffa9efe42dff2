"""`shardwalk infer` and `shardwalk rollback`, which change the output without training."""

import dataclasses
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from shardwalk.command import Flags, note_toy_data
from shardwalk.config.settings import Config, trained_with
from shardwalk.errors import UserError
from shardwalk.events import log
from shardwalk.formats.embeddings import EmbeddingsReader, seal
from shardwalk.formats.manifest import REPORT, EmbeddingsManifest, manifest_in
from shardwalk.formats.run_record import HELD_BACK
from shardwalk.graph.loader import visible_inputs
from shardwalk.pipeline import Runner, run_job
from shardwalk.report.page import as_published
from shardwalk.serving.new_rows import edge_lists, with_features
from shardwalk.serving.run import LoadedRun
from shardwalk.serving.saving import write_run
from shardwalk.training.export import Trained
from shardwalk.training.locate import (
    Checkpoints,
    find_checkpoints,
    share_record,
)
from shardwalk.training.new_data import NewData


@dataclass(frozen=True)
class InferRunner(Runner):
    """The flags of `infer`."""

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


def infer(runner: InferRunner) -> None:
    config, output = runner.config, runner.output
    output.check_writable()
    # An export to another folder must know what the task's own output has rejected.
    share_record(runner.task or config, None)
    published = manifest_in(output.readable())
    with find_checkpoints(config, runner.network, output, runner.source) as checkpoints:
        if _wants_held_back_files(runner, checkpoints):
            _publish_held_back(runner)
        else:
            _export(runner, checkpoints, published)
    note_toy_data(config)


def roll_back(flags: Flags, config: Config) -> None:
    runner = Runner(config, network=flags.resolve_cluster(config))
    output = runner.output
    run = output.roll_back()
    runner.after_change()
    aside = output.slot(HELD_BACK)
    log.info("%s holds job %s again. What it held is in %s", output.folder, run.job_id, aside)


def _export(
    runner: InferRunner, checkpoints: Checkpoints, published: EmbeddingsManifest | None
) -> None:
    config = runner.config
    checkpoint = checkpoints.for_infer(config.gate is None, runner.adds_data)
    job, newest, inputs = checkpoint.manifest.job, checkpoints.found[0], visible_inputs(config)
    given = new_data = NewData.read(
        trained_with(config, job.settings), runner.new_edges, runner.new_nodes
    )
    if published and published.job_id == checkpoint.manifest.job_id and not runner.drops_new:
        new_data = NewData.open(config, published.new_data).updated(given)
        # A later job has reached the gate, and is not the published one, so it was rejected.
        are_rejected = job.inputs != inputs == newest.manifest.job.inputs
        if are_rejected and checkpoints.has_reached_gate(newest) and not runner.source:
            _add_to_published(runner, published, given, new_data)
            return
    files_changed = any(job.inputs.get(name, ours) != ours for name, ours in inputs.items())
    log.info("Reading checkpoint %s", checkpoint.folder)
    run_job(runner, Trained(checkpoint, new_data, files_changed, replaces=published))


def _add_to_published(
    runner: InferRunner, published: EmbeddingsManifest, given: NewData, all_new: NewData
) -> None:
    """Folds the given rows into the published vectors, as serving does, and reads no edge file."""
    config, output = runner.config, runner.output
    log.info("The edge files are still the rejected job's, so they are not read.")
    if given.nodes:
        cause = "new nodes need the trained edges, and the edge files are a rejected job's"
        raise UserError("--new_nodes", cause, "Restore the edge files, or wait for a good run.")
    run = LoadedRun.read(output.folder)
    for node_type, path in given.table_paths():
        run = with_features(run, node_type, path)
    edges = {name: edge_lists(rows) for name, rows in given.edges.items()}
    run = run.with_destinations(edges).with_edges(edges)
    run = dataclasses.replace(run, manifest=replace(run.manifest, new_data=all_new.store(config)))
    with output.drafting() as draft:
        write_run(run, draft, config.output_format)
        output.publish(draft, config.keep_outputs, replaces=published)
    runner.after_change()
    log.info("Wrote job %s to %s", published.job_id, output.folder)


def _wants_held_back_files(runner: InferRunner, checkpoints: Checkpoints) -> bool:
    config, run = runner.config, checkpoints.held_back
    # Servers may hold a newer job, and the other flags ask for other vectors.
    if config.gate or runner.network or runner.source or runner.adds_data or runner.drops_new:
        return False
    manifest = manifest_in(runner.output.slot(HELD_BACK)) if run and run.slot else None
    return manifest is not None and manifest.format == config.output_format


def _publish_held_back(runner: InferRunner) -> None:
    """Publishes the held-back files as they are, which needs no checkpoint, server or graph."""
    output = runner.output
    with EmbeddingsReader(output.slot(HELD_BACK)) as held, output.drafting() as draft:
        for name in held.manifest.file_names:
            shutil.copyfile(held.path(name), draft / name)
        as_published(draft / REPORT)
        files = {name: digest for name, digest in held.manifest.files.items() if name != REPORT}
        job_id = seal(draft, replace(held.manifest, files=files)).job_id
        output.publish(draft, runner.config.keep_outputs)
    runner.after_change()
    log.info("Published job %s, which the gate had held back, to %s", job_id, output.folder)
