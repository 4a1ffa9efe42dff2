"""The torch gradient step: sample, pull, compute and push, each overlapping the others."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from param_server.client import Move
from shardwalk_core import params_pb2 as pb
from shardwalk_core.arrays import Floats, RowArray
from shardwalk_core.events import log, measure
from shardwalk_core.job import Plan, TableSpec, moments_of
from shardwalk_core.machine import allowed_memory
from shardwalk_core.parallel import Pool, share, spans
from trainer.gradient import operations, schedule
from trainer.gradient.heir import GradientHeir
from trainer.gradient.normalisation import Normalisation
from trainer.gradient.positives import GROUP_PAIRS, Batch, Positives
from trainer.gradient.propagators import (
    FullPropagator,
    Hop,
    Neighbourhood,
    Propagator,
    SampledPropagator,
)
from trainer.gradient.recipe import Recipe
from trainer.gradient.schedule import Notes
from trainer.gradient.split import Split
from trainer.gradient.tables import BEST, EMBEDDING
from trainer.gradient.validation import K, Validation
from trainer.session import Session
from trainer.step import Bench, Diverged, Verdict
from trainer.warm.heir import frozen_nodes

Encoder = Callable[[torch.Tensor, list[Hop], Pool], torch.Tensor]
"""From the rows of a neighbourhood to the vectors of its innermost nodes."""

RATES = {"softmax": 0.02, "bpr": 0.02}
MOMENTUM = 0.9
FIRST_TEMPERATURE = 0.12
# Ranking is best a little above the temperature that makes held-out edges likeliest.
WARMTH = 1.1
_TEMPERATURES = (0.04, 1.0)
BPR_PENALTY = 1e-4
_INIT_SCALE = 0.1 * math.sqrt(3)
_POWER_STEP = 0.125
_VALIDATION_NODES = 1 << 16
# Steps that a worker has under way when it overlaps its transfers with its arithmetic.
_IN_FLIGHT = 2


@dataclass(frozen=True)
class _Work:
    item: float
    batch: Batch
    around: Neighbourhood


class GradientStep:
    def __init__(self, bench: Bench, encoder: Encoder) -> None:
        self._bench, self._config, self._encoder = bench, bench.config, encoder
        graph, self._nodes = bench.graph, bench.graph.summary.nodes
        torch.set_num_threads(bench.pool.threads)
        self._shared = bench.parameters.local is None
        self._recipe = recipe = Recipe.of(
            bench.config, graph.summary, self._shared, allowed_memory()
        )
        log.info(
            "Propagation is %s, because %s.", "full" if recipe.is_full else "sampled", recipe.reason
        )
        if recipe.is_full and self._shared:
            log.warning("every step will move every row. One process is faster for this.")
        normalisation = Normalisation.of(graph)
        self._split = Split(graph.summary, bench.config.seed)
        self._positives = Positives(bench.config, graph, normalisation, recipe.negatives)
        self._propagator: Propagator = SampledPropagator(graph, normalisation, recipe.fan_outs)
        self._validating = SampledPropagator(
            graph, normalisation, [3 * recipe.fan_outs[0], *recipe.fan_outs[1:]]
        )
        if recipe.is_full:
            self._propagator = FullPropagator(graph, normalisation)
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
    def heir(self) -> GradientHeir:
        return GradientHeir(self._config, self._first_notes, self._recipe.epoch_groups)

    def set_up(self, lease: pb.Lease) -> Verdict:
        return Verdict(self._first_notes.encode())

    def train(self, lease: pb.Lease, session: Session) -> None:
        notes = Notes.decode(lease.notes)
        # Workers miss each other's latest steps. Smaller steps keep what they miss the same size.
        overlap = lease.workers * _IN_FLIGHT if self._shared else 1
        pairs = max(min(GROUP_PAIRS, self._recipe.batch_pairs), self._recipe.batch_pairs // overlap)
        rate = (self._config.lr or RATES[self._config.loss]) * math.sqrt(
            pairs / self._recipe.batch_pairs
        )
        pushed: Future[None] | None = None
        for work, rows in self._prepared(lease, notes, pairs, session):
            with session.timing("arithmetic"):
                loss, gradients = self._gradients(lease, work, rows, notes)
            move = Move(
                rate * schedule.rate_share(work.item, lease.total),
                MOMENTUM,
                step=1 + int(work.item * GROUP_PAIRS / pairs),
            )
            with session.timing("transfer" if self._shared else "arithmetic"):
                if pushed:
                    pushed.result()
                pushed = self._pushes.submit(
                    self._bench.parameters.push,
                    EMBEDDING,
                    lease,
                    self._nodes,
                    work.around.rows,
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

    def review(self, lease: pb.Lease, session: Session) -> Verdict:
        notes, done, total = Notes.decode(lease.notes), lease.first + lease.count, lease.total
        # Under a time limit, episodes can be shorter than an epoch.
        due = done // self._recipe.epoch_groups > len(notes.scores) or schedule.cools_at(
            done, total
        )
        if notes.cooling or done >= total or not due or not len(self._validation.nodes):
            return Verdict(lease.notes)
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
        return Verdict(notes.encode(), 0 if self._config.epochs else total, notice)

    def close(self) -> None:
        for stage in (self._samples, self._pulls, self._pushes):
            stage.shutdown(wait=False, cancel_futures=True)

    @property
    def _first_notes(self) -> Notes:
        power = 1.0 if self._config.loss == "bpr" else 0.5
        return Notes(self._recipe.layers, self._config.temperature or FIRST_TEMPERATURE, power)

    @cached_property
    def _validation(self) -> Validation:
        return Validation(self._bench.graph, self._split, self._bench.pool)

    def _prepared(
        self, lease: pb.Lease, notes: Notes, pairs: int, session: Session
    ) -> Iterator[tuple[_Work, Floats]]:
        """Each step's work and rows. Rows are pulled ahead only if they have to travel."""
        is_last = lease.first + lease.count >= lease.total
        cooling = notes.cooling or is_last or schedule.cools_at(lease.first, lease.total)
        split = None if cooling else self._split
        episode = range(lease.first * GROUP_PAIRS, (lease.first + lease.count) * GROUP_PAIRS)
        mine = _cut(episode, lease.unit, lease.units)
        steps = max(1, round(len(mine) / pairs))

        def sample(step: int) -> _Work:
            chance = np.random.default_rng([self._config.seed, lease.first, lease.unit, step])
            batch = self._positives.batch(_cut(mine, step, steps), split, chance)
            around = self._propagator.around(batch.nodes, notes.layers, split, chance)
            return _Work(lease.first + lease.count * step / steps, batch, around)

        def pull(work: Future[_Work]) -> Floats:
            return self._rows(lease, work.result().around.rows)

        sampled = deque(self._samples.submit(sample, step) for step in range(min(2, steps)))
        pulled: Future[Floats] | None = None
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

    def _rows(self, lease: pb.Lease, rows: RowArray) -> Floats:
        if self._recipe.is_full and (service := self._bench.parameters.local):
            return service.tables(lease.generation).values[EMBEDDING]
        values = torch.empty(len(rows), self._config.embed_size).numpy()
        self._bench.parameters.gather(EMBEDDING, lease, self._nodes, rows, values)
        return values

    def _encode(self, lease: pb.Lease, rows: torch.Tensor, around: Neighbourhood) -> torch.Tensor:
        """A frozen node's vector is its row."""
        if not self._config.freeze:
            return self._encoder(rows, around.hops, self._bench.pool)
        if self._frozen is None:
            self._frozen = frozen_nodes(self._bench, lease)
        frozen = torch.from_numpy(self._frozen[around.rows, None])
        vectors = self._encoder(rows, around.hops, self._bench.pool)
        return torch.where(frozen[: len(vectors)], rows[: len(vectors)], vectors)

    def _gradients(
        self, lease: pb.Lease, work: _Work, values: Floats, notes: Notes
    ) -> tuple[float, Floats]:
        pool, places = self._bench.pool, work.around.places
        rows = torch.from_numpy(values).requires_grad_()
        vectors = self._encode(lease, rows, work.around)
        if self._config.loss == "bpr":
            loss = operations.bpr(vectors, rows, places, work.batch, BPR_PENALTY)
        else:
            loss = operations.cosine_softmax(vectors, places, work.batch, notes.temperature, pool)
        (gradients,) = torch.autograd.grad(loss, rows)
        if not (loss.isfinite() and gradients.sum().isfinite()):
            raise Diverged
        if self._frozen is not None:
            gradients.numpy()[self._frozen[work.around.rows]] = 0
        return loss.item(), gradients.numpy()

    def _judge(self, lease: pb.Lease, notes: Notes) -> None:
        """Adds the model's score to the notes, and tunes what the validation edges can tune."""
        validation, pieces = self._validation, []
        propagator = self._propagator if self._recipe.is_full else self._validating
        step = len(validation.nodes) if self._recipe.is_full else _VALIDATION_NODES
        for span in spans(0, len(validation.nodes), step):
            nodes, chance = (
                validation.nodes[span.start : span.stop],
                np.random.default_rng(span.start),
            )
            around = propagator.around(nodes, notes.layers, self._split, chance)
            rows = torch.from_numpy(self._rows(lease, around.rows))
            pieces.append(self._encode(lease, rows, around).numpy()[around.places])
        vectors = np.concatenate(pieces)
        # One neighbouring power is tried each time, on alternate sides.
        other = notes.length_power + _POWER_STEP * (-1) ** len(notes.scores)
        scores = {power: validation.recall(vectors, power) for power in (notes.length_power, other)}
        notes.length_power = max(scores, key=scores.__getitem__)
        notes.scores.append(scores[notes.length_power])
        if self._config.loss == "softmax" and not self._config.temperature:
            fitted = validation.calibrated_temperature(vectors, notes.temperature / WARMTH)
            notes.temperature = float(np.clip(WARMTH * fitted, *_TEMPERATURES))


def _cut(numbers: range, part: int, parts: int) -> range:
    places = share(len(numbers), part, parts)
    return numbers[places.start : places.stop]
