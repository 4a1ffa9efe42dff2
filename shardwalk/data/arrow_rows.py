"""Turns Arrow's record batches into edges, by the same rules as the text parser."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardwalk._native import (
    BAD_LINE_EXAMPLES,
    LONGEST_ID,
    BadLine,
    DayOrder,
    EdgeBatch,
    cells_as_times,
)
from shardwalk.config.where import Condition
from shardwalk.data.bad_rows import BAD_VALUES, Parsed
from shardwalk.data.batches import LIST_MARK, Cells
from shardwalk.data.columns import Columns
from shardwalk.data.float_ids import inexact_id
from shardwalk.data.head import Head
from shardwalk.errors import UserError, excerpt
from shardwalk.ids import Ids

Flags = NDArray[np.bool_]


def head_of(names: list[str], first_rows: Any, partition: Mapping[str, str]) -> Head:
    shown = [_shown(column) for column in first_rows.columns] if first_rows else []
    return Head(names, list(zip(*shown, strict=True)), len(names), partition=partition)


@dataclass(frozen=True)
class ArrowRows:
    """Parses the record batches of one table."""

    place: str
    head: Head

    def names(self, columns: Columns) -> list[str]:
        """The names of the file's columns that parse() needs."""
        own = enumerate(self.head.names)
        return sorted({name for at, name in own if columns.takes_rest or at in columns.used})

    def parse(self, batch: Any, first_row: int, columns: Columns) -> Parsed:
        # Each step takes some rows out of `keep`, in the order that the text parser checks them.
        keep = np.ones(len(batch), bool)
        faults: dict[BadLine.Cause, Flags] = {}

        def take_out(rows: Any) -> Flags:
            rows = rows & keep
            keep[rows] = False
            return rows

        filtered = 0
        if columns.where:
            holds = np.array([self._holds(batch, at, one) for at, one in columns.where])
            filtered = int(take_out((holds == 0).any(axis=0)).sum())
            faults[BadLine.Cause.NOT_COMPARABLE] = take_out((holds < 0).any(axis=0))
        ends = [self._ids(batch, column) for column in (columns.source, columns.destination)]
        empty_id = np.count_nonzero(take_out(_missing(ends[0]) | _missing(ends[1])))
        faults[BadLine.Cause.LONG_ID] = take_out(_long(ends[0]) | _long(ends[1]))
        times: NDArray[np.float64] = np.empty(0)
        if columns.time is not None:
            values = self._column(batch, columns.time)
            times = _times(values, columns.day_order)
            if columns.time_spec.column:
                unread = np.isnan(times)
                if unread.any() and not columns.time_spec.is_required:
                    unread &= ~_missing(_texts(values))
                faults[BadLine.Cause.BAD_TIME] = take_out(unread)
        weights: NDArray[Any] = np.empty(0, np.float32)
        if columns.weight is not None:
            weights = self._weights(batch, columns.weight)
            faults[BadLine.Cause.BAD_WEIGHT] = take_out(~np.isfinite(weights))
        negative = np.count_nonzero(take_out(weights < 0)) if len(weights) else 0
        if columns.takes_rest:
            ends[1] = self._rest(batch, columns)
        if not keep.all():
            ends = [ids.filter(keep) for ids in ends]
            weights, times = (one[keep] if len(one) else one for one in (weights, times))

        edges = EdgeBatch()
        for end, ids in enumerate(ends):
            _add_ids(edges, end, ids)
        edges.add_weights(weights)
        edges.add_times(times)
        bad = np.flatnonzero(np.logical_or.reduce(list(faults.values())))
        examples = [
            UserError(f"{self.place}, row {first_row + row + 1}", *BAD_VALUES[cause])
            for row in bad[:BAD_LINE_EXAMPLES].tolist()
            for cause, rows in faults.items()
            if rows[row]
        ]
        return Parsed(edges, filtered, int(empty_id), int(negative), len(bad), examples)

    def cells(self, batch: Any, columns: Sequence[int]) -> list[Cells]:
        arrays = [self._ids(batch, columns[0]), *(self._column(batch, at) for at in columns[1:])]
        return list(map(_cells, arrays))

    def _column(self, batch: Any, column: int) -> Any:
        if column >= self.head.width:
            return pa.repeat(self.head.partition[self.head.all_names[column]], len(batch))
        return _plain(batch.column(self.head.names[column]))

    def _holds(self, batch: Any, column: int, condition: Condition) -> NDArray[np.int8]:
        values = self._cast(self._column(batch, column), column, pa.large_string(), "values")
        values = values.fill_null("")
        return condition.comparison.holds_each(_bytes(values), _offsets(values))

    def _ids(self, batch: Any, column: int) -> Any:
        """Returns an array of integers, or else of text."""
        ids = self._column(batch, column)
        if pa.types.is_integer(ids.type):
            return ids
        if pa.types.is_floating(ids.type):
            numbers = ids.to_numpy(zero_copy_only=False)
            missing = np.isnan(numbers)
            whole = np.where(missing, 0, numbers)
            if (whole != np.trunc(whole)).any():
                return pa.array(numbers.astype(str), mask=missing).cast(pa.large_string())
            if (largest := float(np.abs(whole).max())) >= 2 << np.finfo(whole.dtype).nmant:
                raise inexact_id(self.place, str(largest))
            return pa.array(whole.astype(np.int64), mask=missing)
        ids = self._cast(ids, column, pa.large_string(), "ids")
        if _bytes(ids).max(initial=0) > 127:  # Parquet's reader does not check that text is UTF-8.
            ids.validate(full=True)
        return ids

    def _weights(self, batch: Any, column: int) -> NDArray[np.float32]:
        values = self._cast(self._column(batch, column), column, pa.float64(), "weights")
        with np.errstate(over="ignore"):
            return values.to_numpy(zero_copy_only=False).astype(np.float32)

    def _cast(self, values: Any, column: int, kind: Any, role: str) -> Any:
        try:
            return values if values.type == kind else values.cast(kind, safe=role == "ids")
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            cause = f"{self.head.label(column)} holds {excerpt(str(values.type))}, not {role}"
            raise UserError(self.place, cause, "Choose others with `columns`.") from None

    def _rest(self, batch: Any, columns: Columns) -> Any:
        import pyarrow.compute as pc

        def text(column: int) -> Any:
            values = self._column(batch, column)
            if pa.types.is_nested(values.type):
                values = pc.binary_join(
                    self._cast(values, column, pa.list_(pa.string()), "features"), ","
                )
            return self._cast(values, column, pa.string(), "features").fill_null("")

        others = [text(column) for column in range(self.head.width) if column not in columns.used]
        return pc.binary_join_element_wise(pa.repeat("", len(batch)), *others, "\t").cast(
            pa.large_string()
        )


