"""Scores a job's result, and puts it to the gate beside the published run."""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from shardwalk.config.settings import Config
from shardwalk.errors import UserError
from shardwalk.evaluation.evaluate import evaluate
from shardwalk.evaluation.gate import count_shortfalls, score_shortfalls
from shardwalk.evaluation.scores import Scores
from shardwalk.events import log, measure
from shardwalk.formats.folders import names_in, read_file
from shardwalk.formats.histories import POPULAR
from shardwalk.formats.manifest import EmbeddingsManifest, manifest_in
from shardwalk.formats.publishing import Output
from shardwalk.formats.run_record import Run
from shardwalk.formats.summary import digest
from shardwalk.models.export import GraphOpener
from shardwalk.parallel import Pool
from shardwalk.training.export import Trained

SCORES = "scores.json"


class _StoredScores(msgspec.Struct, frozen=True):
    """A job's whole scores, which `eval` cannot work out from vectors that have seen everything."""

    graph: str
    settings: str
    """A digest of `eval`."""
    scores: Scores


class Judge:
    """Judges one result. Call `score` if `needs_scores` is true, and then `reasons_against`."""

    def __init__(
        self, config: Config, output: Output, trained: Trained, depends_on_edges: bool
    ) -> None:
        self._config, self._output, self._job = config, output, trained.checkpoint.manifest
        record = output.record()
        # Deleting the output and its history starts the task anew.
        exists = manifest_in(output.readable()) or record.rollback_target
        self._last = record.current if exists else None
        self._before = record.last_scores if self._last else None
        self.is_refresh = self._last is not None and self._last.job_id == self._job.job_id
        """Whether this is a further export of the job that is published."""
        # The published job has passed already. Only edges that have changed can spoil it.
        may_be_spoilt = bool(config.gate) and trained.files_changed and depends_on_edges
        self.needs_scores = bool(config.eval) and (may_be_spoilt or not self.is_refresh)
        self.scores = Scores()
        """The scores to publish. It is empty if they may be too high, or are published already."""
        self.failure: UserError | None = None
        """A fault in the held-out data. It costs the vectors only if the gate needs the scores."""
        self._reasons: list[str] = []

    def score(self, folder: Path, open_graph: GraphOpener, pool: Pool) -> None:
        config, gate, before = self._config, self._config.gate, self._before
        ks = [int(name.partition("@")[2]) for name in before or () if name.startswith("recall@")]
        try:
            scores = evaluate(config, folder, open_graph, pool, ks, allow_leak=True)
        except UserError as error:
            self.failure = None if self.is_refresh else error
            if gate and (gate.needs_score or (before and gate.min_recall_ratio != 0)):
                self._reasons.append(f"it could not be scored: {error.place}: {error.cause}")
            return
        self._reasons += score_shortfalls(gate, scores, before) if gate else ()
        if config.holds_out:
            with open_graph() as graph:
                # Training may have seen edges that are held out of files that have changed since.
                if graph.fingerprint != self._job.job.graph.fingerprint:
                    return
        if not self.is_refresh:
            self.scores = scores
            log.info("%s", scores.summary)
            log.debug("%s", scores)
            figures = {name.replace("@", "_at_"): one for name, one in scores.headline.items()}
            measure(self._job.pairs, **figures)

    def reasons_against(self, manifest: EmbeddingsManifest) -> list[str]:
        """Says why the gate holds the result back. With no reasons, it may be published."""
        gate, last = self._config.gate, self._last
        return [
            *self._reasons,
            *(count_shortfalls(gate, Run.of(manifest), last) if gate and last else ()),
        ]

    def complete(self, draft: Path, manifest: EmbeddingsManifest) -> EmbeddingsManifest:
        """Puts the scores in the draft. A refresh keeps those of the published job."""
        if self.is_refresh and self._last:
            # An export that needed no graph also lacks the popular items, which are unchanged.
            for name in {SCORES, POPULAR} - names_in(draft):
                if data := read_file(self._output.readable() / name):
                    (draft / name).write_bytes(data)
            return replace(manifest, scores=self._last.scores)
        if self.scores.headline:
            graph, settings = self._job.job.graph.fingerprint, digest(self._config.eval)
            stored = _StoredScores(graph, settings, self.scores)
            (draft / SCORES).write_bytes(msgspec.json.encode(stored))
        return replace(manifest, scores=self.scores.headline)


def stored_scores(config: Config, folder: Path, graph: str) -> Scores | None:
    """Returns the published run's scores, if they are for this graph and these settings."""
    data = read_file(Output(folder).readable() / SCORES)
    try:
        stored = msgspec.json.decode(data or b"", type=_StoredScores)
    except msgspec.DecodeError:
        return None
    is_same = (stored.graph, stored.settings) == (graph, digest(config.eval))
    # A file of labels may have been edited since.
    return stored.scores if is_same and not (config.eval and config.eval.labels) else None
