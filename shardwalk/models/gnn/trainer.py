"""Trains a gradient model: sample a batch, read its rows, compute gradients, and push them."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray

from shardwalk.arrays import Floats
from shardwalk.events import log
from shardwalk.formats.job import Plan
from shardwalk.machine import allowed_memory
from shardwalk.models.base import Diverged, Trainer, WorkerContext
from shardwalk.models.column_group import ColumnGroup
from shardwalk.models.gnn import schedule
from shardwalk.models.gnn.architecture import Architecture
from shardwalk.models.gnn.batches import BatchLoader, Step
from shardwalk.models.gnn.early_stopping import EarlyStopping
from shardwalk.models.gnn.encoders.base import DecoupledEncoder, EncoderSpec
from shardwalk.models.gnn.encoders.custom import ENCODER_FACT, encoder_version
from shardwalk.models.gnn.feature_sources import CATALOGUES_FACT, feature_source
from shardwalk.models.gnn.features import FeatureReader
from shardwalk.models.gnn.hyperparams import GROUP_PAIRS, Hyperparams, fan_outs_of
from shardwalk.models.gnn.labels import LabelledNodes
from shardwalk.models.gnn.losses import Outputs, batch_loss, main_vectors
from shardwalk.models.gnn.model import EmbeddingModel, using_torch
from shardwalk.models.gnn.normalisation import Normalisation
from shardwalk.models.gnn.positives import Positives
from shardwalk.models.gnn.propagation import choose_propagation
from shardwalk.models.gnn.propagators import FullPropagator, SampledPropagator
from shardwalk.models.gnn.sampling import Sampler
from shardwalk.models.gnn.schedule import TrainState
from shardwalk.models.gnn.storage import EmbeddingStorage, FullStorage, SampledStorage, StepRows
from shardwalk.models.gnn.tables import EMBEDDING
from shardwalk.models.gnn.validation import Validation
from shardwalk.models.gnn.validation_split import ValidationSplit
from shardwalk.models.gnn.warm_start import GradientWarmStart
from shardwalk.models.gnn.weights import Weights
from shardwalk.models.meter import Meter
from shardwalk.models.numbering import SLOTS, WEIGHTS, Numbering
from shardwalk.models.warm_start import frozen_nodes
from shardwalk.models.work import PhaseResult, Tables, Work
from shardwalk.parallel import chunks, even_split
from shardwalk.params.tables import AdamStep

RATE, LABEL_RATE, MOMENTUM = 0.02, 0.007, 0.9
# A few labels are soon memorised, unless weight decay keeps the rows small.
_LABEL_DECAY = 2e-3
_VALIDATION_BATCH = 1 << 16


class GradientTrainer(Trainer):
    """Trains with autograd and Adam. The job's items are groups of `GROUP_PAIRS` pairs.

    With full propagation on a cluster, the workers split the columns, and make each step together.
    """

    def __init__(self, context: WorkerContext, architecture: Architecture) -> None:
        super().__init__(context)
        config, graph = context.config, context.graph
        takes_catalogues = architecture.takes_catalogues(config)
        self._features, features = feature_source(config, graph, takes_catalogues)
        if takes_catalogues and features:
            self.facts[CATALOGUES_FACT] = f'"{features.digest}"'
        self._summary = summary = replace(graph.summary, features=features)
        self._config, self._group = config, ColumnGroup()
        members = context.expected_workers if context.is_shared else 1
        self._propagation = choose_propagation(
            config, architecture, summary, context.is_shared, allowed_memory(), members
        )
        is_full = self._propagation.is_full
        if reason := self._propagation.reason:
            log.info("Propagation is %s, because %s.", "full" if is_full else "sampled", reason)
        self._is_asynchronous = context.is_shared and not is_full
        self._sizes = sizes = Hyperparams.of(config, architecture, summary, is_full)
        labelled = LabelledNodes(config, graph, is_full) if config.labels else None
        self._first_state = state = TrainState.first(config, summary, sizes.layers, sizes.keeps_own)
        if labelled:
            state.classes, state.label_type = labelled.classes, labelled.node_type
            self.facts["the labels' digest"] = f'"{labelled.digest}"'
        self.warm_start = GradientWarmStart(config, sizes.epoch_groups)
        self._split = ValidationSplit(summary, config.seed, holds_out=not labelled)

        shape = (sizes.layers, context.pool, sizes.keeps_own, len(state.classes))
        self._model = EmbeddingModel(
            architecture, EncoderSpec(config, summary, *shape), self._group
        )
        self._weights = Weights(self._model)
        self.numbering = Numbering(
            graph, {SLOTS: self._features.slot_values(), WEIGHTS: self._weights.ids}
        )
        if self._weights.count:
            self.facts["the weights' shapes"] = f'"{self._weights.digest}"'
        if config.encoder:
            self.facts[ENCODER_FACT] = encoder_version(config)

        normalisation, walks = Normalisation.of(graph), architecture.training_walks(config)
        self._source = labelled or Positives(config, graph, normalisation, sizes.negatives, walks)
        self._normalisation = normalisation
        self._loader: BatchLoader | None = None
        self._pushing = ThreadPoolExecutor(1)
        self._frozen: NDArray[np.bool_] | None = None

    def plan(self) -> Plan:
        epoch, epochs = self._sizes.epoch_groups, self._config.epochs or schedule.FIRST_GUESS_EPOCHS
        probe_size = max(1, 2 * self._sizes.batch_pairs // GROUP_PAIRS)
        grouped = self.context.is_shared and self._propagation.is_full
        return Plan(epoch * epochs, epoch, probe_size=probe_size, reviewed=True, grouped=grouped)

    def initialise(self, work: Work, tables: Tables) -> PhaseResult:
        tables.write(EMBEDDING, self.numbering.rows_of(WEIGHTS), self._weights.to_rows())
        return PhaseResult(self._first_state.encode())

    def train(self, work: Work, tables: Tables, meter: Meter) -> None:
        state, is_shared = TrainState.decode(work.state), self._is_asynchronous
        pairs = self._sizes.step_pairs(work.workers, is_shared)
        rate = self._config.lr or (LABEL_RATE if state.classes else RATE)
        rate *= math.sqrt(pairs / self._sizes.batch_pairs)
        is_last = work.first + work.count >= work.total
        uses_all_edges = state.decaying or is_last or schedule.decays_at(work.first, work.total)
        split = None if uses_all_edges else self._split
        loader, group = self._join(tables), self._group
        steps = loader.steps(work, tables, meter, pairs, split, self._frozen_nodes(tables))
        pushed: Future[None] | None = None
        with using_torch(self.context.pool.threads):
            for step, rows in steps:
                with meter.timing("arithmetic"):
                    loss, gradients = self._gradients(step, rows, state.temperature)
                number = 1 + int(step.item * GROUP_PAIRS / pairs)
                adam = AdamStep(rate * schedule.rate_share(step.item, work.total), MOMENTUM, number)
                # Shared tables take one push while the next step is computed.
                with meter.timing("transfer" if is_shared else "arithmetic"):
                    if pushed:
                        pushed.result()
                    update = (tables, step.sample, gradients, adam)
                    pushed = self._pushing.submit(self._storage.apply_gradients, *update)
                    if not is_shared:
                        pushed.result()
                own = len(even_split(step.batch.pairs, group.rank, group.size))
                meter.count(own, loss * own, own)
                meter.share_done = (step.item - work.first) / work.count
        if pushed:
            with meter.timing("transfer"):
                pushed.result()

    def validate(self, work: Work, tables: Tables, meter: Meter) -> PhaseResult:
        if TrainState.decode(work.state).decaying or not self._stopping.is_due(work):
            return PhaseResult(work.state)
        with meter.timing("arithmetic"), using_torch(self.context.pool.threads):
            self._join(tables)
            vectors = self._validation_vectors(tables)
            if self._group.rank:
                return PhaseResult(work.state)
            return self._stopping.after_epoch(work, tables, vectors)

    def close(self) -> None:
        if self._loader:
            self._loader.close()
        self._pushing.shutdown(wait=False, cancel_futures=True)

    def _join(self, tables: Tables) -> BatchLoader:
        """Take this worker's place in the group, and make anew whatever depends on that."""
        group = self._group
        before, group.members = (group.rank, group.size), tables.group
        if self._loader and before == (group.rank, group.size):
            return self._loader
        if self._loader:
            self._loader.close()
        self._loader = None
        if group.size > 1:
            log.info("%d workers split the %d columns.", group.size, self._config.embed_size)
        sampler, self._validation_sampler = self._samplers()
        self._storage = self._choose_storage()
        first_row = self._held_nodes()[group.rank].start
        self._loader = BatchLoader(
            self._source, sampler, self._storage, first_row, self._is_asynchronous
        )
        return self._loader

    @torch.enable_grad()
    def _gradients(self, step: Step, rows: StepRows, temperature: float) -> tuple[float, StepRows]:
        """Run the forward and backward passes, and return the loss and the rows' gradients."""
        self._weights.load(rows.weights)
        self._model.train()
        # A user's encoder may draw from torch's own generator.
        torch.default_generator.manual_seed(step.dropout.seed)
        leaves = [torch.from_numpy(one).requires_grad_() for one in (rows.nodes, rows.slots)]
        vectors, inputs = self._model(step.sample, *leaves, step.dropout)
        outputs = Outputs(vectors, inputs, step.sample.neighbourhood.places)
        loss = batch_loss(self._model, outputs, step.batch, temperature)
        found = torch.autograd.grad(loss, leaves + self._weights.trained, materialize_grads=True)
        # In older releases of torch, the zeros for an unused leaf require a gradient themselves.
        found = tuple(one.detach() for one in found)
        # Zero times a sum is NaN if any gradient is not finite, so one check covers them all.
        total = np.array([loss.item() + 0 * sum(float(one.sum()) for one in found)], np.float32)
        self._group.members.sum(total)
        if not np.isfinite(total[0]):
            raise Diverged
        nodes, slots = (one.contiguous().numpy() for one in found[:2])
        if step.sample.frozen is not None:
            first = sum(step.sample.row_counts[: self._group.rank])
            nodes[step.sample.frozen[first : first + len(nodes)]] = 0
        if self._config.labels:
            nodes += _LABEL_DECAY * rows.nodes
            slots += _LABEL_DECAY / self._group.size * rows.slots
        weights = self._weights.row_gradients(found[2:])
        return float(total[0]), StepRows(nodes, slots, weights, rows.versions)

    def _validation_vectors(self, tables: Tables) -> Floats:
        nodes, frozen = self._stopping.validation.nodes, self._frozen_nodes(tables)
        at_once = len(nodes) if self._propagation.is_full else _VALIDATION_BATCH
        pieces = []
        for span in chunks(0, len(nodes), at_once):
            some, rng = nodes[span.start : span.stop], np.random.default_rng(span.start)
            sample = self._validation_sampler.sample(some, self._split, rng, frozen)
            rows = self._storage.read(tables, sample)
            self._weights.load(rows.weights)
            pieces.append(main_vectors(self._model.embed(sample, rows.nodes, rows.slots)))
        return np.concatenate(pieces)

    @cached_property
    def _stopping(self) -> EarlyStopping:
        config, graph = self._config, self.context.graph
        validation = Validation(graph, self._split, self.context.pool)
        fits = config.loss == "softmax" and not schedule.fixed_temperature(config, self._summary)
        return EarlyStopping(config, validation, self._sizes.epoch_groups, fits)

    def _frozen_nodes(self, tables: Tables) -> NDArray[np.bool_] | None:
        if self._config.freeze and self._frozen is None:
            self._frozen = frozen_nodes(self._config, self._summary, tables)
        return self._frozen

    def _held_nodes(self) -> list[range]:
        """Return the nodes whose rows each member of the group holds."""
        nodes, size = range(self._summary.nodes), self._group.size
        shares = (even_split(self.numbering.count, rank, size) for rank in range(size))
        return [nodes[share.start : share.stop] for share in shares]

    def _samplers(self) -> tuple[Sampler, Sampler]:
        """Make the samplers for training and for validation."""
        graph, layers, normalisation = self.context.graph, self._sizes.layers, self._normalisation
        reader = None
        if features := self._summary.features:
            reader = FeatureReader(self._features, self._summary, normalisation, features)
        if self._propagation.is_full:
            full = FullPropagator(graph, normalisation, layers, self._propagation.streams)
            sampler = Sampler(full, reader, self._held_nodes(), self._group.rank)
            return sampler, sampler

        def sampled(evaluating: bool) -> Sampler:
            fan_outs, pool = fan_outs_of(self._config, layers, evaluating), self.context.pool
            layered = not isinstance(self._model.encoder, DecoupledEncoder)
            return Sampler(SampledPropagator(graph, normalisation, fan_outs, pool, layered), reader)

        return sampled(evaluating=False), sampled(evaluating=True)

    def _choose_storage(self) -> EmbeddingStorage:
        if self._propagation.is_full:
            return FullStorage(self.numbering, self._group)
        dense = self._weights.placed_at(self.numbering.rows_of(WEIGHTS))
        return SampledStorage(self.numbering, dense)
