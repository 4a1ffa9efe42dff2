"""A gradient model as one torch module: from rows and features, through its encoder, to vectors."""

import contextlib
import importlib
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from shardwalk.arrays import Floats
from shardwalk.models.column_group import ColumnGroup
from shardwalk.models.gnn.architecture import Architecture
from shardwalk.models.gnn.blocks import Block
from shardwalk.models.gnn.dropout import DropoutRng
from shardwalk.models.gnn.encoders.base import Encoder, EncoderSpec
from shardwalk.models.gnn.features import Features
from shardwalk.models.gnn.operations import spmm
from shardwalk.models.gnn.sampling import Sample

_SLOT_DROPOUT = 0.5


@contextlib.contextmanager
def using_torch(threads: int) -> Iterator[None]:
    """Set torch's threads for a block, and then restore them and its random state.

    Both are global, and the program that calls `fit` may be using torch too.
    """
    threads_before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.set_num_threads(threads_before)


class EmbeddingModel(nn.Module):
    """The feature projections, the encoder and any classifier. Node rows are passed in."""

    def __init__(
        self, architecture: Architecture, spec: EncoderSpec, group: ColumnGroup | None = None
    ) -> None:
        super().__init__()
        self.spec, self.group = spec, group or ColumnGroup()
        dim, features = spec.config.embed_size, spec.graph.features
        widths = {name: len(one.means) for name, one in features.types.items()} if features else {}
        file, _, name = architecture.encoder.partition(":")
        encoders = importlib.import_module(f"shardwalk.models.gnn.encoders.{file}")
        with using_torch(spec.pool.threads):
            torch.default_generator.manual_seed(spec.config.seed)
            # The prefix keeps a type's name from clashing with a module's own attributes.
            self.dense = nn.ModuleDict(
                {f"of_{kind}": _projection(width, dim) for kind, width in widths.items() if width}
            )
            self.encoder: Encoder = getattr(encoders, name)(spec)
            self.classifier = nn.Linear(dim, spec.classes) if spec.classes else None

    def forward(
        self, sample: Sample, rows: Tensor, slot_rows: Tensor, dropout: DropoutRng | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the vectors and the encoder's inputs, or this worker's columns of them."""
        x = self.inputs(rows, slot_rows, sample.features, dropout)
        vectors, x = self.encoder.encode(x, sample, dropout, self.group)
        if sample.frozen is not None:
            own = self.group.to_columns(rows, sample.row_counts)[: len(vectors)]
            frozen = torch.from_numpy(sample.frozen[: len(vectors), None])
            if vectors.dim() == 3:
                own, frozen = own[:, None], frozen[:, None]
            vectors = torch.where(frozen, own, vectors)
        return vectors, x

    @torch.no_grad()
    def embed(self, sample: Sample, rows: Floats, slot_rows: Floats) -> Floats:
        """Return the vectors of the nodes that were asked about. In a group, rank 0 gets them."""
        self.eval()
        vectors, _ = self(sample, torch.from_numpy(rows), torch.from_numpy(slot_rows))
        places, size = sample.neighbourhood.places, self.group.size
        if size == 1:
            return vectors[places.astype(np.int64)].numpy()
        wanted = [places, *[places[:0]] * (size - 1)]
        return self.group.to_rows(vectors, wanted, self.spec.config.embed_size).numpy()

    def inputs(
        self, rows: Tensor, slot_rows: Tensor, features: Features | None, dropout: DropoutRng | None
    ) -> Tensor:
        """Add up each node's own row, its slot values' rows and its projected dense features."""
        if features is None:
            return rows
        # A labelled node's own row would only memorise its label, so its features replace it.
        shares = torch.from_numpy(~features.has_any if self.classifier else features.own_shares)
        # Training drops a node's own row at random, because infer has none for a new node.
        shares = shares[:, None]
        x = rows * (dropout.uniform(len(rows), 1, stream=0) < shares if dropout else shares)
        owners, members = features.owners, features.members
        counts = np.bincount(owners, minlength=len(rows)).astype(np.float32)
        weights = counts[owners] ** np.float32(-0.5)
        if dropout:
            kept = dropout.kept_pairs(owners, features.slot_values[members], _SLOT_DROPOUT)
            weights *= kept / np.float32(1 - _SLOT_DROPOUT)
        block = Block.of(len(rows), len(slot_rows), [(owners, members, weights)])
        x = x + spmm(slot_rows, block, self.spec.pool)
        for name, (places, values) in features.dense.items():
            projected = self.dense[f"of_{name}"](torch.from_numpy(values))
            x = x.index_add(0, torch.from_numpy(places), projected)
        return x


def _projection(width: int, dim: int) -> nn.Linear:
    """Make a linear map whose output starts about as long as a node's row."""
    linear = nn.Linear(width, dim, bias=False)
    nn.init.normal_(linear.weight, std=0.1 / math.sqrt(width))
    return linear
