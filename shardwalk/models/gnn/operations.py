"""The native kernels as torch operations."""

from typing import Any

import numpy as np
import torch

from shardwalk import _native
from shardwalk.arrays import Floats, RowArray
from shardwalk.machine import instruction_set
from shardwalk.models.gnn.positives import PairBatch
from shardwalk.models.gnn.propagators import Block, Sparse
from shardwalk.parallel import Pool


def _array(tensor: torch.Tensor) -> Floats:
    return tensor.detach().contiguous().numpy()


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: torch.Tensor, hop: Block, pool: Pool) -> torch.Tensor:
        context.hop, context.pool = hop, pool
        return torch.from_numpy(hop.matrix.times(dense := _array(rows), dense[:0], pool))

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        dense = _array(gradient)
        return (
            torch.from_numpy(context.hop.transposed.times(dense, dense[:0], context.pool)),
            None,
            None,
        )


def spread(rows: torch.Tensor, hop: Block, pool: Pool) -> torch.Tensor:
    return _Spread.apply(rows, hop, pool)  # type: ignore[no-untyped-call]


class _SumOverHops(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: torch.Tensor, hops: list[Block], pool: Pool) -> torch.Tensor:
        context.hops, context.pool = hops, pool
        total = own = _array(rows)
        for hop in reversed(hops):
            total = hop.matrix.times(total, own[: hop.matrix.rows], pool)
        return torch.from_numpy(total)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        reached = [_array(gradient)]
        if all(hop is context.hops[0] for hop in context.hops):
            # Powers of one matrix commute, so the sum nests as it does going forwards.
            total = reached[0]
            for hop in context.hops:
                total = hop.transposed.times(total, reached[0], context.pool)
            return torch.from_numpy(total), None, None
        for hop in context.hops:
            reached.append(hop.transposed.times(reached[-1], reached[0][:0], context.pool))
        for inner in reached[:-1]:
            reached[-1][: len(inner)] += inner
        return torch.from_numpy(reached[-1]), None, None


def sum_over_hops(rows: torch.Tensor, hops: list[Block], pool: Pool) -> torch.Tensor:
    """x + A₁x + A₁A₂x + …, for the innermost nodes."""
    return _SumOverHops.apply(rows, hops, pool) if hops else rows  # type: ignore[no-untyped-call]


class _CosineSoftmax(torch.autograd.Function):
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
        context.saved = (
            units,
            lengths,
            torch.from_numpy(Sparse(collect).times(by_place, by_place[:0], pool)),
        )
        return torch.tensor(loss / batch.pairs)

    @staticmethod
    def backward(context: Any, outer: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        units, lengths, gradient = context.saved
        along = torch.linalg.vecdot(gradient, units).unsqueeze(1)
        return (
            gradient.addcmul_(units, along, value=-1).mul_(outer / lengths),
            None,
            None,
            None,
            None,
        )


def cosine_softmax(
    vectors: torch.Tensor, places: RowArray, batch: PairBatch, temperature: float, pool: Pool
) -> torch.Tensor:
    """The mean loss of picking each pair's target out of its type, as the negatives sample it."""
    return _CosineSoftmax.apply(vectors, places, batch, temperature, pool)  # type: ignore[no-untyped-call]


def bpr(
    vectors: torch.Tensor, rows: torch.Tensor, places: RowArray, batch: PairBatch, penalty: float
) -> torch.Tensor:
    """LightGCN's loss. A group's negatives are dealt out evenly among its pairs."""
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
