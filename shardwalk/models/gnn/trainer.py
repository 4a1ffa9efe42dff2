"""The torch gradient step: sample, pull, compute and push, each overlapping the others."""

import dataclasses
import math
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from shardwalk.arrays import Floats
from shardwalk.events import log, measure
from shardwalk.formats.job import Plan, TableSpec, moments_of
from shardwalk.machine import allowed_memory
from shardwalk.models.base import PhaseResult, WorkerContext
from shardwalk.models.gnn import schedule
from shardwalk.models.gnn.column_group import ColumnGroup
from shardwalk.models.gnn.dropout import DropoutRng
from shardwalk.models.gnn.features import FeatureReader
from shardwalk.models.gnn.hyperparams import Hyperparams
from shardwalk.models.gnn.labelled import LabelBatch, Labelled
from shardwalk.models.gnn.model import EncoderSpec, MakeEncoder
from shardwalk.models.gnn.normalisation import Normalisation
from shardwalk.models.gnn.passes import Passes, Sample, main_vectors
from shardwalk.models.gnn.positives import GROUP_PAIRS, PairBatch, Positives
from shardwalk.models.gnn.propagators import FullPropagator
from shardwalk.models.gnn.sampling import Sampling, sampled_for
from shardwalk.models.gnn.schedule import TrainState
from shardwalk.models.gnn.storage import EmbeddingStorage, LocalStorage, RemoteStorage, Values
from shardwalk.models.gnn.tables import BEST, EMBEDDING
from shardwalk.models.gnn.validation import K, Validation
from shardwalk.models.gnn.validation_split import ValidationSplit
from shardwalk.models.gnn.warm_start import GradientWarmStart
from shardwalk.models.numbering import SLOTS, WEIGHTS, Numbering
from shardwalk.models.warm_start import frozen_nodes
from shardwalk.parallel import chunks, even_split
from shardwalk.params.tables import AdamStep
from shardwalk.rpc import params_pb2 as pb
from shardwalk.training.session import Meter

RATE, LABEL_RATE = 0.02, 0.007
MOMENTUM = 0.9
FIRST_TEMPERATURE = 0.12
# Where features describe nodes of one type, their vectors serve labels and neighbours more than
# ranking, and those want less detail than a fitted temperature gives.
MILD_TEMPERATURE = 0.5
# Ranking is best a little above the temperature that makes held-out edges likeliest.
WARMTH = 1.1
_TEMPERATURES = (0.04, 1.0)
_INIT_SCALE = 0.1 * math.sqrt(3)
_POWER_STEP = 0.125
_VALIDATION_NODES = 1 << 16
# Steps that a worker has under way when it overlaps its transfers with its arithmetic.
_IN_FLIGHT = 2


@dataclass(frozen=True)
class _Work:
    item: float
    batch: PairBatch | LabelBatch
    sample: Sample
    noise: DropoutRng


