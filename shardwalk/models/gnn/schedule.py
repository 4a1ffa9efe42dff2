"""How long a gradient job runs, and at what learning rate. This module does no I/O.

A job first searches at a constant rate, with the validation edges held out and scored after each
epoch. It then goes back to its best model, and for its last third the rate decays, on all edges.
"""

import math

import msgspec

from shardwalk.config.settings import Config
from shardwalk.formats.summary import GraphSummary

FIRST_GUESS_EPOCHS = 12
MAX_EPOCHS = 300
_SEARCH_SHARE = 2 / 3
_MIN_GAIN = 0.004
_MIN_PATIENCE = 3
_FIRST_TEMPERATURE = 0.12
# Where features describe nodes of one type, their vectors serve labels and neighbours more than
# ranking. Those uses want less detail than a fitted temperature gives.
_MILD_TEMPERATURE = 0.5


class TrainState(msgspec.Struct):
    """What each validation leaves for the next, and for infer. Checkpoints store it as JSON."""

    layers: int
    temperature: float
    length_power: float
    """Exported vectors have their length raised to this power."""
    scores: list[float] = []
    """The validation recall after each epoch. A warm job carries on the last cold job's."""
    decaying: bool = msgspec.field(default=False, name="cooling")
    """Whether the search has ended."""
    keeps_own: bool = True
    """Whether LightGCN's mean takes in a node's own row, beside its layers."""
    classes: list[str] = []
    """What a model that learns from labels predicts."""
    label_type: str | None = None
    """The node type that it predicts them for."""
    has_validated: bool = False
    """Whether this job has measured `scores` itself."""

    @staticmethod
    def first(config: Config, summary: GraphSummary, layers: int, keeps_own: bool) -> "TrainState":
        """Return the state of a job that has not trained yet."""
        temperature = fixed_temperature(config, summary) or _FIRST_TEMPERATURE
        power = 1.0 if config.loss == "bpr" or config.labels else 0.5
        return TrainState(layers, temperature, power, keeps_own=keeps_own)

    @staticmethod
    def decode(text: str) -> "TrainState":
        return msgspec.json.decode(text, type=TrainState)

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()


def fixed_temperature(config: Config, summary: GraphSummary) -> float | None:
    """Return the softmax's temperature, or None if validation is to fit it."""
    is_mild = summary.features is not None and len(summary.types) == 1
    return config.temperature or (_MILD_TEMPERATURE if is_mild else None)


def rate_share(item: float, total: int) -> float:
    """Return the learning rate at `item`, as a share of the highest."""
    return min(1.0, (1 - item / total) / (1 - _SEARCH_SHARE))


def decays_at(item: int, total: int) -> bool:
    """Tell whether the search is over at `item`."""
    return item >= math.floor(_SEARCH_SHARE * total)


def whole_epochs(scores: list[float]) -> float:
    """Return the length in epochs of the job whose search gave these scores."""
    return len(scores) / _SEARCH_SHARE or FIRST_GUESS_EPOCHS


def has_levelled_off(scores: list[float]) -> bool:
    """Tell whether the last few epochs have gained too little to go on."""
    patience = max(_MIN_PATIENCE, len(scores) // 5)
    if len(scores) >= MAX_EPOCHS * _SEARCH_SHARE:
        return True
    if len(scores) <= patience:
        return False
    return max(scores[-patience:]) <= max(scores[:-patience]) * (1 + _MIN_GAIN)


def next_total(scores: list[float], done: int, total: int, epoch_size: int) -> int:
    """Return the new length of a job that finds its own: end the search now, or extend it."""
    if has_levelled_off(scores):
        return math.ceil(done / _SEARCH_SHARE)
    return max(total, math.ceil((done + _MIN_PATIENCE * epoch_size) / _SEARCH_SHARE))
