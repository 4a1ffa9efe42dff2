"""Writes and reads the vector files of each output format, a piece at a time."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np

from shardwalk import _native
from shardwalk.arrays import Floats
from shardwalk.config.settings import OutputFormat
from shardwalk.ids import Ids
from shardwalk.parallel import Pool, chunks
from shardwalk.paths import missing_extra

Piece = tuple[Ids, Floats]
_FLOATS_PER_TASK = 1 << 17
_READ_BYTES = 1 << 24
_READ_FLOATS = _READ_BYTES // 4


class Writer(Protocol):
    """Appends vectors to the files of one output format."""

    def add(self, ids: Ids, values: Floats) -> None: ...

    def close(self) -> None: ...


def file_names(form: OutputFormat, node_type: str, relation: str) -> list[str]:
    if form == "graph4rec":
        return ["embedding.txt"]
    stem = f"{node_type}.{relation}" if relation else node_type
    suffixes = {"npy": ["npy", "ids.txt"], "word2vec": ["txt"]}.get(form, [form])
    return [f"{stem}.{suffix}" for suffix in suffixes]


def open_writer(form: OutputFormat, paths: list[Path], dim: int, pool: Pool) -> Writer:
    if form == "npy":
        return _Npy(paths[0], paths[1], dim)
    if form == "parquet":
        return _Parquet(paths[0], dim)
    return _Word2Vec(paths[0], dim, pool) if form == "word2vec" else _Text(paths[0], "\t", pool)


def read_pieces(form: OutputFormat, paths: list[Path], dim: int) -> Iterator[Piece]:
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(path.open("rb")) for path in paths]
        if form == "parquet":
            yield from _read_parquet(files[0], dim)
        elif form == "npy":
            np.lib.format.read_magic(files[0])
            np.lib.format.read_array_header_1_0(files[0])
            for ids, _ in _read_text(files[1], 0, "\t", 4 * _READ_FLOATS // dim):
                values = np.frombuffer(files[0].read(4 * dim * len(ids)), np.float32)
                yield ids, values.reshape(-1, dim)
        elif form == "word2vec":
            files[0].readline()
            yield from _read_text(files[0], dim, " ", _READ_BYTES)
        else:
            yield from _read_text(files[0], dim, "\t", _READ_BYTES)


def map_npy(paths: list[Path]) -> Piece:
    """Maps an npy file read-only, and reads its ids. The mapping outlives the file's deletion."""
    with paths[1].open("rb") as file:
        ids = Ids.join([ids for ids, _ in _read_text(file, 0, "\t", _READ_BYTES)])
    return ids, np.load(paths[0], mmap_mode="r").view(np.ndarray)


def pyarrow_parquet() -> tuple[Any, Any]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise missing_extra("output_format", "parquet", "pyarrow") from None
    return pyarrow, pyarrow.parquet


def _read_text(file: BinaryIO, dim: int, mark: str, block_bytes: int) -> Iterator[Piece]:
    while block := file.read(block_bytes):
        text, offsets, values = _native.parse_rows(block + file.readline(), dim, mark)
        yield Ids(text, offsets), values.reshape(len(offsets) - 1, dim)


def _read_parquet(file: BinaryIO, dim: int) -> Iterator[Piece]:
    pa, pq = pyarrow_parquet()
    for batch in pq.ParquetFile(file).iter_batches(max(1, _READ_FLOATS // dim)):
        _, offsets, text = (ids := batch["id"].cast(pa.large_string())).buffers()
        whole = Ids(
            np.frombuffer(text, np.uint8),
            np.frombuffer(offsets, np.uint64, ids.offset + len(ids) + 1),
        )
        values = batch["vector"].flatten().to_numpy()
        yield whole.slice(ids.offset, len(whole)), values.reshape(-1, dim)


class _Text:
    def __init__(self, path: Path, mark: str, pool: Pool) -> None:
        self._file, self._mark, self._pool = path.open("wb"), mark, pool

    def add(self, ids: Ids, values: Floats) -> None:
        def lines(rows: range) -> memoryview:
            some = ids.slice(rows.start, rows.stop)
            return _native.format_rows(
                some.text, some.offsets, values[rows.start : rows.stop], self._mark
            ).data

        for text in self._pool.stream(
            lines, chunks(0, len(ids), _FLOATS_PER_TASK // values.shape[1])
        ):
            self._file.write(text)

    def close(self) -> None:
        self._file.close()


class _Word2Vec:
    """Writes word2vec's text. Its first line counts the others, so those go aside first."""

    def __init__(self, path: Path, dim: int, pool: Pool) -> None:
        self._path, self._aside = path, path.with_suffix(".lines")
        self._lines, self._dim, self._count = _Text(self._aside, " ", pool), dim, 0

    def add(self, ids: Ids, values: Floats) -> None:
        self._lines.add(ids, values)
        self._count += len(ids)

    def close(self) -> None:
        self._lines.close()
        with self._path.open("wb") as file, self._aside.open("rb") as lines:
            file.write(f"{self._count} {self._dim}\n".encode())
            shutil.copyfileobj(lines, file, _READ_BYTES)
        self._aside.unlink()


class _Npy:
    def __init__(self, path: Path, ids_path: Path, dim: int) -> None:
        self._values, self._ids = path.open("wb"), ids_path.open("wb")
        self._dim, self._count = dim, 0
        self._write_header()

    def add(self, ids: Ids, values: Floats) -> None:
        self._values.write(np.ascontiguousarray(values).data)
        self._ids.write(ids.lines())
        self._count += len(ids)

    def close(self) -> None:
        with self._values, self._ids:
            self._write_header()

    def _write_header(self) -> None:
        """Rewrites the header, which numpy pads so that the count of rows can grow in place."""
        self._values.seek(0)
        description = {"descr": "<f4", "fortran_order": False, "shape": (self._count, self._dim)}
        np.lib.format.write_array_header_1_0(self._values, description)


class _Parquet:
    def __init__(self, path: Path, dim: int) -> None:
        self._pa, pq = pyarrow_parquet()
        pa = self._pa
        self._schema = pa.schema({"id": pa.string(), "vector": pa.list_(pa.float32(), dim)})
        self._writer = pq.ParquetWriter(path, self._schema, use_dictionary=False)

    def add(self, ids: Ids, values: Floats) -> None:
        pa = self._pa
        texts = pa.LargeStringArray.from_buffers(
            len(ids), pa.py_buffer(ids.offsets), pa.py_buffer(ids.text)
        )
        vectors = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        self._writer.write_table(pa.table([texts.cast(pa.string()), vectors], schema=self._schema))

    def close(self) -> None:
        self._writer.close()
