"""How a gradient job takes over from an earlier one."""

import math

import msgspec

from shardwalk.config.settings import Config
from shardwalk.formats.checkpoint import Manifest
from shardwalk.models.gnn import schedule
from shardwalk.models.gnn.schedule import TrainState
from shardwalk.models.gnn.tables import EMBEDDING
from shardwalk.models.warm_start import WarmStartPolicy
from shardwalk.models.work import PhaseResult, Work


class GradientWarmStart(WarmStartPolicy):
    """Skips the search, because the earlier job has trained on the validation edges.

    What the last cold job learnt from those edges is handed on from night to night instead.
    """

    propagates = True

    def __init__(self, config: Config, epoch_groups: int) -> None:
        super().__init__(EMBEDDING)
        self._config, self._epoch_groups = config, epoch_groups

    def shorten_schedule(self, work: Work, share: float, earlier: Manifest | None) -> PhaseResult:
        if share >= 1:
            return PhaseResult(work.state)
        config, state = self._config, TrainState.decode(work.state)
        if earlier and (learnt := self._state_of(earlier)):
            state.temperature = config.temperature or learnt.temperature
            state.length_power, state.scores = learnt.length_power, learnt.scores
        state.decaying = True
        epochs = max(1, share * schedule.whole_epochs(state.scores))
        total = 0 if config.epochs else math.ceil(epochs * self._epoch_groups)
        return PhaseResult(state.encode(), total)

    def _state_of(self, earlier: Manifest) -> TrainState | None:
        """Return the earlier job's state, if it was a gradient job with the same loss."""
        if earlier.job.settings.get("loss") != f'"{self._config.loss}"':
            return None
        try:
            return TrainState.decode(earlier.position.notes)
        except msgspec.DecodeError:
            return None
