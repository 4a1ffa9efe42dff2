"""What a ranking job decides before it trains. Checkpoints store it as JSON."""

import msgspec

from shardwalk.formats.job import Position
from shardwalk.models.spec import History

K = 20
"""Validation scores lists of this length."""


class RankingState(msgspec.Struct, frozen=True):
    """The model and its settings. A key that the gradient models also store means the same."""

    model: str = ""
    """It is empty in a gradient model's checkpoint."""
    target: str = ""
    """The relation that the vectors should rank."""
    layers: int = 3
    keeps_own: bool = False
    """lightgcn: whether the mean takes in a node's own row, beside its layers."""
    temperature: float = 0.15
    length_power: float = 0.5
    degree_power: float = 0.0
    """lightgcn: an exported vector's length is its own and its node's degree, to these powers."""
    regularization: float | None = None
    degree_discount: float | None = None
    """als: an edge's weight is divided by its two ends' degrees, to this power."""
    als_share: float = 0.5
    """ease: what ALS's scores count for, beside EASE's own."""
    recalls: dict[str, float] = {}
    """The validation recall of each model that this job tried."""
    row_length: float | None = None
    """In a warm job, the typical length of a row when the series of warm jobs began."""

    @staticmethod
    def decode(text: str) -> "RankingState":
        return msgspec.json.decode(text or "{}", type=RankingState)

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    @property
    def choices(self) -> dict[str, str | float]:
        """The model, and the settings that it reads."""
        names = {
            "als": ("regularization", "degree_discount"),
            "lightgcn": ("temperature", "length_power", "degree_power"),
            "ease": ("als_share",),
        }[self.model]
        return {"model": self.model} | {name: round(getattr(self, name), 3) for name in names}

    def __str__(self) -> str:
        settings = ", ".join(f"{key} {value}" for key, value in list(self.choices.items())[1:])
        if self.model not in self.recalls:
            return f"Training {self.model}, with {settings}."
        best = self.recalls[self.model]
        rivals = [
            f"{name} {recall:.4f}" + (f" ({recall / best - 1:+.1%})" if best else "")
            for name, recall in sorted(self.recalls.items(), key=lambda one: -one[1])
            if name != self.model
        ]
        against = f", against {' and '.join(rivals)}" if rivals else ""
        return f"Chose {self.model}, with {settings}. Validation Recall@{K}: {best:.4f}{against}."


def history(position: Position) -> History:
    state = RankingState.decode(position.notes)
    return History(notes=[str(state)], choices=state.choices)
