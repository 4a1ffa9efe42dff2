"""What a ranking job decides before it trains. Checkpoints store it as JSON."""

import msgspec

from shardwalk.formats.job import Position
from shardwalk.models.spec import History
from shardwalk.serving.fold_in import FoldIn, WeightingKind

K = 20
"""Validation scores lists of this length."""
_SETTINGS = {
    "als": ("regularization", "degree_discount"),
    "lightgcn": ("temperature", "length_power", "degree_power"),
    "ease": ("als_share",),
}


class RankingState(msgspec.Struct, frozen=True):
    """The model and its settings. A key that the gradient models also store means the same."""

    model: str = ""
    """It is empty in a gradient model's checkpoint."""
    target: str = ""
    """The relation that the vectors should rank."""
    weighting: WeightingKind = "log"
    relation_weights: dict[str, float] = {}
    """What each relation counts for. One that is not listed counts for 1."""
    lean: float = 0.0
    half_life: float = 4.0
    """A source's latest items count `lean` times as much as its trained vector. Among them, an
    item counts half as much for every `half_life` later ones."""
    trend: float = 0.0
    trend_window: float = 0.06
    """An item's score is scaled by its recent share of the edges over its overall share, to the
    power `trend`. An edge is half as recent once a `trend_window` of all edges has come later."""

    layers: int = 3
    keeps_own: bool = False
    """lightgcn: whether the mean takes in a node's own row, beside its layers."""
    whitens: bool = False
    """lightgcn: whether each step gives the gradient the same size in every direction."""
    temperature: float = 0.15
    length_power: float = 0.4
    degree_power: float = 0.0
    """lightgcn: an exported vector's length is its own and its node's degree, to these powers."""
    regularization: float | None = None
    degree_discount: float | None = None
    """als: an edge's weight is divided by its two ends' degrees, to this power."""
    als_share: float = 0.5
    """ease: what ALS's scores count for, beside EASE's own."""

    open_choices: list[str] = []
    """What validation had to decide about the data. A warm job decides again if there is more."""
    recalls: dict[str, float] = {}
    """The validation recall of each model that this job tried."""
    gains: dict[str, float] = {}
    """The share by which each choice about weights, relations or time raised that recall."""
    row_length: float | None = None
    """In a warm job, the typical length of a row when the series of warm jobs began."""
    fold_in: FoldIn = FoldIn()

    @staticmethod
    def decode(text: str) -> "RankingState":
        return msgspec.json.decode(text or "{}", type=RankingState)

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    @property
    def uses_time(self) -> bool:
        return bool(self.lean or self.trend)

    @property
    def choices(self) -> dict[str, str | float]:
        """The model, and the settings that have an effect on it."""
        names = _SETTINGS[self.model] + ("lean", "half_life") * bool(self.lean)
        names += ("trend", "trend_window") * bool(self.trend)
        choices: dict[str, str | float] = {"model": self.model, "target": self.target}
        choices["weighting"] = self.weighting
        choices |= {f"relation_weights.{name}": w for name, w in self.relation_weights.items()}
        return choices | {name: round(getattr(self, name), 3) for name in names}

    @property
    def notes(self) -> list[str]:
        """Say what was chosen, and by what margin."""
        settings = ", ".join(f"{key} {value}" for key, value in list(self.choices.items())[1:])
        if not (best := self.recalls.get(self.model)):
            return [f"Training {self.model}, with {settings}."]
        rivals = " and ".join(
            f"{name} {recall:.4f} ({recall / best - 1:+.1%})"
            for name, recall in sorted(self.recalls.items(), key=lambda one: -one[1])
            if name != self.model
        )
        gains = ", ".join(f"{name} {gain:+.1%}" for name, gain in self.gains.items())
        return [
            f"Chose {self.model}, with {settings}.",
            f"Validation Recall@{K} is {best:.4f}{', against ' * bool(rivals)}{rivals}.",
            *([f"Gains in validation: {gains}."] if gains else []),
        ]


def history(position: Position) -> History:
    state = RankingState.decode(position.notes)
    return History(notes=state.notes, choices=state.choices, fold_ins={state.target: state.fold_in})
