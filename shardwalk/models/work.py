"""What the training loop hands to a trainer: a piece of work, and the job's tables.

A job is a number of items, such as walks or steps, that are trained in episodes. Each episode is
cut into one part for each worker. Checkpoints, validation and the time limit act between parts.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from shardwalk.arrays import Floats, RowArray
from shardwalk.params.group import Group
from shardwalk.params.tables import AdamStep

Rows = RowArray | range
Touched = Callable[[int], NDArray[np.bool_] | None]
"""Flags the rows of an output partition that will be used, or gives None for all of them."""
Versions = dict[int, int]
"""How many updates the dense weights had had when they were read. A model only passes it on."""


@dataclass(frozen=True)
class Work:
    """Part `part` of `parts` of the episode that covers the items [first, first + count)."""

    first: int
    count: int
    total: int
    """The items in the whole job."""
    seed: int
    """What training draws its samples from. It is the config's seed, except in a warm job."""
    part: int = 0
    parts: int = 1
    workers: int = 1
    """The workers that are alive."""
    state: str = ""
    """The state in the trainer's latest `PhaseResult`."""
    next_count: int = 0
    """The size of the next episode, so that its data can be fetched ahead."""
    is_cut_short: bool = False
    """Whether the time limit has lowered `total`."""
    output_shift: int = 0
    """`Tables.buckets` cuts the output table into `parts << output_shift` partitions."""


@dataclass(frozen=True)
class PhaseResult:
    """What a trainer decides when it initialises or validates a job."""

    state: str = ""
    """Whatever the model must remember. It is saved in every checkpoint."""
    total: int = 0
    """The job's new length in items, or 0 to keep it."""
    notice: str = ""
    """A line for every worker's log."""

    def applied_to(self, work: Work) -> Work:
        """Return the work as the phase after this one sees it."""
        return replace(work, state=self.state, total=self.total or work.total)

    def then(self, later: "PhaseResult") -> "PhaseResult":
        """Combine this result with that of the phase after it."""
        notice = f"{self.notice} {later.notice}".strip()
        return PhaseResult(later.state, later.total or self.total, notice)


@dataclass(frozen=True)
class TablePartition:
    """The rows `number`, `number + count`, `number + 2 * count`, … of a table."""

    number: int
    count: int
    rows: Floats


@dataclass(frozen=True)
class DenseRows:
    """The rows of a table that hold a network's dense weights, which every step updates."""

    rows: range
    matrices: tuple[tuple[range, int], ...]
    """The rows and the width of each weight matrix. A large one's gradient can be compressed."""


class Tables(Protocol):
    """The job's tables, in this process or on servers. It is valid for one piece of work."""

    group: Group
    """The workers that do this work together. It is this one alone, unless `Plan.grouped`."""

    def read(self, table: str, rows: Rows) -> Floats:
        """Return an exact copy of the rows."""

    def write(self, table: str, rows: Rows, values: Floats) -> None:
        """Replace the rows. Several workers may write different rows at the same time."""

    def edit(
        self, table: str, rows: Sequence[range] | None = None, may_round: bool = False
    ) -> AbstractContextManager[Floats]:
        """Lend some ranges of rows end to end, or all, with any padding, to be changed in place.

        A group's changes reach the table together, once all its members have finished. With
        `may_round`, the rows may travel in 16 bits.
        """

    def copy(self, source: str, target: str) -> None:
        """Overwrite one table with another of the same width. Not for use in `train`."""

    def pull(self, table: str, rows: Rows) -> Floats:
        """Read rows for a gradient step. They may be rounded, and must not be changed."""

    def push(self, table: str, rows: Rows, gradients: Floats, step: AdamStep) -> None:
        """Apply gradients with Adam. The table needs the two tables that `moments_of` names."""

    def pull_dense(self, table: str, dense: DenseRows) -> tuple[Floats, Versions]:
        """Read dense weights for a gradient step."""

    def push_dense(
        self, table: str, dense: DenseRows, gradients: Floats, step: AdamStep, read_at: Versions
    ) -> None:
        """Apply the dense weights' gradients, unless they have grown too stale since `read_at`."""

    def buckets(
        self, inputs: str, outputs: str, touched: Touched, in_8_bits: bool
    ) -> Iterator[tuple[TablePartition, TablePartition]]:
        """Lend this part's partition of `inputs` with each partition of `outputs` in turn.

        No other worker holds the same rows meanwhile, so they are changed in place. Both tables
        must be padded. All changes are in the tables once the iterator is exhausted. Of `outputs`,
        only the touched rows are valid, and with `in_8_bits` they may be rounded that far.
        """
