"""Gathers all that some nodes' vectors depend on: their neighbourhood, and its features."""

import numpy as np

from graph_server.client import Graph
from shardwalk_core.arrays import RowArray
from shardwalk_core.parallel import Pool
from trainer.gradient.features import FeatureReader, Features
from trainer.gradient.neighbours import NeighbourSampler
from trainer.gradient.network import Smoother
from trainer.gradient.normalisation import Normalisation
from trainer.gradient.passes import Passes, Sample
from trainer.gradient.propagators import Propagator, SampledPropagator
from trainer.gradient.recipe import CAREFUL
from trainer.gradient.schedule import Notes
from trainer.gradient.split import Split


def sampled_for(
    passes: Passes,
    graph: Graph,
    normalisation: Normalisation,
    fan_outs: list[int],
    pool: Pool,
    careful: bool = False,
) -> Propagator:
    fan_outs = [fan_outs[0] * (CAREFUL if careful else 1), *(fan_outs[1:] or fan_outs)]
    if isinstance(passes.network.encoder, Smoother):
        return SampledPropagator(graph, normalisation, fan_outs)
    return NeighbourSampler(graph, normalisation, fan_outs, pool)


class Sampling:
    """With `own`, every step reads that same run of nodes, and every slot value."""

    def __init__(
        self, propagator: Propagator, features: FeatureReader | None, own: range | None = None
    ) -> None:
        self._propagator, self._reader = propagator, features
        self._own: Features | None = None
        if features and own is not None:
            self._own = features.of_rows(
                np.arange(own.start, own.stop, dtype=np.uint32), every_slot_value=True
            )

    def around(
        self, nodes: RowArray, notes: Notes, split: Split | None, chance: np.random.Generator
    ) -> Sample:
        around = self._propagator.around(nodes, notes.layers, split, chance)
        features = self._own or (self._reader.of_rows(around.rows) if self._reader else None)
        return Sample(around, features, notes.keeps_own)
