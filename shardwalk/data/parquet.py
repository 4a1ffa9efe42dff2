"""Reads a Parquet file in batches of rows, and only the columns that are needed."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from shardwalk.data.arrow_rows import ArrowRows, head_of
from shardwalk.data.bad_rows import CellBlock, Parsed, Piece
from shardwalk.data.columns import Columns
from shardwalk.data.files import InputFile
from shardwalk.data.head import SAMPLE_ROWS
from shardwalk.errors import UserError

BATCH_ROWS = 1 << 16
_BUFFER_BYTES = 1 << 20


class ParquetTable:
    """One reading of a Parquet file."""

    def __init__(self, file: InputFile, stored: BinaryIO) -> None:
        self.file = file
        self.warnings: list[str] = []
        with self._reading():
            self._parquet = pq.ParquetFile(
                stored,
                # Without a buffer size, a whole row group is read at once.
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            first = next(self._parquet.iter_batches(SAMPLE_ROWS, use_threads=False), None)
            self.head = head_of(self._parquet.schema_arrow.names, first, file.partitions)
        self._rows = ArrowRows(file.path, self.head)

    def __str__(self) -> str:
        return "Parquet"

    def pieces(self, columns: Columns) -> Iterator[Piece]:
        names = self._rows.names(columns)
        rows, size, row = self._parquet.metadata.num_rows, self.file.size, 0
        with self._reading():
            for batch in self._parquet.iter_batches(BATCH_ROWS, columns=names, use_threads=False):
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
