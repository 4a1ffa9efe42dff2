"""LightGCN: a node's vector is the mean of its own row and of each round of its neighbours'."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from shardwalk_core.checkpoint import Checkpoint
from shardwalk_core.embeddings import Vectors
from shardwalk_core.parallel import Pool
from trainer.gradient.exact import layer_means
from trainer.gradient.propagators import Hop
from trainer.gradient.schedule import Notes
from trainer.gradient.tables import EMBEDDING
from trainer.gradient.validation import with_length_power
from trainer.step import Bench, GraphOpener, Model, Step
from trainer.warm.heir import frozen_in

if TYPE_CHECKING:
    import torch


def encode(rows: "torch.Tensor", hops: list[Hop], pool: Pool) -> "torch.Tensor":
    from trainer.gradient.operations import sum_over_hops

    return sum_over_hops(rows, hops, pool) / (len(hops) + 1)


def make_step(bench: Bench) -> Step:
    from trainer.gradient.step import GradientStep

    return GradientStep(bench, encode)


def export(checkpoint: Checkpoint, open_graph: GraphOpener, _: Pool) -> Iterator[Vectors]:
    notes = Notes.decode(checkpoint.manifest.position.notes)
    with open_graph() as graph:
        for rows, vectors in layer_means(checkpoint, graph, notes.layers):
            values = with_length_power(vectors, notes.length_power)
            frozen = frozen_in(checkpoint.manifest, rows)
            values[frozen] = rows.tables[EMBEDDING][frozen]
            yield Vectors(rows.part.node_type, rows.ids, values)


MODEL = Model(make_step, export, needs_torch=True)
