"""Runs a trained network over a whole graph, for infer."""

import math
from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardwalk._native import NO_ROW
from shardwalk.arrays import Floats, RowArray
from shardwalk.config.schema import NodeType
from shardwalk.errors import UserError
from shardwalk.formats.embeddings import Vectors
from shardwalk.graph.client import GraphClient
from shardwalk.ids import IdIndex, Ids
from shardwalk.models.export import Export, ExportChunk, on_disk, runs_of
from shardwalk.models.gnn.cold_start import ColdStart, Known
from shardwalk.models.gnn.export import check_graph, notes_of, published, smoothed, tables_of
from shardwalk.models.gnn.features import FeatureReader, Features
from shardwalk.models.gnn.hyperparams import fan_outs_of, infer_step
from shardwalk.models.gnn.model import DecoupledEncoder, EncoderSpec, MakeEncoder
from shardwalk.models.gnn.normalisation import Normalisation
from shardwalk.models.gnn.passes import Passes, Sample, main_vectors
from shardwalk.models.gnn.propagators import FullPropagator
from shardwalk.models.gnn.sampling import Sampling, sampled_for
from shardwalk.models.gnn.storage import Values
from shardwalk.models.gnn.tables import EMBEDDING
from shardwalk.models.numbering import SLOTS, WEIGHTS
from shardwalk.parallel import chunks
from shardwalk.serving.ranking import unit_rows

_LOOSE_AT_ONCE = 1 << 14


def infer_with(make_encoder: MakeEncoder, export: Export) -> Iterator[Vectors]:
    with export.graph() as graph:
        check_graph(export, graph)
        inference = _Inference(make_encoder, export, graph)
        for piece, vectors in inference.everything():
            yield from inference.published(piece, vectors)


