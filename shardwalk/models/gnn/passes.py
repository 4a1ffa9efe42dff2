"""One step's arithmetic: from its rows to vectors, to a loss, and back to gradients."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardwalk.arrays import Floats, RowArray
from shardwalk.config.settings import Config
from shardwalk.models.base import Diverged
from shardwalk.models.gnn import operations
from shardwalk.models.gnn.column_group import ColumnGroup
from shardwalk.models.gnn.dropout import DropoutRng
from shardwalk.models.gnn.features import Features
from shardwalk.models.gnn.labelled import LabelBatch
from shardwalk.models.gnn.model import DecoupledEncoder, EmbeddingModel, EncoderSpec, MakeEncoder
from shardwalk.models.gnn.positives import PairBatch
from shardwalk.models.gnn.propagators import Neighbourhood
from shardwalk.models.gnn.storage import Values
from shardwalk.models.gnn.weights import Weights
from shardwalk.parallel import Pool

BPR_PENALTY = 1e-4
# A few labels are soon learnt by heart, unless the weights are kept small.
_LABEL_DECAY = 2e-3


@dataclass(frozen=True)
class Sample:
    """All that the vectors of some nodes depend on, but for the rows themselves."""

    around: Neighbourhood
    features: Features | None = None
    keeps_own: bool = True
    frozen: NDArray[np.bool_] | None = None
    """For each of the rows. A frozen node's vector is its row."""

    @property
    def slot_values(self) -> RowArray:
        return self.features.slot_values if self.features else self.around.rows[:0]


