"""Reads the rows that one gradient step needs from the job's table, and updates them."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from shardwalk.arrays import Floats, RowArray
from shardwalk.models.column_group import ColumnGroup
from shardwalk.models.gnn.sampling import Sample
from shardwalk.models.gnn.tables import EMBEDDING
from shardwalk.models.numbering import SLOTS, Numbering
from shardwalk.models.work import DenseRows, Tables, Versions
from shardwalk.parallel import even_split
from shardwalk.params.tables import AdamStep


@dataclass(frozen=True)
class StepRows:
    """The rows of one step, or their gradients."""

    nodes: Floats
    slots: Floats
    weights: Floats
    versions: Versions = field(default_factory=dict)


class EmbeddingStorage(Protocol):
    """Knows which rows of the table a sample needs."""

    def read(self, tables: Tables, sample: Sample) -> StepRows: ...

    def apply_gradients(
        self, tables: Tables, sample: Sample, gradients: StepRows, step: AdamStep
    ) -> None: ...


class SampledStorage:
    """Touches only the sample's nodes and slot values, and the dense weights."""

    def __init__(self, numbering: Numbering, dense: DenseRows) -> None:
        self._first_slot, self._dense = np.uint32(numbering.rows_of(SLOTS).start), dense

    def read(self, tables: Tables, sample: Sample) -> StepRows:
        values, nodes = tables.pull(EMBEDDING, self._rows(sample)), len(sample.neighbourhood.rows)
        return StepRows(values[:nodes], values[nodes:], *tables.pull_dense(EMBEDDING, self._dense))

    def apply_gradients(
        self, tables: Tables, sample: Sample, gradients: StepRows, step: AdamStep
    ) -> None:
        sparse = gradients.nodes
        if len(gradients.slots):
            sparse = np.concatenate([sparse, gradients.slots])
        tables.push_dense(EMBEDDING, self._dense, gradients.weights, step, gradients.versions)
        tables.push(EMBEDDING, self._rows(sample), sparse, step)

    def _rows(self, sample: Sample) -> RowArray:
        return np.concatenate([sample.neighbourhood.rows, sample.slot_values + self._first_slot])


class FullStorage:
    """Touches every row in each step, for full propagation.

    Each member of the group takes its own range of the nodes. All need every slot value and
    dense weight, so those rows and their gradients are shared by an all-reduce.
    """

    def __init__(self, numbering: Numbering, group: ColumnGroup) -> None:
        self._group, self._slots = group, len(numbering.rows_of(SLOTS))
        nodes = numbering.graph.summary.nodes
        self._own = own = even_split(numbering.count, group.rank, group.size)
        self._own_nodes = len(range(own.start, min(own.stop, nodes)))
        self._others = numbering.count - nodes
        self._own_others = slice(max(0, own.start - nodes), max(0, own.stop - nodes))

    def read(self, tables: Tables, sample: Sample) -> StepRows:
        own = tables.pull(EMBEDDING, self._own)
        others = np.zeros((self._others, own.shape[1]), np.float32)
        others[self._own_others] = own[self._own_nodes :]
        self._group.members.sum(others)
        return StepRows(own[: self._own_nodes], others[: self._slots], others[self._slots :])

    def apply_gradients(
        self, tables: Tables, sample: Sample, gradients: StepRows, step: AdamStep
    ) -> None:
        others = np.concatenate([gradients.slots, gradients.weights])
        self._group.members.sum(others)
        tables.push(EMBEDDING, self._own[: self._own_nodes], gradients.nodes, step)
        tables.push(EMBEDDING, self._own[self._own_nodes :], others[self._own_others], step)