class _Inference:
    def __init__(self, make_encoder: MakeEncoder, export: Export, graph: GraphClient) -> None:
        self._export, self._graph, self._notes = export, graph, notes_of(export)
        self._trained, self._columns = (
            export.checkpoint.manifest.job.graph,
            export.config.embed_size,
        )
        self._passes = Passes(
            EncoderSpec(export.config, self._trained, self._notes.layers, len(self._notes.classes)),
            make_encoder,
            export.pool,
        )
        self._passes.network.eval()
        self._weights, found = self._stored(WEIGHTS, self._passes.weights.ids)
        if not found.all():
            cause = (
                "it has no weight "
                f"{self._passes.weights.ids.at(int(found.argmin())).rpartition('#')[0]}"
            )
            raise UserError(export.checkpoint.folder, cause, "Use the encoder that was trained.")
        self._slots, known = self._stored(SLOTS, graph.slot_values())
        self._features = (
            FeatureReader(graph, self._trained.features, known) if self._trained.features else None
        )
        self._normalisation = Normalisation.of(graph)
        self._propagator = sampled_for(
            self._passes,
            graph,
            self._normalisation,
            fan_outs_of(export.config),
            export.pool,
            careful=True,
        )

    def everything(self) -> Iterator[tuple[ExportChunk, Floats]]:
        encoder, features = self._passes.network.encoder, self._graph.summary.features
        if isinstance(encoder, DecoupledEncoder) and self._notes.layers:
            linked = self._smoothed(encoder)
        else:
            linked = self._sampled()
        has_loose = features and any(one.loose for one in features.types.values())
        # With layers and no features, the model's own answer for a new node has all there is.
        can_add = (self._features or not self._notes.layers) and not self._notes.classes
        if can_add and (self._export.has_changed or has_loose):
            return self._with_cold_start(linked)
        return chain(linked, self._loose())

    def _with_cold_start(
        self, linked: Iterator[tuple[ExportChunk, Floats]]
    ) -> Iterator[tuple[ExportChunk, Floats]]:
        graph, first = self._graph, next(linked)
        shape, nodes = first[1].shape[1:], graph.summary.nodes
        known = Known(
            on_disk(nodes, math.prod(shape)),
            on_disk(nodes, self._columns),
            np.zeros(nodes, bool),
            np.reciprocal(self._normalisation.factors),
        )
        for piece, vectors in chain([first], linked):
            at = slice(piece.rows.start, piece.rows.stop)
            known.vectors[at], known.is_new[at] = vectors.reshape(len(vectors), -1), piece.is_new
            known.units[at] = unit_rows(main_vectors(vectors))
        for_type = cache(lambda name: ColdStart(graph, known, name, self._described))
        for piece in self._export.pieces(graph, tables_of(self._export)):
            vectors = known.vectors[piece.rows.start : piece.rows.stop].reshape(-1, *shape).copy()
            if piece.is_new.any():
                new = (piece.rows.start + np.flatnonzero(piece.is_new)).astype(np.uint32)
                vectors[piece.is_new] = for_type(piece.node_type).for_linked(
                    new, vectors[piece.is_new]
                )
            yield piece, vectors
        for piece, vectors in self._loose():
            yield piece, for_type(piece.node_type).for_loose(main_vectors(vectors), vectors)

    def _loose(self) -> Iterator[tuple[ExportChunk, Floats]]:
        """The nodes that have features and no edge."""
        if self._features is None or self._graph.summary.features is None:
            return
        for name in map(NodeType, self._graph.summary.features.types):
            ids = self._graph.loose_ids(name)
            for span in chunks(0, len(ids), _LOOSE_AT_ONCE):
                zeros = np.zeros((len(span), self._columns), np.float32)
                tables = dict.fromkeys(tables_of(self._export), zeros)
                is_new = np.ones(len(span), bool)
                piece = ExportChunk(name, span, ids.slice(span.start, span.stop), tables, is_new)
                yield piece, self._from_features(self._features.of_loose(name, span))

    def _described(self, nodes: RowArray) -> Floats:
        if self._features is None or not len(nodes):
            return np.zeros((len(nodes), self._columns), np.float32)
        return main_vectors(self._from_features(self._features.of_rows(nodes)))

    def _from_features(self, features: Features) -> Floats:
        """Zeros for a node that has none."""
        count = len(features.has_any)
        # No direction starts at rows past the graph's, so these get no neighbours.
        nodes = self._graph.summary.nodes + np.arange(count, dtype=np.uint32)
        around = self._propagator.around(nodes, self._notes.layers, None, np.random.default_rng(0))
        zeros = np.zeros((count, self._columns), np.float32)
        return (self._vectors(Sample(around, features), zeros).T * features.has_any).T

    def published(self, piece: ExportChunk, vectors: Floats) -> Iterator[Vectors]:
        classifier, labels = self._passes.network.classifier, None
        if classifier and self._notes.label_type in (None, piece.node_type):
            odds = self._using(lambda: classifier(torch.from_numpy(vectors)))
            labels = Ids.of(self._notes.classes).take(odds.argmax(dim=1).numpy())
        yield published(self._export, piece, main_vectors(vectors), labels)
        for number, counted in enumerate(self._trained.relations if vectors.ndim == 3 else ()):
            if piece.node_type in (counted.relation.source, counted.relation.destination):
                yield published(self._export, piece, vectors[:, number], relation=counted.name)

    def _smoothed(self, encoder: DecoupledEncoder) -> Iterator[tuple[ExportChunk, Floats]]:
        gates: list[torch.Tensor] = []
        everything = FullPropagator(self._graph, self._normalisation, streams=True)
        hops = everything.around(
            np.empty(0, np.uint32), self._notes.layers, None, np.random.default_rng(0)
        ).hops

        def before(piece: ExportChunk) -> Floats:
            nodes = np.arange(piece.rows.start, piece.rows.stop, dtype=np.uint32)
            features = self._features.of_rows(nodes) if self._features else None
            rows, slots = (
                torch.from_numpy(piece.tables[EMBEDDING].copy()),
                torch.from_numpy(self._slots_of(features)),
            )
            h, gate = self._using(
                lambda: encoder.before(
                    self._passes.network.inputs(rows, slots, features, None), None
                )
            )
            gates.extend([] if gate is None else [gate])
            return h.numpy()

        def smooth(values: Floats) -> Floats:
            gate = torch.cat(gates) if gates else None
            return encoder.smooth(
                torch.from_numpy(values), gate, hops, self._notes.keeps_own, self._export.pool
            ).numpy()

        return smoothed(self._export, self._graph, before, smooth)

    def _sampled(self) -> Iterator[tuple[ExportChunk, Floats]]:
        graph, layers, fan_outs = self._graph, self._notes.layers, fan_outs_of(self._export.config)
        tables, is_new = self._export.placed(graph, tables_of(self._export))
        sampling = Sampling(self._propagator, self._features)
        step = infer_step(fan_outs, layers)

        def encode(nodes: RowArray) -> Floats:
            sample = sampling.around(nodes, self._notes, None, np.random.default_rng(int(nodes[0])))
            return self._vectors(sample, np.take(tables[EMBEDDING], sample.around.rows, axis=0))

        for node_type, run, ids in runs_of(graph, self._columns):
            at = slice(run.start, run.stop)
            vectors = np.concatenate(
                [
                    encode(np.arange(span.start, span.stop, dtype=np.uint32))
                    for span in chunks(run.start, run.stop, step)
                ]
            )
            yield (
                ExportChunk(
                    node_type,
                    run,
                    ids,
                    {name: table[at] for name, table in tables.items()},
                    is_new[at],
                ),
                vectors,
            )

    def _vectors(self, sample: Sample, rows: Floats) -> Floats:
        return self._passes.vectors(
            sample, Values(rows, self._slots_of(sample.features), self._weights)
        )

    def _slots_of(self, features: Features | None) -> Floats:
        return self._slots[features.slot_values] if features else self._slots[:0]

    def _using(self, work: Callable[[], Any]) -> Any:
        with torch.no_grad():
            return self._passes.weights.using(torch.from_numpy(self._weights), work)

    def _stored(self, name: NodeType, ids: Ids) -> tuple[Floats, NDArray[np.bool_]]:
        values, found, index = (
            np.zeros((len(ids), self._columns), np.float32),
            np.zeros(len(ids), bool),
            IdIndex(ids),
        )
        for rows in self._export.parts_of([name]):
            places = index.positions_of(rows.ids)
            values[places[places != NO_ROW]] = rows.tables[EMBEDDING][places != NO_ROW]
            found[places[places != NO_ROW]] = True
        return values, found