class Passes:
    def __init__(
        self,
        shape: EncoderSpec,
        make_encoder: MakeEncoder,
        pool: Pool,
        team: ColumnGroup | None = None,
    ) -> None:
        self._config: Config = shape.config
        self._pool, self._team = pool, team or ColumnGroup(None)
        self.runs: list[range] = []
        """In a team, each member's nodes."""
        torch.set_num_threads(pool.threads)
        with torch.random.fork_rng():
            torch.manual_seed(shape.config.seed)
            self.network = EmbeddingModel(shape, make_encoder, pool)
        self.weights = Weights(self.network, shape.config.embed_size)

    def vectors(self, sample: Sample, values: Values) -> Floats:
        """For the nodes that were asked about. An encoder may give each several."""

        def work() -> Tensor:
            vectors, _ = self._encode(sample, leaves[0], leaves[1], None)
            if self._team.size == 1:
                return vectors[sample.around.places.astype(np.int64)]
            # Only the leader wants any.
            wanted = [
                sample.around.places[: 0 if rank else None] for rank in range(self._team.size)
            ]
            return self._team.to_rows(vectors, wanted, self._config.embed_size)

        leaves = _tensors(values)
        self.network.eval()
        with torch.no_grad():
            return self.weights.using(leaves[2], work).numpy()

    def gradients(
        self,
        sample: Sample,
        values: Values,
        batch: PairBatch | LabelBatch,
        temperature: float,
        noise: DropoutRng,
    ) -> tuple[float, Values]:
        leaves = [leaf.requires_grad_() for leaf in _tensors(values)]
        self.network.train()
        # For a user's encoder, which may draw on torch's own generator.
        torch.default_generator.manual_seed(noise.key)
        loss = self.weights.using(
            leaves[2], partial(self._loss, sample, leaves[0], leaves[1], batch, temperature, noise)
        )
        found = [
            one.contiguous().numpy()
            for one in torch.autograd.grad(loss, leaves, materialize_grads=True)
        ]
        total = np.array(
            [loss.item() + 0 * sum(float(torch.from_numpy(one).sum()) for one in found)], np.float32
        )
        self._team.add_up(total)
        if not np.isfinite(total[0]):
            raise Diverged
        if sample.frozen is not None:
            found[0][sample.frozen] = 0
        if isinstance(batch, LabelBatch):
            found[0] += _LABEL_DECAY * values.nodes
            found[1] += _LABEL_DECAY / self._team.size * values.slots
        return float(total[0]), Values(found[0], found[1], found[2], values.versions)

    def _encode(
        self, sample: Sample, rows: Tensor, slot_rows: Tensor, noise: DropoutRng | None
    ) -> tuple[Tensor, Tensor]:
        """The vectors, and the inputs that made them. In a team, this member's columns."""
        encoder, team = self.network.encoder, self._team
        x = self.network.inputs(rows, slot_rows, sample.features, noise)
        if isinstance(encoder, DecoupledEncoder):
            x, gate = encoder.before(x, noise)
            x = team.to_columns(x, self.runs)
            gate = gate if gate is None else team.to_columns(gate.expand(-1, team.size), self.runs)
            vectors = encoder.smooth(x, gate, sample.around.hops, sample.keeps_own, self._pool)
        else:
            vectors = encoder(x, sample.around.hops[::-1])
        if sample.frozen is not None:
            own, frozen = (
                rows[: len(vectors)],
                torch.from_numpy(sample.frozen[: len(vectors), None]),
            )
            vectors = (
                torch.where(frozen, own, vectors)
                if vectors.dim() == 2
                else torch.where(frozen[:, None], own[:, None], vectors)
            )
        return vectors, x

    def _loss(
        self,
        sample: Sample,
        rows: Tensor,
        slot_rows: Tensor,
        whole: PairBatch | LabelBatch,
        temperature: float,
        noise: DropoutRng,
    ) -> Tensor:
        vectors, x = self._encode(sample, rows, slot_rows, noise)
        batch, places, team, uses_bpr = (
            whole,
            sample.around.places,
            self._team,
            self._config.loss == "bpr",
        )
        if team.size > 1:
            parts = [whole.part(rank, team.size) for rank in range(team.size)]
            wanted = [np.unique(part.nodes) for part in parts]
            batch = parts[team.rank]
            places = np.searchsorted(wanted[team.rank], batch.nodes).astype(np.uint32)
            # One exchange, so that every member's backward pass has the same one.
            both = torch.cat([vectors, x]) if uses_bpr else vectors
            rows_of = [
                np.concatenate([one, one + len(vectors)]) if uses_bpr else one for one in wanted
            ]
            both = team.to_rows(both, rows_of, self._config.embed_size)
            vectors, x = both[: len(wanted[team.rank])], both[len(wanted[team.rank]) :]
            if not batch.pairs:
                return both.sum()
        if isinstance(batch, LabelBatch):
            assert self.network.classifier is not None
            odds = self.network.classifier(vectors[places.astype(np.int64)])
            loss = torch.nn.functional.cross_entropy(
                odds, torch.from_numpy(batch.classes.astype(np.int64))
            )
        elif uses_bpr:
            assert isinstance(whole, PairBatch)
            # Every group has as many triples, however many pairs it has.
            share = len(batch.group_pairs) / len(whole.group_pairs)
            return operations.bpr(main_vectors(vectors), x, places, batch, BPR_PENALTY) * share
        else:
            if vectors.dim() == 3 and batch.relations:
                sizes = 2 * np.array(batch.group_pairs) + batch.negatives
                places = places * np.uint32(vectors.shape[1]) + np.repeat(
                    np.array(batch.relations, np.uint32), sizes
                )
                vectors = vectors.flatten(0, 1)
            loss = operations.cosine_softmax(
                main_vectors(vectors), places, batch, temperature, self._pool
            )
        return loss * (batch.pairs / whole.pairs)


def main_vectors(vectors: Any) -> Any:
    """Of a node's vectors for each relation, the mean."""
    return vectors.mean(1) if vectors.ndim == 3 else vectors


def _tensors(values: Values) -> list[Tensor]:
    return [torch.from_numpy(one) for one in (values.nodes, values.slots, values.weights)]
