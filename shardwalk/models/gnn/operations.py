"""Wraps the native kernels as torch operations, with their gradients."""

from typing import Any

import numpy as np
import torch

from shardwalk import _native
from shardwalk.arrays import Floats, RowArray
from shardwalk.machine import instruction_set
from shardwalk.models.gnn.blocks import Block, Sparse
from shardwalk.models.gnn.positives import PairBatch
from shardwalk.parallel import Pool


def _array(tensor: torch.Tensor) -> Floats:
    return tensor.detach().contiguous().numpy()


class _Spmm(torch.autograd.Function):
    """A sparse product, whose backward pass is the product with the transpose."""

    @staticmethod
    def forward(context: Any, rows: torch.Tensor, block: Block, pool: Pool) -> torch.Tensor:
        context.block, context.pool = block, pool
        return torch.from_numpy(block.matrix.times(dense := _array(rows), dense[:0], pool))

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        dense = _array(gradient)
        product = context.block.transposed.times(dense, dense[:0], context.pool)
        return torch.from_numpy(product), None, None


def spmm(rows: torch.Tensor, block: Block, pool: Pool) -> torch.Tensor:
    """Multiply dense rows by a block's sparse matrix."""
    return _Spmm.apply(rows, block, pool)  # type: ignore[no-untyped-call]


class _SumOverLayers(torch.autograd.Function):
    """LightGCN's sum in Horner's form, so that no layer's output has to be kept."""

    @staticmethod
    def forward(context: Any, rows: torch.Tensor, blocks: list[Block], pool: Pool) -> torch.Tensor:
        context.blocks, context.pool = blocks, pool
        total = own = _array(rows)
        for block in reversed(blocks):
            total = block.matrix.times(total, own[: block.matrix.rows], pool)
        return torch.from_numpy(total)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        reached = [_array(gradient)]
        if all(block is context.blocks[0] for block in context.blocks):
            # Powers of one matrix commute, so the sum nests as it does going forwards.
            total = reached[0]
            for block in context.blocks:
                total = block.transposed.times(total, reached[0], context.pool)
            return torch.from_numpy(total), None, None
        for block in context.blocks:
            reached.append(block.transposed.times(reached[-1], reached[0][:0], context.pool))
        for inner in reached[:-1]:
            reached[-1][: len(inner)] += inner
        return torch.from_numpy(reached[-1]), None, None


def sum_over_layers(rows: torch.Tensor, blocks: list[Block], pool: Pool) -> torch.Tensor:
    """Return x + A₁x + A₁A₂x + … for the innermost nodes, where Aᵢ is block i."""
    return _SumOverLayers.apply(rows, blocks, pool) if blocks else rows  # type: ignore[no-untyped-call]


class _CosineSoftmax(torch.autograd.Function):
    """The sampled softmax. The native kernel gives the gradients along with the loss."""

    @staticmethod
    def forward(
        context: Any,
        vectors: torch.Tensor,
        places: RowArray,
        batch: PairBatch,
        temperature: float,
        pool: Pool,
    ) -> torch.Tensor:
        lengths = torch.linalg.vector_norm(vectors, dim=1, keepdim=True).clamp_min_(1e-12)
        units = vectors / lengths
        by_place, kernels = torch.empty(len(places), vectors.shape[1]).numpy(), instruction_set()

        def score(group: tuple[slice, slice, slice]) -> float:
            gradients = by_place[group[0].start : group[2].stop]
            sources, targets, negatives = (places[part] for part in group)
            return _native.softmax_loss(
                units.numpy(), sources, targets, negatives, temperature, gradients, kernels
            )

        loss = sum(pool.stream(score, batch.groups()))
        each = np.arange(len(places), dtype=np.uint32)
        mean = np.full(len(places), 1 / batch.pairs, np.float32)
        collect = _native.SparseMatrix(len(vectors), len(places), places, each, mean)
        by_row = Sparse(collect).times(by_place, by_place[:0], pool)
        context.saved = units, lengths, torch.from_numpy(by_row)
        return torch.tensor(loss / batch.pairs)

    @staticmethod
    def backward(context: Any, outer: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        units, lengths, gradient = context.saved
        along = torch.linalg.vecdot(gradient, units).unsqueeze(1)
        gradient.addcmul_(units, along, value=-1).mul_(outer / lengths)
        return gradient, None, None, None, None


def cosine_softmax(
    vectors: torch.Tensor, places: RowArray, batch: PairBatch, temperature: float, pool: Pool
) -> torch.Tensor:
    """Return the mean loss of picking each pair's target from among its group's negatives."""
    return _CosineSoftmax.apply(vectors, places, batch, temperature, pool)  # type: ignore[no-untyped-call]


def bpr(
    vectors: torch.Tensor, rows: torch.Tensor, places: RowArray, batch: PairBatch, penalty: float
) -> torch.Tensor:
    """Return the mean BPR loss. A group's negatives are dealt out evenly among its pairs."""
    triples = [
        np.stack(
            [
                np.resize(places[part], max(batch.negatives, group[0].stop - group[0].start))
                for part in group
            ]
        )
        for group in batch.groups()
    ]
    nodes = torch.from_numpy(np.concatenate(triples, axis=1).astype(np.int64))
    sources, targets, negatives = vectors[nodes]
    margins = torch.linalg.vecdot(sources, negatives - targets)
    lengths = rows[nodes].square().sum() / (2 * nodes.shape[1])
    return torch.nn.functional.softplus(margins).mean() + penalty * lengths