def _plain(values: Any) -> Any:
    """Decodes a dictionary, and spells UUIDs as text."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    if values.type == pa.binary(16):
        coded = values.dictionary_encode()
        texts = [str(uuid.UUID(bytes=one)) for one in coded.dictionary.to_pylist()]
        return pa.array(texts, pa.large_string()).take(coded.indices)
    return values


def _texts(values: Any) -> Any:
    """The values as text, with null for NaN and for a type that has no text."""
    if pa.types.is_floating(values.type):
        values = pa.array(values.to_numpy(zero_copy_only=False), from_pandas=True)
    try:
        return values.cast(pa.large_string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return pa.nulls(len(values), pa.large_string())


def _cells(values: Any) -> Cells:
    import pyarrow.compute as pc

    if isinstance(values, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        lengths = pc.list_value_length(values).fill_null(0).to_numpy()
        if pa.types.is_floating(values.type.value_type) and lengths.any():
            width = int(np.bincount(lengths[lengths > 0]).argmax())
            vectors = np.full((len(values), width), np.nan, np.float32)
            whole = values.filter(lengths == width).flatten().to_numpy(zero_copy_only=False)
            vectors[lengths == width] = whole.reshape(-1, width)
            vectors[~np.isfinite(vectors).all(axis=1)] = np.nan
            return vectors
        items = _texts(_plain(values.flatten())).fill_null("")
        lists = pa.LargeListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths)]), items)
        mark, nothing = (pa.scalar(text, pa.large_string()) for text in (LIST_MARK, ""))
        joined = pc.binary_join_element_wise(pc.binary_join(lists, mark), nothing, mark)
        values = pc.if_else(lengths > 0, joined, nothing)
    texts = _texts(values).fill_null("")
    if _bytes(texts).max(initial=0) > 127:
        texts.validate(full=True)
    offsets = _offsets(texts)
    return Ids(_bytes(texts)[offsets[0] : offsets[-1]].copy(), offsets - offsets[0])


def _times(values: Any, order: DayOrder) -> NDArray[np.float64]:
    """Returns NaN for a time that cannot be read."""
    if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
        since = values.to_numpy(zero_copy_only=False) - np.datetime64(0, "s")
        return since / np.timedelta64(1, "s")
    if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        numbers = values.to_numpy(zero_copy_only=False).astype(np.float64)
        return np.where(np.isfinite(numbers), numbers, np.nan)
    texts = _texts(values).fill_null("")
    return cells_as_times(_bytes(texts), _offsets(texts), order)


def _shown(values: Any) -> list[str]:
    """A column's first values, roughly as a text file would have them."""
    try:
        values = _plain(values)
        if pa.types.is_temporal(values.type):
            values = values.cast(pa.string())
        return ["" if value is None else str(value) for value in values.to_pylist()]
    except (pa.ArrowException, ValueError, OverflowError):
        return ["?"] * len(values)  # A column that is not used may hold anything.


def _bytes(texts: Any) -> NDArray[np.uint8]:
    return np.frombuffer(texts.buffers()[2] or b"", np.uint8)


def _flags(values: Any) -> Flags:
    return values.fill_null(False).to_numpy(zero_copy_only=False)


def _equal(texts: Any, text: str) -> Flags:
    import pyarrow.compute as pc  # It is slow to import, and integer columns do not need it.

    return _flags(pc.equal(texts, text))


def _offsets(texts: Any) -> NDArray[np.uint64]:
    return np.frombuffer(texts.buffers()[1], np.uint64, len(texts) + 1, 8 * texts.offset)


def _missing(ids: Any) -> Flags:
    missing = _flags(ids.is_null()) if ids.null_count else np.zeros(len(ids), bool)
    if pa.types.is_integer(ids.type):
        return missing
    return missing | (np.diff(_offsets(ids)) == 0) | _equal(ids, "\\N")


def _long(ids: Any) -> Flags:
    if pa.types.is_integer(ids.type):
        return np.zeros(len(ids), bool)
    return np.diff(_offsets(ids)) > LONGEST_ID


def _add_ids(edges: EdgeBatch, end: int, ids: Any) -> None:
    if not len(ids):
        return
    if pa.types.is_signed_integer(ids.type):
        edges.add_signed(end, ids.to_numpy().astype(np.int64, copy=False))
    elif pa.types.is_integer(ids.type):
        edges.add_unsigned(end, ids.to_numpy().astype(np.uint64, copy=False))
    else:
        edges.add_texts(end, _bytes(ids), _offsets(ids))
