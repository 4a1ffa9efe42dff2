"""One node type's vectors in memory, with any that `fold_in` has added or replaced."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwalk._native import NO_ROW
from shardwalk.arrays import Floats, RowArray, inverse_lengths
from shardwalk.data.float_ids import canonical_ids
from shardwalk.ids import IdIndex, Ids

Id = str | int


def ids_of(values: Iterable[Any]) -> Ids:
    """Takes ids as a caller has them. The id 7 is "7"."""
    if isinstance(values, Ids):
        return values
    if isinstance(values, str):
        raise TypeError(f"a list of ids is needed, such as [{values!r}]")
    for method in ("to_pylist", "tolist"):
        values = getattr(values, method)() if hasattr(values, method) else values
    return Ids.of(map(str, values))


class IdList:
    """Some distinct ids, which are indexed the first time that one is looked up."""

    def __init__(self, ids: Ids) -> None:
        self.ids = ids

    def __len__(self) -> int:
        return len(self.ids)

    def __reduce__(self) -> tuple[Any, ...]:
        return IdList, (self.ids,)

    @cached_property
    def index(self) -> IdIndex:
        return IdIndex(self.ids)


@dataclass(frozen=True)
class Nodes:
    """It never changes, so threads can share it. A change makes another that shares its arrays.

    A node keeps its row for good. Added nodes take the rows after the published ones.
    """

    type: str
    published: IdList
    published_values: Floats
    added: IdList = field(default_factory=lambda: IdList(Ids.of([])))
    changed_rows: RowArray = field(default_factory=lambda: np.empty(0, np.uint32))
    """The rows, in order, whose vectors are in `changed_values`. Every added row is among them."""
    changed_values: Floats = field(default_factory=lambda: np.empty((0, 0), np.float32))

    def __len__(self) -> int:
        return len(self.published) + len(self.added)

    @cached_property
    def ids(self) -> Ids:
        return Ids.join([self.published.ids, self.added.ids]) if self.added else self.published.ids

    @cached_property
    def values(self) -> Floats:
        """Every vector. After a change this is a copy, which only a search of this type needs."""
        values = (
            self.take(np.arange(len(self))) if len(self.changed_rows) else self.published_values
        )
        values.flags.writeable = False
        return values

    @cached_property
    def inverse_lengths(self) -> Floats:
        return inverse_lengths(self.values)

    def rows_of(self, ids: Ids) -> RowArray:
        """Returns each id's row, or NO_ROW. It finds 7 for 7.0, as pandas may write it."""
        rows = self._rows_of(ids)
        missing = np.flatnonzero(rows == NO_ROW)
        if len(missing) and ord(".") in (texts := ids.take(missing)).text:
            rows[missing] = self._rows_of(canonical_ids(texts))
        return rows

    def take(self, rows: NDArray[np.integer]) -> Floats:
        values = self.published_values[np.minimum(rows, len(self.published) - 1)]
        if len(self.changed_rows):
            places = np.searchsorted(self.changed_rows, rows).clip(max=len(self.changed_rows) - 1)
            is_changed = self.changed_rows[places] == rows
            values[is_changed] = self.changed_values[places[is_changed]]
        return values

    def with_vectors(self, ids: Ids, values: Floats) -> "Nodes":
        """Returns these nodes with some distinct ones added or replaced."""
        if not len(ids):
            return self
        rows = self.rows_of(ids)
        new = np.flatnonzero(rows == NO_ROW)
        rows[new] = len(self) + np.arange(len(new))
        # np.unique keeps the first of equal rows, which is the newer one.
        changed, first = np.unique(np.append(rows, self.changed_rows), return_index=True)
        earlier = self.changed_values.reshape(-1, values.shape[1])
        return replace(
            self,
            added=IdList(Ids.join([self.added.ids, ids.take(new)])),
            changed_rows=changed,
            changed_values=np.concatenate([values, earlier])[first],
        )

    def _rows_of(self, ids: Ids) -> RowArray:
        rows = self.published.index.positions_of(ids)
        if self.added:
            places = self.added.index.positions_of(ids)
            rows[places != NO_ROW] = places[places != NO_ROW] + len(self.published)
        return rows