class GradientTrainer:
    def __init__(self, bench: WorkerContext, make_encoder: MakeEncoder) -> None:
        self._bench, self._config = bench, bench.config
        config, graph, pool = bench.config, bench.graph, bench.pool
        self._team = team = bench.team or ColumnGroup(bench.parameters.local)
        self._shared = team.service is None
        self._recipe = recipe = Hyperparams.of(
            config, graph.summary, self._shared, allowed_memory(), team.size
        )
        if recipe.reason:
            log.info(
                "Propagation is %s, because %s.",
                "full" if recipe.is_full else "sampled",
                recipe.reason,
            )
        if recipe.is_full and self._shared:
            log.warning(
                "every step will move every row. `shardwalk run --workers N`, with no "
                "servers, is faster."
            )
        normalisation = Normalisation.of(graph)
        labelled = Labelled(config, graph, recipe.is_full) if config.labels else None
        self._classes = labelled.classes if labelled else []
        self._label_type = labelled.node_type if labelled else None
        self._split = ValidationSplit(graph.summary, config.seed, holds_out=not labelled)
        self._lessons = labelled or Positives(config, graph, normalisation, recipe.negatives)

        self._passes = passes = Passes(
            EncoderSpec(config, graph.summary, recipe.layers, len(self._classes)),
            make_encoder,
            pool,
            team,
        )
        self.numbering = Numbering(graph, {SLOTS: graph.slot_values(), WEIGHTS: passes.weights.ids})
        self.facts = (
            {"the weights' shapes": f'"{passes.weights.digest}"'} if passes.weights.count else {}
        )
        self.facts |= {"the labels' digest": f'"{labelled.digest}"'} if labelled else {}

        nodes = range(graph.summary.nodes)
        passes.runs = [
            nodes[run.start : run.stop]
            for run in (
                even_split(self.numbering.count, rank, team.size) for rank in range(team.size)
            )
        ]
        features = FeatureReader(graph, graph.summary.features) if graph.summary.features else None
        self._holding: EmbeddingStorage = RemoteStorage(
            bench, self.numbering, passes.weights.blocks
        )
        if recipe.is_full:
            propagator = FullPropagator(graph, normalisation, recipe.streams)
            self._sampling = self._validating = Sampling(
                propagator, features, passes.runs[team.rank]
            )
            if team.service:
                self._holding = LocalStorage(bench, self.numbering, team.service, team)
        else:
            self._sampling, self._validating = (
                Sampling(
                    sampled_for(passes, graph, normalisation, recipe.fan_outs, pool, careful),
                    features,
                )
                for careful in (False, True)
            )
        is_mild = config.has_features and len(graph.summary.types) == 1
        self._temperature = config.temperature or (MILD_TEMPERATURE if is_mild else None)
        self._frozen: NDArray[np.bool_] | None = None
        self._samples, self._pulls, self._pushes = (ThreadPoolExecutor(1) for _ in range(3))

    @property
    def tables(self) -> list[TableSpec]:
        columns = self._config.embed_size
        others = [TableSpec(name, columns) for name in (*moments_of(EMBEDDING), BEST)]
        return [TableSpec(EMBEDDING, columns, init_scale=_INIT_SCALE), *others]

    @property
    def plan(self) -> Plan:
        size = self._recipe.epoch_groups
        total = size * (self._config.epochs or schedule.FIRST_GUESS_EPOCHS)
        return Plan(
            total,
            size,
            probe_size=max(1, 2 * self._recipe.batch_pairs // GROUP_PAIRS),
            reviewed=True,
        )

    @property
    def heir(self) -> GradientWarmStart:
        return GradientWarmStart(self._config, self._first_notes, self._recipe.epoch_groups)

    def set_up(self, lease: pb.Lease) -> PhaseResult:
        rows, values = (
            np.asarray(self.numbering.rows_of(WEIGHTS), np.uint32),
            self._passes.weights.first_rows(),
        )
        self._bench.parameters.assign(EMBEDDING, lease, self.numbering.count, rows, values)
        return PhaseResult(self._first_notes.encode())

    def train(self, lease: pb.Lease, session: Meter) -> None:
        self._team.lead(lease)
        notes = TrainState.decode(lease.notes)
        # Workers miss each other's latest steps. Smaller steps keep what they miss the same size.
        overlap = lease.workers * _IN_FLIGHT if self._shared else 1
        pairs = max(min(GROUP_PAIRS, self._recipe.batch_pairs), self._recipe.batch_pairs // overlap)
        rate = (self._config.lr or (LABEL_RATE if self._classes else RATE)) * math.sqrt(
            pairs / self._recipe.batch_pairs
        )
        pushed: Future[None] | None = None
        for work, values in self._prepared(lease, notes, pairs, session):
            with session.timing("arithmetic"):
                loss, gradients = self._passes.gradients(
                    self._with_frozen(lease, work.sample),
                    values,
                    work.batch,
                    notes.temperature,
                    work.noise,
                )
            move = AdamStep(
                rate * schedule.rate_share(work.item, lease.total),
                MOMENTUM,
                step=1 + int(work.item * GROUP_PAIRS / pairs),
            )
            with session.timing("transfer" if self._shared else "arithmetic"):
                if pushed:
                    pushed.result()
                pushed = self._pushes.submit(
                    self._holding.move,
                    lease,
                    work.sample.around.rows,
                    work.sample.slot_values,
                    gradients,
                    move,
                )
                if not self._shared:
                    pushed.result()
            session.tally.pairs += work.batch.pairs
            session.tally.loss_sum += loss * work.batch.pairs
            session.tally.loss_count += work.batch.pairs
            session.share_done = (work.item - lease.first) / lease.count
        if pushed:
            with session.timing("transfer"):
                pushed.result()
        # The rows may be saved or copied next.
        self._team.meet()

    def review(self, lease: pb.Lease, session: Meter) -> PhaseResult:
        notes, done, total = TrainState.decode(lease.notes), lease.first + lease.count, lease.total
        # Under a time limit, episodes can be shorter than an epoch.
        due = done // self._recipe.epoch_groups > len(notes.scores) or schedule.cools_at(
            done, total
        )
        if notes.cooling or done >= total or not due or not len(self._validation.nodes):
            return PhaseResult(lease.notes)
        with session.timing("arithmetic"):
            self._judge(lease, notes)
        measure(len(notes.scores), validation_recall=notes.scores[-1])
        notice = f"Epoch {len(notes.scores)}: validation Recall@{K} {notes.scores[-1]:.4f}"
        if self._config.loss == "softmax":
            notice += f", temperature {notes.temperature:.3f}"
        best = int(np.argmax(notes.scores))
        if best == len(notes.scores) - 1:
            self._bench.parameters.copy(lease, EMBEDDING, BEST)
        if not self._config.epochs:
            total = schedule.next_total(notes.scores, done, total, self._recipe.epoch_groups)
        if schedule.cools_at(done, min(total, lease.total) if lease.is_cut_short else total):
            notes.cooling = True
            self._bench.parameters.copy(lease, BEST, EMBEDDING)
            notice += (
                f". Finishing from epoch {best + 1}'s model, on all edges, as the rate runs down."
            )
        return PhaseResult(notes.encode(), 0 if self._config.epochs else total, notice)

    def follow(self) -> None:
        """For a member of a team that is not its leader. It returns when the job has ended."""
        while (lease := self._team.follow()).kind != lease.FINISHED:
            if lease.kind == lease.TRAIN:
                self.train(lease, Meter())
            else:
                self._validation_vectors(lease)

    def close(self) -> None:
        for stage in (self._samples, self._pulls, self._pushes):
            stage.shutdown(wait=False, cancel_futures=True)

    @property
    def _first_notes(self) -> TrainState:
        power = 1.0 if self._config.loss == "bpr" or self._classes else 0.5
        return TrainState(
            self._recipe.layers,
            self._temperature or FIRST_TEMPERATURE,
            power,
            keeps_own=self._recipe.keeps_own,
            classes=self._classes,
            label_type=self._label_type,
        )

    @cached_property
    def _validation(self) -> Validation:
        return Validation(self._bench.graph, self._split, self._bench.pool)

    def _prepared(
        self, lease: pb.Lease, notes: TrainState, pairs: int, session: Meter
    ) -> Iterator[tuple[_Work, Values]]:
        """Each step's work and rows. Rows are pulled ahead only if they have to travel."""
        is_last = lease.first + lease.count >= lease.total
        cooling = notes.cooling or is_last or schedule.cools_at(lease.first, lease.total)
        split = None if cooling else self._split
        episode = range(lease.first * GROUP_PAIRS, (lease.first + lease.count) * GROUP_PAIRS)
        mine = _cut(episode, lease.unit, lease.units)
        steps = max(1, round(len(mine) / pairs))

        def sample(step: int) -> _Work:
            rng = np.random.default_rng([self._config.seed, lease.first, lease.unit, step])
            batch = self._lessons.batch(_cut(mine, step, steps), split, rng)
            found = self._sampling.around(batch.nodes, notes, split, rng)
            noise = DropoutRng(int(rng.integers(1 << 63)), self._passes.runs[self._team.rank].start)
            return _Work(lease.first + lease.count * step / steps, batch, found, noise)

        def pull(work: Future[_Work]) -> Values:
            return self._read(lease, work.result().sample)

        sampled = deque(self._samples.submit(sample, step) for step in range(min(2, steps)))
        pulled: Future[Values] | None = None
        for step in range(steps):
            current = sampled.popleft()
            with session.timing("sampling"):
                work = current.result()
            with session.timing("transfer"):
                rows = pulled.result() if pulled else pull(current)
            if step + 2 < steps:
                sampled.append(self._samples.submit(sample, step + 2))
            pulled = self._pulls.submit(pull, sampled[0]) if self._shared and sampled else None
            if work.batch.pairs:
                yield work, rows

    def _read(self, lease: pb.Lease, sample: Sample) -> Values:
        return self._holding.read(lease, sample.around.rows, sample.slot_values)

    def _with_frozen(self, lease: pb.Lease, sample: Sample) -> Sample:
        if not self._config.freeze:
            return sample
        if self._frozen is None:
            self._frozen = frozen_nodes(self._bench, self.numbering, lease)
        return dataclasses.replace(sample, frozen=self._frozen[sample.around.rows])

    def _validation_vectors(self, lease: pb.Lease) -> Floats:
        self._team.lead(lease)
        nodes, notes, pieces = self._validation.nodes, TrainState.decode(lease.notes), []
        for span in chunks(
            0, len(nodes), len(nodes) if self._recipe.is_full else _VALIDATION_NODES
        ):
            sample = self._validating.around(
                nodes[span.start : span.stop],
                notes,
                self._split,
                np.random.default_rng(span.start),
            )
            pieces.append(
                main_vectors(
                    self._passes.vectors(
                        self._with_frozen(lease, sample), self._read(lease, sample)
                    )
                )
            )
        return np.concatenate(pieces)

    def _judge(self, lease: pb.Lease, notes: TrainState) -> None:
        """Adds the model's score to the notes, and tunes what the validation edges can tune."""
        validation, vectors = self._validation, self._validation_vectors(lease)
        # One neighbouring power is tried each time, on alternate sides.
        other = notes.length_power + _POWER_STEP * (-1) ** len(notes.scores)
        scores = {power: validation.recall(vectors, power) for power in (notes.length_power, other)}
        notes.length_power = max(scores, key=scores.__getitem__)
        notes.scores.append(scores[notes.length_power])
        if self._config.loss == "softmax" and not self._temperature:
            fitted = validation.calibrated_temperature(vectors, notes.temperature / WARMTH)
            notes.temperature = float(np.clip(WARMTH * fitted, *_TEMPERATURES))


def _cut(numbers: range, part: int, parts: int) -> range:
    places = even_split(len(numbers), part, parts)
    return numbers[places.start : places.stop]
