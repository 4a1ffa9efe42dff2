"""Runs a trained torch model over a whole graph, to export its vectors."""

import math
from collections.abc import Iterator
from functools import cache
from itertools import chain

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray

from shardwalk._native import NO_ROW
from shardwalk.arrays import Floats, RowArray, unit_rows
from shardwalk.config.schema import NodeType
from shardwalk.errors import UserError
from shardwalk.events import log
from shardwalk.formats.embeddings import Vectors
from shardwalk.graph.client import GraphClient
from shardwalk.ids import IdIndex, Ids
from shardwalk.models.export import Export, ExportChunk, on_disk, runs_of
from shardwalk.models.gnn.architecture import Architecture
from shardwalk.models.gnn.cold_start import MIN_EXAMPLES, ColdStart, ModelOutputs
from shardwalk.models.gnn.encoders.base import DecoupledEncoder, EncoderSpec
from shardwalk.models.gnn.encoders.custom import ENCODER_FACT, encoder_version
from shardwalk.models.gnn.export import check_graph, propagated, published, state_of, tables_of
from shardwalk.models.gnn.feature_sources import CATALOGUES_FACT, feature_source
from shardwalk.models.gnn.features import FeatureReader, Features
from shardwalk.models.gnn.hyperparams import fan_outs_of, infer_batch
from shardwalk.models.gnn.losses import main_vectors
from shardwalk.models.gnn.model import EmbeddingModel, using_torch
from shardwalk.models.gnn.normalisation import Normalisation
from shardwalk.models.gnn.propagators import FullPropagator, SampledPropagator
from shardwalk.models.gnn.sampling import Sample, Sampler
from shardwalk.models.gnn.tables import EMBEDDING
from shardwalk.models.gnn.weights import Weights
from shardwalk.models.numbering import SLOTS, WEIGHTS
from shardwalk.parallel import as_slice, chunks

_ISOLATED_AT_ONCE = 1 << 14
Encoded = Iterator[tuple[ExportChunk, Floats]]
"""Chunks of nodes, each with the model's vectors for it."""


def export_with_torch(export: Export, architecture: Architecture) -> Iterator[Vectors]:
    """Yield the vectors of every node of the graph, and of those that have only features."""
    with export.graph() as graph:
        check_graph(export, graph)
        vectors = _Inference(export, architecture, graph).vectors()
        while True:
            # The caller may stop between two chunks, so torch is restored after each.
            with using_torch(export.pool.threads), torch.no_grad():
                chunk = next(vectors, None)
            if chunk is None:
                return
            yield chunk


