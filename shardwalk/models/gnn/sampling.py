"""Gathers what some nodes' vectors depend on: their neighbourhood, and its features."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwalk.arrays import RowArray
from shardwalk.models.gnn.features import FeatureReader, Features
from shardwalk.models.gnn.propagators import Neighbourhood, Propagator
from shardwalk.models.gnn.validation_split import ValidationSplit


@dataclass(frozen=True)
class Sample:
    """Everything that a forward pass needs, apart from the rows of the table."""

    neighbourhood: Neighbourhood
    features: Features | None = None
    frozen: NDArray[np.bool_] | None = None
    """A flag for each of the neighbourhood's rows. A frozen node's vector is its row."""
    row_counts: Sequence[int] = ()
    """How many nodes each worker holds, where workers split the columns."""

    @property
    def slot_values(self) -> RowArray:
        return self.features.slot_values if self.features else self.neighbourhood.rows[:0]


class Sampler:
    """Adds features to a propagator's neighbourhoods.

    With full propagation, `held_nodes` lists the nodes that each worker holds. Every step then
    reads the nodes of this `rank` and every slot value, so their features are read only once.
    """

    def __init__(
        self,
        propagator: Propagator,
        reader: FeatureReader | None,
        held_nodes: Sequence[range] = (),
        rank: int = 0,
    ) -> None:
        self._propagator, self._reader = propagator, reader
        self._row_counts = [len(nodes) for nodes in held_nodes]
        self._features: Features | None = None
        if reader and held_nodes:
            own = np.arange(held_nodes[rank].start, held_nodes[rank].stop, dtype=np.uint32)
            self._features = reader.of_rows(own, every_slot_value=True)

    def sample(
        self,
        nodes: RowArray,
        split: ValidationSplit | None,
        rng: np.random.Generator,
        frozen: NDArray[np.bool_] | None = None,
    ) -> Sample:
        """`frozen` has a flag for each node of the graph."""
        found = self._propagator.sample(nodes, split, rng)
        features = self._features or (self._reader.of_rows(found.rows) if self._reader else None)
        flags = None if frozen is None else frozen[found.rows]
        return Sample(found, features, flags, self._row_counts)
