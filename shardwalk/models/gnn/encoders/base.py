"""The two kinds of encoder: layered networks, and those that propagate by one fixed matrix."""

from dataclasses import dataclass

from torch import Tensor, nn

from shardwalk.config.settings import Config
from shardwalk.formats.summary import GraphSummary
from shardwalk.models.column_group import ColumnGroup
from shardwalk.models.gnn.blocks import Block
from shardwalk.models.gnn.dropout import DropoutRng
from shardwalk.models.gnn.sampling import Sample
from shardwalk.parallel import Pool


@dataclass(frozen=True)
class EncoderSpec:
    """What an encoder is built for."""

    config: Config
    graph: GraphSummary
    layers: int
    pool: Pool
    keeps_own: bool = True
    """Whether LightGCN's mean takes in a node's own row."""
    classes: int = 0
    """How many classes it learns from labels. With 0, it learns links."""


class Encoder(nn.Module):
    """Turns a neighbourhood's inputs into vectors. A subclass defines `forward(x, layers)`."""

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__()

    def encode(
        self, x: Tensor, sample: Sample, dropout: DropoutRng | None, group: ColumnGroup
    ) -> tuple[Tensor, Tensor]:
        """Return the innermost nodes' vectors, and the inputs that BPR's penalty applies to."""
        return self(x, sample.neighbourhood.layers[::-1]), x


class DecoupledEncoder(Encoder):
    """An encoder that transforms each row alone, and then propagates each column alone.

    So workers can split the rows for the first stage, and the columns for the second.
    """

    def transform(self, x: Tensor, dropout: DropoutRng | None) -> tuple[Tensor, Tensor | None]:
        """Return the transformed rows, and each node's attention weight if the model has those."""
        return x, None

    def propagate(self, h: Tensor, attention: Tensor | None, blocks: list[Block]) -> Tensor:
        """Return the innermost nodes' vectors. `h` may be any slice of the columns."""
        raise NotImplementedError

    def encode(
        self, x: Tensor, sample: Sample, dropout: DropoutRng | None, group: ColumnGroup
    ) -> tuple[Tensor, Tensor]:
        h, attention = self.transform(x, dropout)
        h = group.to_columns(h, sample.row_counts)
        if attention is not None:
            attention = group.to_columns(attention.expand(-1, group.size), sample.row_counts)
        return self.propagate(h, attention, sample.neighbourhood.blocks), h
