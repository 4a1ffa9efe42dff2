"""Reads a Parquet file in batches of rows, and only the columns that are needed."""

import contextlib
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from shardwalk.data.arrow_rows import ArrowRows, head_of
from shardwalk.data.bad_rows import CellBlock, Parsed, Piece
from shardwalk.data.columns import Columns
from shardwalk.data.files import InputFile
from shardwalk.data.head import SAMPLE_ROWS
from shardwalk.data.shares import Cut
from shardwalk.errors import UserError

BATCH_ROWS = 1 << 16
_BUFFER_BYTES = 1 << 20
# Arrow reads this far past a column of a file from an old writer.
_PADDING_BYTES = 100


def _opened(stored: BinaryIO, metadata: Any = None) -> Any:
    return pq.ParquetFile(
        stored,
        metadata=metadata,
        # Without a buffer size, a whole row group is read at once.
        buffer_size=_BUFFER_BYTES,
        pre_buffer=False,
        page_checksum_verification=True,
    )


class ParquetTable:
    """One reading of a Parquet file."""

    can_cut = True

    def __init__(self, file: InputFile, stored: BinaryIO) -> None:
        self.file = file
        self.warnings: list[str] = []
        with self._reading():
            self._parquet = _opened(stored)
            first = next(self._parquet.iter_batches(SAMPLE_ROWS, use_threads=False), None)
            self.head = head_of(self._parquet.schema_arrow.names, first, file.partitions)
        self._rows = ArrowRows(file.path, self.head)
        self._groups, self._first_row = range(self._parquet.num_row_groups), 0

    def __str__(self) -> str:
        return "Parquet"

    def narrow(self, cut: Cut) -> None:
        """Takes the row groups whose middle rows are as far into the file as the cut is."""
        metadata = self._parquet.metadata
        groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        firsts = list(accumulate((group.num_rows for group in groups), initial=0))
        middles = [(a + b) * self.file.size // (2 * firsts[-1] + 1) for a, b in pairwise(firsts)]
        self._groups = range(bisect_left(middles, cut.begin), bisect_left(middles, cut.end))
        self._first_row = firsts[self._groups.start]
        chunks = [groups[n].column(at) for n in self._groups for at in range(metadata.num_columns)]
        if chunks and self.file.fetch:
            begin = min(one.dictionary_page_offset or one.data_page_offset for one in chunks)
            end = max(
                (one.dictionary_page_offset or one.data_page_offset) + one.total_compressed_size
                for one in chunks
            )
            stored = self.file.open_range(begin, min(self.file.size, end + _PADDING_BYTES))
            self._parquet = _opened(stored, metadata)

    def pieces(self, columns: Columns) -> Iterator[Piece]:
        names = self._rows.names(columns)
        rows, size, row = self._parquet.metadata.num_rows, self.file.size, self._first_row
        if not self._groups:
            return
        with self._reading():
            for batch in self._parquet.iter_batches(BATCH_ROWS, self._groups, names, False):
                share = size * (row + len(batch)) // rows - size * row // rows
                yield share, partial(self._parse, batch, row, columns)
                row += len(batch)

    def cells(self, columns: Sequence[int]) -> Iterator[CellBlock]:
        names = sorted({self.head.names[at] for at in columns})
        with self._reading():
            for batch in self._parquet.iter_batches(BATCH_ROWS, columns=names, use_threads=False):
                yield self._rows.cells(batch, columns), None

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except (pa.ArrowException, OSError, KeyError) as error:
            cause = f"cannot be read as Parquet: {str(error).strip().rstrip('.')}"
            raise UserError(self.file.path, cause, "Check that the file is whole.") from None

    def _parse(self, batch: Any, first_row: int, columns: Columns) -> Parsed:
        with self._reading():
            return self._rows.parse(batch, first_row, columns)
