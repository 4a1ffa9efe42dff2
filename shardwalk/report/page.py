"""Gathers a run's facts, and fills the template with them."""

import functools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import jinja2
from msgspec.structs import replace

from shardwalk import units
from shardwalk.config.settings import Config, trained_with
from shardwalk.estimate.calculator import footprint_of
from shardwalk.evaluation.scores import BASELINES, Scores
from shardwalk.formats.checkpoint import Manifest
from shardwalk.formats.manifest import REPORT, EmbeddingsManifest
from shardwalk.formats.run_record import Run, RunRecord
from shardwalk.machine import allowed_cores, allowed_memory
from shardwalk.models.registry import history_of
from shardwalk.redaction import without_secrets
from shardwalk.report import charts
from shardwalk.report.names import read_names
from shardwalk.report.sample import Sampler
from shardwalk.result import RunResult
from shardwalk.sizing.graph_size import GraphSize
from shardwalk.sizing.job_footprint import Deployment
from shardwalk.training.stats import advice

_HELD_BACK = "Held back by the gate"
_EARLIER_RUNS = 9


@dataclass(frozen=True)
class Report:
    """What one run's page is made from."""

    config: Config
    job: Manifest
    written: EmbeddingsManifest
    result: RunResult
    scores: Scores
    sampler: Sampler

    def write(
        self, draft: Path, record: RunRecord, notes: list[str], reasons: list[str], command: str
    ) -> None:
        """`reasons` are the gate's for holding the result back, and `command` overrules them."""
        config, job, written = self.config, self.job, self.written
        result, scores, sampler = self.result, self.scores, self.sampler
        samples = list(sampler.mapped.values())
        history = history_of(trained_with(config, job.job.settings), job)
        earlier = [run for run in record.runs if run.job_id != written.job_id]
        text = _template().render(
            task=config.task_name,
            written=written,
            result=result,
            scores=scores,
            baseline_names=BASELINES,
            recalls=charts.line_chart(scores.curves),
            validation=charts.line_chart({"vectors": history.validation}),
            runs=[*earlier[-_EARLIER_RUNS:], Run.of(written)],
            notes=[*history.notes, *notes],
            held_back=_HELD_BACK,
            reasons=[without_secrets(reason) for reason in reasons],
            command=without_secrets(command),
            advice=advice(job) if result.graph_servers else "",
            memory=list(_memory(config, job, result, sampler)),
            mapped=list(zip(samples, charts.map_places(samples), strict=True)) if samples else [],
            probes=sampler.probes,
            names=_names(config, sampler),
            settings={key: json.loads(value) for key, value in job.job.settings.items()},
            charts=charts,
            units=units,
            zip=zip,
        )
        (draft / REPORT).write_text(text, encoding="utf-8")


def as_published(report: Path) -> None:
    """Rewrites the heading of a held-back run's report, once the user has overruled the gate."""
    text = report.read_text(encoding="utf-8")
    text = text.replace(
        f"<h2>{_HELD_BACK}</h2>", "<h2>Published on request, though the gate held it back</h2>"
    )
    report.write_text(re.sub(r'<p id="command">.*?</p>', "", text, flags=re.S), encoding="utf-8")


@functools.cache
def _template() -> jinja2.Template:
    pages = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    pages.filters["without_secrets"] = without_secrets
    return pages.from_string(Path(__file__).with_name(REPORT).read_text(encoding="utf-8"))


def _names(config: Config, sampler: Sampler) -> dict[str, dict[str, str]]:
    names: dict[str, dict[str, str]] = {}
    for node_type, search in sampler.probes.items():
        shown = [*sampler.mapped[node_type].ids, *(one.id for best in search.lists for one in best)]
        path = config.names.get(node_type)
        names[node_type] = read_names(path, config.encoding, node_type, shown) if path else {}
    return names


def _memory(
    config: Config, job: Manifest, result: RunResult, sampler: Sampler
) -> Iterator[tuple[str, int, int]]:
    """Yields each role's highest peak, and the calculator's figure for it."""
    if any(
        json.loads(job.job.settings[key]) != getattr(config, key) for key in ("model", "embed_size")
    ):
        return
    ids = [sample.ids for sample in sampler.mapped.values()]
    size = GraphSize.of(
        job.job.graph, sum(len(one.text) for one in ids) / max(1, sum(map(len, ids)))
    )
    workers = {worker.worker_id: worker for worker in result.workers}.values()
    hosts = {worker.host for worker in workers}
    counts = (len(result.graph_servers) or 1, len(result.param_servers), len(workers) or 1)
    on = Deployment(*counts, allowed_cores(), allowed_memory(), one_machine=len(hosts) == 1)
    estimate = footprint_of(
        replace(config, threads=max((worker.threads for worker in workers), default=None)), size, on
    )
    peaks = [worker.tally.usage.peak_bytes for worker in result.workers]
    if not result.graph_servers:
        yield (
            "training",
            max(peaks, default=0),
            estimate.one_process if len(workers) == 1 else estimate.worker,
        )
        return
    yield "graph server", max(one.peak_bytes for one in result.graph_servers), estimate.graph_server
    if result.param_servers:
        yield (
            "parameter server",
            max(one.peak_bytes for one in result.param_servers),
            estimate.param_server,
        )
    yield "worker", max(peaks, default=0), estimate.worker
