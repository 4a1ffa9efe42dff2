"""A gradient model as one torch module: from rows and features, through its encoder, to vectors."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardwalk.config.settings import Config
from shardwalk.formats.summary import GraphSummary
from shardwalk.models.gnn import operations
from shardwalk.models.gnn.dropout import DropoutRng
from shardwalk.models.gnn.features import Features
from shardwalk.models.gnn.propagators import Block
from shardwalk.parallel import Pool

_SLOT_DROPOUT = 0.5


@dataclass(frozen=True)
class EncoderSpec:
    """What an encoder is built for."""

    config: Config
    graph: GraphSummary
    layers: int
    classes: int = 0
    """That it learns to tell from labels. With 0, it learns links."""


class DecoupledEncoder(nn.Module):
    """An encoder that works row by row first, and then column by column with a fixed matrix."""

    def before(self, x: Tensor, noise: DropoutRng | None) -> tuple[Tensor, Tensor | None]:
        """Also gives a weight for each node, if neighbours are to attend to it."""
        return x, None

    def smooth(
        self, h: Tensor, gate: Tensor | None, hops: list[Block], keeps_own: bool, pool: Pool
    ) -> Tensor:
        return h


MakeEncoder = Callable[[EncoderSpec], nn.Module]


class EmbeddingModel(nn.Module):
    def __init__(self, shape: EncoderSpec, make_encoder: MakeEncoder, pool: Pool) -> None:
        super().__init__()
        dim, features = shape.config.embed_size, shape.graph.features
        widths = {
            name: len(one.means) for name, one in (features.types if features else {}).items()
        }
        # A type may have the name of one of a module's own attributes.
        self.dense = nn.ModuleDict(
            {f"of_{name}": _projection(width, dim) for name, width in widths.items() if width}
        )
        self.encoder = make_encoder(shape)
        self.classifier = nn.Linear(dim, shape.classes) if shape.classes else None
        self._pool = pool

    def forward(self, work: Callable[[], Any]) -> Any:
        """torch lends a module other weights for just one call. This lets that call do anything."""
        return work()

    def inputs(
        self, rows: Tensor, slot_rows: Tensor, features: Features | None, noise: DropoutRng | None
    ) -> Tensor:
        """Each node's own row, and what its features add."""
        if features is None:
            return rows
        # A labelled node's own row would only learn its label.
        shares = torch.from_numpy(~features.has_any if self.classifier else features.own_shares)[
            :, None
        ]
        # Training often goes without a node's own row, as infer must for a new node.
        x = rows * (noise.lots(len(rows), 1, 0) < shares if noise else shares)
        owners, members = features.owners, features.members
        weights = np.bincount(owners, minlength=len(rows)).astype(np.float32)[owners] ** np.float32(
            -0.5
        )
        if noise:
            weights *= noise.kept_pairs(
                owners, features.slot_values[members], _SLOT_DROPOUT
            ) / np.float32(1 - _SLOT_DROPOUT)
        x = x + operations.spread(
            slot_rows, Block.of(len(rows), len(slot_rows), [(owners, members, weights)]), self._pool
        )
        for name, (places, values) in features.dense.items():
            x = x.index_add(
                0, torch.from_numpy(places), self.dense[f"of_{name}"](torch.from_numpy(values))
            )
        return x


def _projection(width: int, dim: int) -> nn.Linear:
    """Its output starts about as long as a row."""
    linear = nn.Linear(width, dim, bias=False)
    nn.init.normal_(linear.weight, std=0.1 / math.sqrt(width))
    return linear
