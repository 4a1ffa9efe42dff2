"""Scores each epoch on the validation split, keeps the best model, and ends the search."""

import numpy as np

from shardwalk.arrays import Floats
from shardwalk.config.settings import Config
from shardwalk.events import measure
from shardwalk.models.gnn import schedule
from shardwalk.models.gnn.schedule import TrainState
from shardwalk.models.gnn.tables import BEST, EMBEDDING
from shardwalk.models.gnn.validation import K, Validation
from shardwalk.models.work import PhaseResult, Tables, Work

# Ranking is best a little above the temperature that makes the held-out edges likeliest.
TEMPERATURE_FACTOR = 1.1
_TEMPERATURES = (0.04, 1.0)
_POWER_STEP = 0.125


class EarlyStopping:
    """Applies `schedule` to a job. It also tunes the temperature and the length power."""

    def __init__(
        self, config: Config, validation: Validation, epoch_size: int, fits_temperature: bool
    ) -> None:
        self._config, self.validation = config, validation
        self._epoch_size, self._fits_temperature = epoch_size, fits_temperature

    def is_due(self, work: Work) -> bool:
        """Tell whether to score the model. Under a time limit, an epoch has several episodes."""
        state, done = TrainState.decode(work.state), work.first + work.count
        if state.decaying or done >= work.total or not len(self.validation.nodes):
            return False
        return done // self._epoch_size > len(state.scores) or schedule.decays_at(done, work.total)

    def after_epoch(self, work: Work, tables: Tables, vectors: Floats) -> PhaseResult:
        """Score the validation nodes' vectors, and decide how the job goes on."""
        state, done, total = TrainState.decode(work.state), work.first + work.count, work.total
        self._score(state, vectors)
        epochs, best = len(state.scores), int(np.argmax(state.scores)) + 1
        measure(epochs, validation_recall=state.scores[-1])
        notice = f"Epoch {epochs}: validation Recall@{K} {state.scores[-1]:.4f}"
        if self._config.loss == "softmax":
            notice += f", temperature {state.temperature:.3f}"
        if best == epochs:
            tables.copy(EMBEDDING, BEST)
        if not self._config.epochs:
            total = schedule.next_total(state.scores, done, total, self._epoch_size)
        if schedule.decays_at(done, min(total, work.total) if work.is_cut_short else total):
            state.decaying = True
            tables.copy(BEST, EMBEDDING)
            notice += f". Finishing from epoch {best}'s model, on all edges, as the rate runs down."
        return PhaseResult(state.encode(), 0 if self._config.epochs else total, notice)

    def _score(self, state: TrainState, vectors: Floats) -> None:
        # One neighbouring power is tried each time, on alternate sides.
        powers = (state.length_power, state.length_power + _POWER_STEP * (-1) ** len(state.scores))
        scores = {power: self.validation.recall(vectors, power) for power in powers}
        state.length_power = max(scores, key=scores.__getitem__)
        state.scores.append(scores[state.length_power])
        state.has_validated = True
        if self._fits_temperature:
            start = state.temperature / TEMPERATURE_FACTOR
            fitted = self.validation.calibrated_temperature(vectors, start)
            state.temperature = float(np.clip(TEMPERATURE_FACTOR * fitted, *_TEMPERATURES))
