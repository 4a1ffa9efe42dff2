"""The three losses of the gradient models: a sampled softmax, BPR, and cross-entropy on labels."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from shardwalk.arrays import Floats, RowArray
from shardwalk.models.gnn import operations
from shardwalk.models.gnn.labels import LabelBatch
from shardwalk.models.gnn.model import EmbeddingModel
from shardwalk.models.gnn.positives import PairBatch

BPR_PENALTY = 1e-4
Batch = PairBatch | LabelBatch
Array = TypeVar("Array", Tensor, Floats)


@dataclass(frozen=True)
class Outputs:
    """What a forward pass gave."""

    vectors: Tensor
    inputs: Tensor
    places: RowArray
    """The row of `vectors` and `inputs` for each of the batch's nodes."""


def main_vectors(vectors: Array) -> Array:
    """Average a node's vectors, where an encoder gives it one for each relation."""
    return vectors.mean(1) if vectors.ndim == 3 else vectors


def batch_loss(model: EmbeddingModel, outputs: Outputs, whole: Batch, temperature: float) -> Tensor:
    """Return the batch's mean loss. Workers that split the columns each return a part of it."""
    batch, uses_bpr = whole, model.spec.config.loss == "bpr"
    if model.group.size > 1:
        outputs, batch = _own_part(model, outputs, whole, with_inputs=uses_bpr)
        if not batch.pairs:
            # This zero keeps the exchange in the graph, so that this worker joins in its backward.
            return outputs.vectors.sum()
    if isinstance(batch, LabelBatch):
        return _cross_entropy(model, outputs, batch) * (batch.pairs / whole.pairs)
    if not uses_bpr:
        return _softmax(model, outputs, batch, temperature) * (batch.pairs / whole.pairs)
    assert isinstance(whole, PairBatch)
    # Every group has as many triples, however many pairs it has.
    share = len(batch.group_pairs) / len(whole.group_pairs)
    vectors = main_vectors(outputs.vectors)
    return operations.bpr(vectors, outputs.inputs, outputs.places, batch, BPR_PENALTY) * share


def _cross_entropy(model: EmbeddingModel, outputs: Outputs, batch: LabelBatch) -> Tensor:
    assert model.classifier is not None
    logits = model.classifier(outputs.vectors[outputs.places.astype(np.int64)])
    classes = torch.from_numpy(batch.classes.astype(np.int64))
    return torch.nn.functional.cross_entropy(logits, classes)


def _softmax(
    model: EmbeddingModel, outputs: Outputs, batch: PairBatch, temperature: float
) -> Tensor:
    vectors, places = outputs.vectors, outputs.places
    if vectors.dim() == 3 and batch.relations:
        # Each group of edges is scored with the vectors for its own relation.
        sizes = 2 * np.array(batch.group_pairs) + batch.negatives
        relations = np.repeat(np.array(batch.relations, np.uint32), sizes)
        vectors, places = vectors.flatten(0, 1), places * np.uint32(vectors.shape[1]) + relations
    pool = model.spec.pool
    return operations.cosine_softmax(main_vectors(vectors), places, batch, temperature, pool)


def _own_part(
    model: EmbeddingModel, outputs: Outputs, whole: Batch, with_inputs: bool
) -> tuple[Outputs, Batch]:
    """Exchange this worker's columns of all the vectors for whole vectors of its part."""
    group, vectors = model.group, outputs.vectors
    parts = [whole.part(rank, group.size) for rank in range(group.size)]
    wanted = [np.unique(part.nodes) for part in parts]
    batch, own = parts[group.rank], wanted[group.rank]
    if with_inputs:
        # Both travel in one exchange, so that every worker's backward pass makes the same calls.
        wanted = [np.concatenate([rows, rows + len(vectors)]) for rows in wanted]
        vectors = torch.cat([vectors, outputs.inputs])
    rows = group.to_rows(vectors, wanted, model.spec.config.embed_size)
    places = np.searchsorted(own, batch.nodes).astype(np.uint32)
    return Outputs(rows[: len(own)], rows[len(own) :], places), batch
