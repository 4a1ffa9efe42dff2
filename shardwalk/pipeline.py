"""From a checkpoint to a published folder: write it aside, score it, report, and pass the gate."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from shardwalk.cluster.ip_list import Role
from shardwalk.config.settings import Config, Gate, trained_with
from shardwalk.errors import GateFailed, ShardwalkError, UserError
from shardwalk.evaluation.evaluate import evaluate
from shardwalk.evaluation.gate import shortfalls
from shardwalk.evaluation.scores import Scores
from shardwalk.events import log, measure
from shardwalk.formats.checkpoint import Checkpoint
from shardwalk.formats.embeddings import (
    MANIFEST,
    EmbeddingsManifest,
    check_replaceable,
    read_manifest,
    seal,
    write_embeddings,
)
from shardwalk.formats.publishing import drafting, publish, set_aside
from shardwalk.graph.client import GraphClient
from shardwalk.machine import Usage, allowed_cores, usage
from shardwalk.models.base import GraphOpener
from shardwalk.models.export import Export
from shardwalk.parallel import Pool
from shardwalk.report.page import write_report
from shardwalk.report.sample import Sampler
from shardwalk.result import RunResult
from shardwalk.training.infer import describe, infer, output_folder
from shardwalk.training.locate import locate_checkpoint
from shardwalk.training.warm.drift import warm_report

if TYPE_CHECKING:
    from shardwalk.rpc.client import ClusterConnector

Usages = dict[Role, list[Usage]]


@dataclass(frozen=True)
class Finish:
    config: Config
    folder: Path
    open_graph: GraphOpener
    usages: Callable[[], Usages] = dict
    """The servers'."""
    always_scores: bool = True
    """Otherwise only if the gate needs it."""
    has_new_data: bool = False

    def __call__(self, checkpoint: Checkpoint) -> RunResult:
        config = self.config
        check_replaceable(self.folder)
        with drafting(self.folder) as draft, Pool(config.threads or allowed_cores()) as pool:
            sampler = Sampler()
            trained = trained_with(config, checkpoint.manifest.job.settings)
            export = Export(trained, checkpoint, self.open_graph, pool, self.has_new_data)
            pieces = map(sampler.watch, infer(export))
            manifest = write_embeddings(draft, describe(checkpoint, config), pieces, pool)
            if export.has_changed:
                manifest = seal(draft, replace(manifest, graph=""))
            scores, failure = self._score(draft, pool)
            manifest = replace(manifest, scores=scores.headline)
            measure(
                checkpoint.manifest.pairs,
                **{name.replace("@", "_at_"): score for name, score in manifest.scores.items()},
            )
            result = self._result(checkpoint, manifest, scores)
            write_report(draft, config, checkpoint.manifest, manifest, result, scores, sampler)
            self._publish(draft, seal(draft, manifest))
        if failure:
            raise failure
        return result

    @property
    def _gate(self) -> Gate:
        return self.config.gate or Gate()

    def _score(self, draft: Path, pool: Pool) -> tuple[Scores, ShardwalkError | None]:
        """Unless the gate needs a score, a fault in the held-out data does not cost the vectors."""
        if not (self.config.eval and (self.always_scores or self._gate.needs_score)):
            return Scores(), None
        try:
            scores = evaluate(self.config, draft, self.open_graph, pool)
        except UserError as error:
            if self._gate.needs_score:
                raise
            return Scores(), error
        log.info("%s", scores)
        return scores, None

    def _publish(self, draft: Path, manifest: EmbeddingsManifest) -> None:
        last = None
        with contextlib.suppress(UserError):
            last = read_manifest(self.folder)
        if causes := "; ".join(shortfalls(self._gate, manifest, last)):
            aside = set_aside(draft, self.folder, MANIFEST)
            remedy = (
                f"{self.folder} is unchanged, and this result is in {aside}. To publish it all the "
                "same, run `shardwalk infer` with --set gate=null."
            )
            raise GateFailed("gate", causes, remedy)
        publish(draft, self.folder, MANIFEST, self.config.keep_outputs)
        counts = ", ".join(f"{count:,} {name}" for name, count in manifest.nodes.items())
        log.info("Wrote vectors for %s to %s", counts, self.folder)
        if inferred := [f"{count:,} {name}" for name, count in manifest.inferred.items()]:
            log.info(
                "Inferred and not trained, as the .inferred files list: %s", ", ".join(inferred)
            )
        if left_out := [f"{count:,} {name}" for name, count in manifest.left_out.items() if count]:
            log.info("Left out, because no walk or edge reached them: %s", ", ".join(left_out))

    def _result(
        self, checkpoint: Checkpoint, manifest: EmbeddingsManifest, scores: Scores
    ) -> RunResult:
        used = self.usages()
        servers = [one for of_role in used.values() for one in of_role]
        return RunResult(
            job_id=checkpoint.manifest.job_id,
            checkpoint=str(checkpoint.folder),
            embeddings=str(self.folder),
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


def graph_opener(config: Config, network: "ClusterConnector | None") -> GraphOpener:
    """Files are read once at most, and only if the graph is needed."""
    if network:
        return lambda: GraphClient.connect(config, network, refresh=False)
    return loaded_once(lambda: GraphClient.load(config))


def loaded_once(load: Callable[[], GraphClient]) -> GraphOpener:
    loaded: list[GraphClient] = []

    @contextlib.contextmanager
    def opened() -> Iterator[GraphClient]:
        if not loaded:
            loaded.append(load())
        yield loaded[0]

    return opened


def finish_on_cluster(
    config: Config, network: "ClusterConnector", before: Usages | None = None
) -> RunResult:
    """`before` is what standing servers had used when the job began."""
    from shardwalk.control import usages

    def used() -> Usages:
        now = usages(network)
        return (
            {role: list(map(Usage.since, now[role], before[role])) for role in now}
            if before
            else now
        )

    with locate_checkpoint(config, network, None) as checkpoint:
        return Finish(config, output_folder(config), graph_opener(config, network), used)(
            checkpoint
        )
