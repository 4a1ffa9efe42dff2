"""Works out the geometry of the report's charts, which the template draws."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwalk.arrays import unit_rows
from shardwalk.formats.embeddings import Vectors

WIDTH, HEIGHT = 400, 150
MAP_SIDE = 400
_MAX_MAPPED_COLUMNS = 256


@dataclass(frozen=True)
class LineChart:
    """Lines over the positions 1, 2, 3 and so on, with a vertical axis from 0 to `highest`."""

    points: dict[str, str]
    highest: float
    length: int


def line_chart(series: Mapping[str, Sequence[float]]) -> LineChart | None:
    if (length := max(map(len, series.values()), default=0)) < 2:
        return None
    highest = max(max(values) for values in series.values()) or 1
    points = {
        name: " ".join(
            f"{WIDTH * at / (length - 1):.1f},{HEIGHT * (1 - value / highest):.1f}"
            for at, value in enumerate(values)
        )
        for name, values in series.items()
    }
    return LineChart(points, highest, length)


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
