"""Runs a trained network over a whole graph, for infer."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from graph_server.client import Graph
from shardwalk_core._native import NO_ROW
from shardwalk_core.arrays import Floats, RowArray
from shardwalk_core.embeddings import Vectors
from shardwalk_core.errors import UserError
from shardwalk_core.ids import IdIndex, Ids
from shardwalk_core.parallel import spans
from shardwalk_core.ranking import unit_rows
from shardwalk_core.schema import NodeType
from trainer.export import Export, Piece, on_disk, runs_of
from trainer.fold_in import neighbour_means
from trainer.gradient.export import check_graph, notes_of, published, smoothed, tables_of
from trainer.gradient.features import FeatureReader, Features
from trainer.gradient.holding import Values
from trainer.gradient.network import MakeEncoder, Shape, Smoother
from trainer.gradient.normalisation import Normalisation
from trainer.gradient.passes import Passes, Sample, main_vectors
from trainer.gradient.propagators import FullPropagator
from trainer.gradient.recipe import fan_outs_of, infer_step
from trainer.gradient.sampling import Sampling, sampled_for
from trainer.gradient.tables import EMBEDDING
from trainer.numbering import SLOTS, WEIGHTS

_LOOSE_AT_ONCE = 1 << 14
# A new node's features count for as much as this many of its edges.
_FEATURES_AS_EDGES = 3.0


def infer_with(make_encoder: MakeEncoder, export: Export) -> Iterator[Vectors]:
    with export.graph() as graph:
        check_graph(export, graph)
        inference = _Inference(make_encoder, export, graph)
        for piece, vectors in inference.linked():
            yield from inference.published(piece, inference.steadied(piece, vectors))
        for piece, vectors in inference.loose():
            yield from inference.published(piece, vectors)


class _Inference:
    def __init__(self, make_encoder: MakeEncoder, export: Export, graph: Graph) -> None:
        self._export, self._graph, self._notes = export, graph, notes_of(export)
        self._trained, self._columns = (
            export.checkpoint.manifest.job.graph,
            export.config.embed_size,
        )
        self._passes = Passes(
            Shape(export.config, self._trained, self._notes.layers, len(self._notes.classes)),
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

    def linked(self) -> Iterator[tuple[Piece, Floats]]:
        encoder = self._passes.network.encoder
        return (
            self._smoothed(encoder)
            if isinstance(encoder, Smoother) and self._notes.layers
            else self._sampled()
        )

    def steadied(self, piece: Piece, vectors: Floats) -> Floats:
        """A few edges say less than they seem to, so a new node also leans on its features."""
        new = np.flatnonzero(piece.is_new)
        if self._features is None or self._passes.network.classifier:
            return vectors
        for span in spans(0, len(new), _LOOSE_AT_ONCE):
            at = new[span.start : span.stop]
            rows = (piece.rows.start + at).astype(np.uint32)
            alone = self._from_features(self._features.of_rows(rows))
            linked = (_units(vectors[at]).T * self._features.degrees[rows]).T
            lengths = np.linalg.norm(vectors[at], axis=-1, keepdims=True)
            vectors[at] = lengths * _units(linked + _FEATURES_AS_EDGES * _units(alone))
        return vectors

    def loose(self) -> Iterator[tuple[Piece, Floats]]:
        """The nodes that have features and no edge."""
        if self._features is None or self._graph.summary.features is None:
            return
        for name in map(NodeType, self._graph.summary.features.types):
            ids = self._graph.loose_ids(name)
            for span in spans(0, len(ids), _LOOSE_AT_ONCE):
                zeros = np.zeros((len(span), self._columns), np.float32)
                tables = dict.fromkeys(tables_of(self._export), zeros)
                is_new = np.ones(len(span), bool)
                piece = Piece(name, span, ids.slice(span.start, span.stop), tables, is_new)
                yield piece, self._from_features(self._features.of_loose(name, span))

    def _from_features(self, features: Features) -> Floats:
        """Zeros for a node that has none."""
        count = len(features.has_any)
        # No direction starts at rows past the graph's, so these get no neighbours.
        nodes = self._graph.summary.nodes + np.arange(count, dtype=np.uint32)
        around = self._propagator.around(nodes, self._notes.layers, None, np.random.default_rng(0))
        zeros = np.zeros((count, self._columns), np.float32)
        return (self._vectors(Sample(around, features), zeros).T * features.has_any).T

    def published(self, piece: Piece, vectors: Floats) -> Iterator[Vectors]:
        config, classifier, labels = self._export.config, self._passes.network.classifier, None
        if classifier and config.label_type in (None, piece.node_type):
            odds = self._using(lambda: classifier(torch.from_numpy(vectors)))
            labels = Ids.of(self._notes.classes).take(odds.argmax(dim=1).numpy())
        yield published(self._export, piece, main_vectors(vectors), labels)
        for number, counted in enumerate(self._trained.relations if vectors.ndim == 3 else ()):
            if piece.node_type in (counted.relation.source, counted.relation.destination):
                yield published(self._export, piece, vectors[:, number], relation=counted.name)

    def _smoothed(self, encoder: Smoother) -> Iterator[tuple[Piece, Floats]]:
        gates: list[torch.Tensor] = []
        everything = FullPropagator(self._graph, self._normalisation, streams=True)
        hops = everything.around(
            np.empty(0, np.uint32), self._notes.layers, None, np.random.default_rng(0)
        ).hops

        def before(piece: Piece) -> Floats:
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

    def _sampled(self) -> Iterator[tuple[Piece, Floats]]:
        graph, layers, fan_outs = self._graph, self._notes.layers, fan_outs_of(self._export.config)
        tables, is_new = self._export.placed(graph, tables_of(self._export))
        sampling = Sampling(self._propagator, self._features)
        step = infer_step(fan_outs, layers)

        def encode(nodes: RowArray) -> Floats:
            sample = sampling.around(nodes, self._notes, None, np.random.default_rng(int(nodes[0])))
            return self._vectors(sample, np.take(tables[EMBEDDING], sample.around.rows, axis=0))

        if not layers and is_new.any():
            self._fold_in(tables[EMBEDDING], is_new, encode)
        for node_type, run, ids in runs_of(graph, self._columns):
            at = slice(run.start, run.stop)
            vectors = np.concatenate(
                [
                    encode(np.arange(span.start, span.stop, dtype=np.uint32))
                    for span in spans(run.start, run.stop, step)
                ]
            )
            yield (
                Piece(
                    node_type,
                    run,
                    ids,
                    {name: table[at] for name, table in tables.items()},
                    is_new[at],
                ),
                vectors,
            )

    def _fold_in(
        self, rows: Floats, is_new: NDArray[np.bool_], encode: Callable[[RowArray], Floats]
    ) -> None:
        """With no layers, a new node gets a row that points where its neighbours' vectors do."""
        vectors = on_disk(*rows.shape)
        for span in spans(0, len(rows), _LOOSE_AT_ONCE):
            vectors[span.start : span.stop] = unit_rows(
                encode(np.arange(span.start, span.stop, dtype=np.uint32))
            )
        for of_type in self._graph.summary.types:
            of_it = np.arange(of_type.first, of_type.rows.stop, dtype=np.uint32)
            nodes, old = of_it[is_new[of_it]], of_it[~is_new[of_it]][:_LOOSE_AT_ONCE]
            if len(nodes) and len(old):
                means, _ = neighbour_means(self._graph, vectors, is_new, of_type.name, nodes)
                rows[nodes] = unit_rows(means) * np.linalg.norm(rows[old], axis=1).mean()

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


def _units(vectors: Floats) -> Floats:
    return unit_rows(vectors.reshape(-1, vectors.shape[-1])).reshape(vectors.shape)
