"""Reads the features in node files, for the nodes that a loaded shard owns."""

import dataclasses
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import Floats, RowArray
from shardwalk.config.graph import GraphOptions
from shardwalk.config.schema import NodeType
from shardwalk.csr import Csr
from shardwalk.data.sources import EdgeSource
from shardwalk.errors import UserError, excerpt
from shardwalk.formats.summary import FeatureSummary, TypeFeatureSummary, digest
from shardwalk.graph.feature_store import FeatureStore, TypeFeatures
from shardwalk.graph.store import Store
from shardwalk.ids import IdIndex, Ids
from shardwalk.parallel import Pool

MAX_DENSE = 4096
_FORM = "A line is `type<TAB>id<TAB>s slot:value,slot:value<TAB>f 0.5 -1 3`, with either or both."
# Standardised values are clipped, so that an outlier cannot outweigh a node's other features.
_MAX_DEVIATIONS = 100


def with_features(
    store: Store,
    sources: dict[NodeType, EdgeSource],
    options: GraphOptions,
    servers: int,
    pool: Pool,
) -> Store:
    """Returns the store with the features of its own nodes added."""
    vocabulary = _native.IdTable()
    readers = {
        name: _Reader(store, name, store.server_id == servers - 1, options, vocabulary)
        for name in sorted(sources)
    }
    for name, reader in readers.items():
        for batch in pool.stream(_parse, sources[name].batches()):
            reader.add(batch, str(sources[name]))
    found = sum(reader.by_slot for reader in readers.values()) + np.zeros(len(options.slots))
    for slot in np.flatnonzero(found == 0)[:1]:
        raise UserError(
            "slots", f"no node in ntype2files has the slot {excerpt(options.slots[slot])}", _FORM
        )
    if options.dense_features and not any(reader.width for reader in readers.values()):
        raise UserError("dense_features", "no node in ntype2files has any", _FORM)
    numbers, _, slot_values = vocabulary.number(np.ones(len(vocabulary), bool), 1)
    read = {str(name): reader.finish(numbers) for name, reader in readers.items() if reader.has_any}
    digests = [[stream.hexdigest() for stream in readers[NodeType(name)].digests] for name in read]
    whole = digest(
        [
            digests,
            xxhash.xxh3_64_hexdigest(slot_values[0].data),
            xxhash.xxh3_64_hexdigest(numbers.data),
        ]
    )
    summary = FeatureSummary(len(numbers), {name: one for name, (one, _) in read.items()}, whole)
    features = FeatureStore(Ids(*slot_values), {name: one for name, (_, one) in read.items()})
    return dataclasses.replace(
        store, summary=msgspec.structs.replace(store.summary, features=summary), features=features
    )


def _parse(pending: tuple[int, Callable[[], _native.EdgeBatch]]) -> _native.EdgeBatch:
    return pending[1]()


