"""How long a gradient job runs, and at what rate. This module does no I/O.

A job searches at a constant rate, with the validation edges held out and scored after each epoch.
It then goes back to its best model and cools: for its last third the rate runs down, on all edges.
"""

import math

import msgspec

FIRST_GUESS_EPOCHS = 12
MAX_EPOCHS = 300
_SEARCH_SHARE = 2 / 3
_MIN_GAIN = 0.004
_MIN_PATIENCE = 3


class TrainState(msgspec.Struct):
    """What one review leaves for the next, and for infer. It is part of the checkpoint format."""

    layers: int
    temperature: float
    length_power: float
    scores: list[float] = []
    """Validation recall after each epoch."""
    cooling: bool = False
    keeps_own: bool = True
    """Whether LightGCN's mean takes in a node's own row, beside its layers."""
    classes: list[str] = []
    """What a model that learns from labels predicts."""
    label_type: str | None = None
    """The nodes that it predicts them for."""

    @staticmethod
    def decode(text: str) -> "TrainState":
        return msgspec.json.decode(text, type=TrainState)

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()


def rate_share(item: float, total: int) -> float:
    return min(1.0, (1 - item / total) / (1 - _SEARCH_SHARE))


def cools_at(item: int, total: int) -> bool:
    return item >= math.floor(_SEARCH_SHARE * total)


def whole_epochs(scores: list[float]) -> float:
    """The length of the job whose search gave these scores."""
    return len(scores) / _SEARCH_SHARE or FIRST_GUESS_EPOCHS


def has_levelled_off(scores: list[float]) -> bool:
    patience = max(_MIN_PATIENCE, len(scores) // 5)
    if len(scores) >= MAX_EPOCHS * _SEARCH_SHARE:
        return True
    return len(scores) > patience and max(scores[-patience:]) <= max(scores[:-patience]) * (
        1 + _MIN_GAIN
    )


def next_total(scores: list[float], done: int, total: int, epoch_size: int) -> int:
    """For a job that finds its own length."""
    if has_levelled_off(scores):
        return math.ceil(done / _SEARCH_SHARE)
    return max(total, math.ceil((done + _MIN_PATIENCE * epoch_size) / _SEARCH_SHARE))
