"""Works out the geometry of the report's charts, which the template draws."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwalk.formats.embeddings import Vectors
from shardwalk.serving.ranking import unit_rows

WIDTH, HEIGHT = 400, 150
MAP_SIDE = 400
_MAX_MAPPED_COLUMNS = 256


@dataclass(frozen=True)
class Curve:
    """The points of a line chart, with the values for its labels."""

    points: str
    lowest: float
    highest: float
    last_x: float
    last_y: float


def curve(points: Sequence[tuple[float, float]]) -> Curve | None:
    if len(points) < 2:
        return None
    xs, ys = np.array(points, float).T
    drawn = zip(WIDTH * _within_unit(xs), HEIGHT * (1 - _within_unit(ys)), strict=True)
    return Curve(" ".join(f"{x:.1f},{y:.1f}" for x, y in drawn), ys.min(), ys.max(), xs[-1], ys[-1])


def map_places(samples: Sequence[Vectors]) -> list[NDArray[np.float64]]:
    """Projects the vectors' directions on two principal axes, centring each type by itself."""
    units = [unit_rows(sample.values[:, :_MAX_MAPPED_COLUMNS]) for sample in samples]
    centred = np.concatenate([unit - unit.mean(axis=0) for unit in units]).astype(np.float64)
    axes = np.linalg.eigh(centred.T @ centred).eigenvectors[:, ::-1]
    flat = centred @ axes[:, [0, min(1, len(axes) - 1)]]
    places = MAP_SIDE * np.stack([_within_unit(flat[:, 0]), _within_unit(flat[:, 1])], axis=1)
    return np.split(places, np.cumsum([len(unit) for unit in units])[:-1])


def _within_unit(values: NDArray[np.float64]) -> NDArray[np.float64]:
    spread = np.ptp(values)
    return (values - values.min()) / spread if spread else np.full(len(values), 0.5)