class _Inference:
    """A checkpoint's model, with its weights loaded, on a graph that may have grown."""

    def __init__(self, export: Export, architecture: Architecture, graph: GraphClient) -> None:
        config, state, job = export.config, state_of(export), export.checkpoint.manifest.job
        self._export, self._graph, self._state = export, graph, state
        took_catalogues = CATALOGUES_FACT in job.settings
        if took_catalogues and not config.features:
            remedy = "Keep `features` in the config."
            raise UserError("features", "the checkpoint was trained with features", remedy)
        self._source, features = feature_source(config, graph, took_catalogues)
        self._summary, self._columns = replace(graph.summary, features=features), config.embed_size
        self._trained = replace(job.graph, features=features) if took_catalogues else job.graph
        shape = (state.layers, export.pool, state.keeps_own, len(state.classes))
        spec = EncoderSpec(config, self._trained, *shape)
        self._model = EmbeddingModel(architecture, spec).eval()
        self._load_weights()
        if ENCODER_FACT in job.settings and job.settings[ENCODER_FACT] != encoder_version(config):
            log.warning("%s has changed since training. Its weights still fit.", config.encoder)
        self._slots, known = self._stored_rows(SLOTS, self._source.slot_values())
        self._normalisation, self._features = Normalisation.of(graph), None
        if trained := self._trained.features:
            self._features = FeatureReader(
                self._source, self._summary, self._normalisation, trained, known
            )
        self._propagator = SampledPropagator(
            graph,
            self._normalisation,
            fan_outs_of(config, state.layers, evaluating=True),
            export.pool,
            keeps_relations=not isinstance(self._model.encoder, DecoupledEncoder),
        )

    def vectors(self) -> Iterator[Vectors]:
        state = self._state
        is_exact = isinstance(self._model.encoder, DecoupledEncoder) and state.layers
        linked = self._propagated() if is_exact else self._sampled()
        # With layers and no features, the model's own vector for a new node uses all there is.
        if self._export.has_changed and (self._features or not state.layers) and not state.classes:
            linked = self._with_cold_start(linked)
        for chunk, vectors in chain(linked, self._isolated()):
            yield from self._published(chunk, vectors)

    def _propagated(self) -> Encoded:
        """Encode the graph exactly, with a decoupled encoder."""
        model, encoder, layers = self._model, self._model.encoder, self._state.layers
        assert isinstance(encoder, DecoupledEncoder)
        blocks = FullPropagator(self._graph, self._normalisation, layers, streams=True).blocks()
        attention: list[torch.Tensor] = []

        def transform(chunk: ExportChunk) -> Floats:
            nodes = np.arange(chunk.rows.start, chunk.rows.stop, dtype=np.uint32)
            features = self._features.of_rows(nodes) if self._features else None
            rows = torch.from_numpy(chunk.tables[EMBEDDING].copy())
            slots = torch.from_numpy(self._slots_of(features))
            h, weights = encoder.transform(model.inputs(rows, slots, features, None), None)
            attention.extend([] if weights is None else [weights])
            return h.numpy()

        def propagate(values: Floats) -> Floats:
            weights = torch.cat(attention) if attention else None
            return encoder.propagate(torch.from_numpy(values), weights, blocks).numpy()

        return propagated(self._export, self._graph, transform, propagate)

    def _sampled(self) -> Encoded:
        """Encode the graph a batch at a time, from sampled neighbourhoods."""
        tables, is_new = self._export.placed(self._graph, tables_of(self._export))
        sampler = Sampler(self._propagator, self._features)
        at_once = infer_batch(self._export.config, self._state.layers)

        def encode(span: range) -> Floats:
            nodes = np.arange(span.start, span.stop, dtype=np.uint32)
            sample = sampler.sample(nodes, None, np.random.default_rng(span.start))
            rows = np.take(tables[EMBEDDING], sample.neighbourhood.rows, axis=0)
            return self._model.embed(sample, rows, self._slots_of(sample.features))

        for node_type, run, ids in runs_of(self._graph, self._columns):
            at = as_slice(run)
            rows = {name: table[at] for name, table in tables.items()}
            vectors = np.concatenate(list(map(encode, chunks(run.start, run.stop, at_once))))
            yield ExportChunk(node_type, run, ids, rows, is_new[at]), vectors

    def _isolated(self) -> Encoded:
        """Encode the nodes that have features and no edge, where no regression will do better.

        `models.features` predicts them from the trained vectors, but it needs enough of those,
        and it predicts no label.
        """
        if self._features is None or self._summary.features is None:
            return
        for name in map(NodeType, self._summary.features.types):
            if self._trained.type(name).count >= MIN_EXAMPLES and not self._state.classes:
                continue
            ids = self._source.isolated_ids(name)
            for span in chunks(0, len(ids), _ISOLATED_AT_ONCE):
                zeros = np.zeros((len(span), self._columns), np.float32)
                tables = dict.fromkeys(tables_of(self._export), zeros)
                is_new = np.ones(len(span), bool)
                chunk = ExportChunk(name, span, ids.slice(span.start, span.stop), tables, is_new)
                yield chunk, self._from_features(self._features.of_isolated(name, span))

    def _with_cold_start(self, linked: Encoded) -> Encoded:
        """Replace the new nodes' vectors with a regression's predictions."""
        graph, first = self._graph, next(linked)
        shape, nodes = first[1].shape[1:], graph.summary.nodes
        outputs = ModelOutputs(
            on_disk(nodes, math.prod(shape)),
            on_disk(nodes, self._columns),
            np.zeros(nodes, bool),
            np.reciprocal(self._normalisation.factors),
        )
        for chunk, vectors in chain([first], linked):
            at = as_slice(chunk.rows)
            outputs.vectors[at] = vectors.reshape(len(vectors), -1)
            outputs.is_new[at] = chunk.is_new
            outputs.units[at] = unit_rows(main_vectors(vectors))
        for_type = cache(lambda name: ColdStart(graph, outputs, name, self._feature_vectors))
        for chunk in self._export.chunks(graph, tables_of(self._export)):
            vectors = outputs.vectors[chunk.rows.start : chunk.rows.stop].reshape(-1, *shape).copy()
            if (is_new := chunk.is_new).any():
                new = (chunk.rows.start + np.flatnonzero(is_new)).astype(np.uint32)
                vectors[is_new] = for_type(chunk.node_type).predict(new, vectors[is_new])
            yield chunk, vectors

    def _feature_vectors(self, nodes: RowArray) -> Floats:
        """Return what the model makes of these nodes' features alone."""
        if self._features is None or not len(nodes):
            return np.zeros((len(nodes), self._columns), np.float32)
        return main_vectors(self._from_features(self._features.of_rows(nodes)))

    def _from_features(self, features: Features) -> Floats:
        """Encode nodes as if they had no edge and no row. One with no features gets zeros."""
        count = len(features.has_any)
        # No direction starts at rows past the graph's, so these get no neighbours.
        nodes = self._graph.summary.nodes + np.arange(count, dtype=np.uint32)
        sample = Sample(self._propagator.sample(nodes, None, np.random.default_rng(0)), features)
        zeros = np.zeros((count, self._columns), np.float32)
        return (self._model.embed(sample, zeros, self._slots_of(features)).T * features.has_any).T

    def _published(self, chunk: ExportChunk, vectors: Floats) -> Iterator[Vectors]:
        """Yield a chunk's main vectors, with any predicted labels, and then each relation's."""
        classifier, labels = self._model.classifier, None
        if classifier and self._state.label_type in (None, chunk.node_type):
            logits = classifier(torch.from_numpy(vectors))
            labels = Ids.of(self._state.classes).take(logits.argmax(dim=1).numpy())
        yield published(self._export, chunk, main_vectors(vectors), labels)
        for number, counted in enumerate(self._trained.relations if vectors.ndim == 3 else ()):
            if chunk.node_type in (counted.relation.source, counted.relation.destination):
                yield published(self._export, chunk, vectors[:, number], relation=counted.name)

    def _slots_of(self, features: Features | None) -> Floats:
        return self._slots[features.slot_values] if features else self._slots[:0]

    def _load_weights(self) -> None:
        weights = Weights(self._model)
        rows, found = self._stored_rows(WEIGHTS, weights.ids)
        if not found.all():
            cause = f"it has no weight {weights.ids.at(int(found.argmin())).rpartition('#')[0]}"
            remedy = "Use the encoder that was trained."
            raise UserError(self._export.checkpoint.folder, cause, remedy)
        weights.load(rows)

    def _stored_rows(self, name: NodeType, ids: Ids) -> tuple[Floats, NDArray[np.bool_]]:
        """Return the checkpoint's row for each id, or zeros, and which of the ids it has."""
        values, found = np.zeros((len(ids), self._columns), np.float32), np.zeros(len(ids), bool)
        index = IdIndex(ids)
        for rows in self._export.parts_of([name]):
            places = index.positions_of(rows.ids)
            values[places[places != NO_ROW]] = rows.tables[EMBEDDING][places != NO_ROW]
            found[places[places != NO_ROW]] = True
        return values, found