class _Reader:
    """Reads one type's features. Every server reads every line, so all agree on the summary."""

    def __init__(
        self,
        store: Store,
        node_type: NodeType,
        keeps_isolated: bool,
        options: GraphOptions,
        vocabulary: _native.IdTable,
    ) -> None:
        of_type = store.summary.type(node_type)
        owned = store.ownership.rows(of_type, store.server_id)
        self._type, self._count, self._options, self._vocabulary = (
            node_type,
            of_type.count,
            options,
            vocabulary,
        )
        self._owned = range(owned.start - of_type.first, owned.stop - of_type.first)
        self._index = IdIndex(store.ids.slice(of_type.first, of_type.rows.stop))
        self._isolated, self._keeps_isolated = _native.IdTable(), keeps_isolated
        self._isolated_ids: list[Ids] = []
        self._slots: list[tuple[RowArray, RowArray]] = []
        self._dense: list[tuple[RowArray, Floats]] = []
        self._moments, self._dense_lines = np.zeros((2, 0)), 0
        self._origin = np.zeros(0)
        self.by_slot = np.zeros(len(options.slots), np.int64)
        self.width = 0
        self.digests = [xxhash.xxh3_64() for _ in range(4)]

    @property
    def has_any(self) -> bool:
        return bool(self.width or self.by_slot.any())

    def add(self, batch: _native.EdgeBatch, place: str) -> None:
        ids = Ids(*batch.ids(0))
        counts, values, widths, dense, by_slot, bad = batch.features(
            self._options.slots, self._options.dense_features, self._vocabulary
        )
        if bad:
            raise UserError(
                f"{place}, id {excerpt(ids.at(bad[0]))}",
                f"{excerpt(bad[1])} is no slot:value and no list of finite numbers",
                _FORM,
            )
        self.by_slot += np.array(by_slot, np.int64)
        arrays: list[NDArray[Any]] = [ids.text, counts, values, dense]
        for stream, array in zip(self.digests, arrays, strict=True):
            stream.update(array.tobytes())
        nodes = self._numbers(ids, (counts > 0) | (widths > 0))
        is_ours = (nodes >= self._owned.start) & (
            nodes < self._owned.stop + len(self._isolated) * self._keeps_isolated
        )
        positions = nodes - np.uint32(self._owned.start)
        kept = np.repeat(is_ours, counts)
        self._slots.append((np.repeat(positions, counts)[kept], values[kept]))
        if len(lines := np.flatnonzero(widths)):
            rows = self._as_rows(dense, widths, ids, place)
            self._dense.append((positions[lines][is_ours[lines]], rows[is_ours[lines]]))

    def finish(self, numbers: RowArray) -> tuple[TypeFeatureSummary, TypeFeatures]:
        count = len(self._owned) + len(self._isolated) * self._keeps_isolated
        owners, values = (np.concatenate(side) for side in zip(*self._slots, strict=True))
        slots = Csr.of_pairs(owners, numbers[values], count)
        shift, square = self._moments / max(1, self._dense_lines)
        means, deviations = self._origin + shift, np.sqrt(np.maximum(square - shift**2, 0))
        deviations[deviations == 0] = 1
        dense = np.full((count, self.width), np.nan, np.float16)
        for positions, rows in self._dense:
            dense[positions] = ((rows - means) / deviations).clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)
        summary = TypeFeatureSummary(
            len(self._isolated), int(self.by_slot.sum()), means.tolist(), deviations.tolist()
        )
        narrow = (
            array.astype(np.min_scalar_type(int(array.max(initial=0))))
            for array in (slots.offsets, slots.indices)
        )
        return summary, TypeFeatures(
            self._owned.start, next(narrow), next(narrow), dense, Ids.join(self._isolated_ids)
        )

    def _numbers(self, ids: Ids, has_features: NDArray[np.bool_]) -> RowArray:
        """Numbers the nodes within their type. Isolated nodes come after those with edges."""
        nodes = self._index.positions_of(ids)
        lines = np.flatnonzero((nodes == _native.NO_ROW) & has_features)
        isolated, known = ids.take(lines), len(self._isolated)
        numbers = self._isolated.add_ids(isolated.text, isolated.offsets)
        nodes[lines] = self._count + numbers
        if self._keeps_isolated:
            distinct, firsts = np.unique(numbers, return_index=True)
            self._isolated_ids.append(isolated.take(firsts[distinct >= known]))
        return nodes

    def _as_rows(self, dense: Floats, widths: RowArray, ids: Ids, place: str) -> Floats:
        width = self.width or int(widths[widths > 0][0])
        for odd in np.flatnonzero((widths > 0) & ((widths != width) | (widths > MAX_DENSE)))[:1]:
            cause = (
                f"it has {widths[odd]:,} dense features, and the first {self._type} has {width:,}"
            )
            raise UserError(
                f"{place}, id {excerpt(ids.at(odd))}",
                cause,
                f"Give each node of a type as many, up to {MAX_DENSE:,}, or none.",
            )
        rows = dense.reshape(-1, width)
        if not self.width:
            # Summing offsets from a typical value keeps precision when the mean is large.
            self.width, self._origin, self._moments = (
                width,
                rows[0].astype(np.float64),
                np.zeros((2, width)),
            )
        centred = rows - self._origin
        self._moments += [centred.sum(axis=0), np.square(centred).sum(axis=0)]
        self._dense_lines += len(rows)
        return rows
