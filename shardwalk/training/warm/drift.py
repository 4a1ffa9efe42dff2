"""Measures how far a warm job has moved the vectors that it started from."""

import msgspec
import numpy as np

from shardwalk.formats.checkpoint import Checkpoint
from shardwalk.models.warm_start import KEPT, ORIGIN

_ENOUGH_NODES = 5000


class TypeChange(msgspec.Struct, frozen=True):
    """What became of one type's nodes since the earlier job."""

    kept: int
    new: int
    dropped: int
    drift: float | None
    """How far the kept nodes' rows moved, as a share of their length."""


class WarmReport(msgspec.Struct, frozen=True):
    """Where a warm job started from, and how each type has changed."""

    source: str
    types: dict[str, TypeChange]

    def __str__(self) -> str:
        drifts = (
            f"{name} {change.drift:.1%}"
            for name, change in self.types.items()
            if change.drift is not None
        )
        return f"Drift since the warm start, as a share of the vectors' length: {', '.join(drifts)}"


def warm_report(checkpoint: Checkpoint) -> WarmReport | None:
    """Report on a finished job, or return None if it started cold."""
    if (start := checkpoint.manifest.position.warm_start) is None:
        return None
    types = {
        name: TypeChange(one.kept, one.new, one.dropped, _drift(checkpoint, name, one.table))
        for name, one in start.types.items()
    }
    return WarmReport(start.source, types)


def _drift(checkpoint: Checkpoint, node_type: str, table: str) -> float | None:
    """Measure a type's drift on its first parts. Rows are in hash order, so that is a sample."""
    nodes, moved, length = 0, 0.0, 0.0
    for part in checkpoint.manifest.parts:
        if part.node_type == node_type and nodes < _ENOUGH_NODES:
            tables = checkpoint.read(part).tables
            kept = tables[KEPT][:, 0] > 0
            before = tables[ORIGIN][kept].astype(np.float64)
            nodes += len(before)
            moved += np.square(tables[table][kept, : before.shape[1]] - before).sum()
            length += np.square(before).sum()
    return float(np.sqrt(moved / length)) if length else None
