"""How a gradient job takes over from an earlier one."""

import math
from dataclasses import dataclass

import msgspec

from shardwalk.arrays import Floats, RowArray
from shardwalk.config.schema import NodeType
from shardwalk.config.settings import Config
from shardwalk.formats.checkpoint import Manifest
from shardwalk.models.base import PhaseResult
from shardwalk.models.gnn import schedule
from shardwalk.models.gnn.schedule import TrainState
from shardwalk.models.gnn.tables import EMBEDDING
from shardwalk.models.warm_start import PUBLISHED
from shardwalk.rpc import params_pb2 as pb

_MIN_EPOCHS = 1


@dataclass(frozen=True)
class GradientWarmStart:
    config: Config
    first_notes: TrainState
    epoch_groups: int
    tables = (EMBEDDING,)
    propagates = True

    def published_table(self, node_type: NodeType) -> str:
        return EMBEDDING

    def inherit(
        self, node_type: NodeType, rows: RowArray, earlier: dict[str, Floats]
    ) -> dict[str, Floats]:
        return {EMBEDDING: earlier[PUBLISHED if PUBLISHED in earlier else EMBEDDING]}

    def shortened(self, lease: pb.Lease, share: float, earlier: Manifest | None) -> PhaseResult:
        """The earlier job has seen the validation edges, so they can steer nothing.

        What the last cold job learned from them is handed on from night to night instead.
        """
        notes = self.first_notes
        if share >= 1:
            return PhaseResult(notes.encode())
        if earlier and earlier.job.settings["loss"] == f'"{self.config.loss}"':
            learned = TrainState.decode(earlier.position.notes)
            temperature = self.config.temperature or learned.temperature
            notes = msgspec.structs.replace(
                learned,
                layers=notes.layers,
                keeps_own=notes.keeps_own,
                classes=notes.classes,
                temperature=temperature,
            )
        epochs = max(_MIN_EPOCHS, share * schedule.whole_epochs(notes.scores))
        return PhaseResult(
            msgspec.structs.replace(notes, cooling=True).encode(),
            0 if self.config.epochs else math.ceil(epochs * self.epoch_groups),
        )
