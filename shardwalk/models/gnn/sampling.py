"""Gathers all that some nodes' vectors depend on: their neighbourhood, and its features."""

import numpy as np

from shardwalk.arrays import RowArray
from shardwalk.graph.client import GraphClient
from shardwalk.models.gnn.features import FeatureReader, Features
from shardwalk.models.gnn.hyperparams import EVAL_FANOUT_FACTOR
from shardwalk.models.gnn.model import DecoupledEncoder
from shardwalk.models.gnn.neighbours import NeighbourSampler
from shardwalk.models.gnn.normalisation import Normalisation
from shardwalk.models.gnn.passes import Passes, Sample
from shardwalk.models.gnn.propagators import Propagator, SampledPropagator
from shardwalk.models.gnn.schedule import TrainState
from shardwalk.models.gnn.validation_split import ValidationSplit
from shardwalk.parallel import Pool


def sampled_for(
    passes: Passes,
    graph: GraphClient,
    normalisation: Normalisation,
    fan_outs: list[int],
    pool: Pool,
    careful: bool = False,
) -> Propagator:
    fan_outs = [fan_outs[0] * (EVAL_FANOUT_FACTOR if careful else 1), *(fan_outs[1:] or fan_outs)]
    if isinstance(passes.network.encoder, DecoupledEncoder):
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
        self,
        nodes: RowArray,
        notes: TrainState,
        split: ValidationSplit | None,
        rng: np.random.Generator,
    ) -> Sample:
        around = self._propagator.around(nodes, notes.layers, split, rng)
        features = self._own or (self._reader.of_rows(around.rows) if self._reader else None)
        return Sample(around, features, notes.keeps_own)
