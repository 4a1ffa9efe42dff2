"""Tells a file's format by its first bytes, its name or the `format` key, and opens its reader."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import Protocol

from shardwalk.config.reading import Format, ReadOptions
from shardwalk.data import compression
from shardwalk.data.bad_rows import CellBlock, Piece
from shardwalk.data.blocks import Blocks, reading_stream
from shardwalk.data.columns import Columns, ColumnSpec
from shardwalk.data.files import InputFile
from shardwalk.data.graph_text import AdjacencyTable, MatrixMarketTable
from shardwalk.data.head import Head
from shardwalk.data.records import JsonLinesTable, NetworkxTable
from shardwalk.data.shares import Cut
from shardwalk.data.text import TextTable
from shardwalk.errors import UserError
from shardwalk.paths import missing_extra

_START_BYTES = 512
_TEXT_SUFFIXES: dict[str, Format] = {
    ".adjlist": "adjacency",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".mtx": "mtx",
}
_TEXT_STARTS: dict[Format, str] = {
    "mtx": r"(?i:%%?MatrixMarket)",
    "jsonl": r'\s*\{\s*"',
    "networkx": r"(#.*\n)*[^\s,]+[ ,\t][^\s,]+[ ,\t]\{('.*)?\} *(\n|$)",
}
_UNREAD_BYTES = {
    "an ORC file": rb"ORC[\0-\x08\x0a-\x1f]",
    "an Avro file": rb"Obj\x01\x02|Obj\x01\x04|Obj\x01\x06",
    "an Arrow or Feather file": rb"ARROW1\0|FEA1\0|\xff\xff\xff\xff",
    "an SQLite database": rb"SQLite format 3\0",
    "a DuckDB database": rb".{8}DUCK.\0",
    "a NumPy array": rb"\x93NUMPY",
    "a Python pickle": rb"\x80[\x02-\x05]",
    "an HDF5 file": rb"\x89HDF",
    "a MATLAB file": rb"MATLAB \d\.\d MAT",
    "an R data file": rb"RD[AX][23]\n|X\n\0\0\0",
    "a Hadoop SequenceFile": rb"SEQ[\x04-\x06]",
    "a tar archive": rb".{257}ustar(\0|  \0)",
    "a 7z archive": rb"7z\xbc\xaf",
    "a RAR archive": rb"Rar!\x1a",
    "a PDF document": rb"%PDF-",
    "a zip file or a workbook that is compressed again, or has no suffix": rb"PK\x03\x04",
    "an old Excel workbook that has no .xls suffix": rb"\xd0\xcf\x11\xe0",
    "a Parquet file that is compressed again": rb"PAR1\x15",
}
_UNREAD_TEXT = {
    "a Git LFS pointer, not the file that it points to": r"version https://git-lfs",
    "GraphML": r"(<\?xml[^>]*>\s*)?<graphml",
    "GEXF": r"(<\?xml[^>]*>\s*)?<gexf",
    "a web page": r"(?i:<!doctype html|<html)",
    "XML": r"<\?xml",
    "GML": r"(Creator [^\n]*\s*)?graph\s*\[",
    "Graphviz DOT": r"(strict )?(di)?graph( [^\n{]*)? ?\{\s*\n",
    "a Pajek network": r"(?i:\*(vertices|network) )",
    "one JSON document, not JSON Lines": r'\[\s*[\[{]\s*["\d{]|\{\s*\n\s*"|\{"[^"]*":\s*\[\s*[\[{]',
    "one JSON document with an object for each column": r'\{"[^"]*":\s*\{"\d+":',
}
_JSON_ARRAY = r'\[\s*["\d-][^\]\n]*,[^\]\n]*(\]\s*(\n|$)|$)'
_UNREAD_SUFFIXES = {
    ".snappy": "Snappy data",
    ".deflate": "Hadoop's deflate data",
    ".lzo": "LZO data",
}


class Table(Protocol):
    """One reading of one file. Its str() names the format and, for text, the dialect."""

    file: InputFile
    head: Head
    warnings: list[str]
    """What may have been misread. Reading the pieces can add to it."""
    can_cut: bool

    def narrow(self, cut: Cut) -> None:
        """Makes pieces() start again and read only that cut, if the file `can_cut`."""

    def pieces(self, columns: Columns) -> Iterator[Piece]: ...

    def cells(self, columns: Sequence[int]) -> Iterator[CellBlock]:
        """Reads some of the file's own columns as they are. The first of them holds ids."""


@contextlib.contextmanager
def open_table(
    file: InputFile, spec: ColumnSpec, options: ReadOptions, lead: Head | None
) -> Iterator[Table]:
    """`lead` is the head of the input's first part, whose header may serve this part too."""
    with contextlib.ExitStack() as stack:
        with reading_stream(file, is_packed=False):
            stored = stream = stack.enter_context(file.open())
            start = stored.read(_START_BYTES)
            stored.seek(0)
        # Hive's Parquet parts have no suffix.
        if start.startswith(b"PAR1\x15") or file.suffix == ".parquet":
            try:
                from shardwalk.data.parquet import ParquetTable
            except ImportError:
                raise missing_extra(file.path, "parquet", "pyarrow") from None
            yield ParquetTable(file, stored)
            return
        if codec := compression.codec_of(start, file.suffix):
            with reading_stream(file, is_packed=True):
                stream = compression.decompressed(stored, codec)
                start = stream.peek(_START_BYTES)[:_START_BYTES]  # type: ignore[attr-defined]
        given = spec.format or _format_by_name(file)
        _refuse_unread(file, start, given, spec)
        blocks = Blocks(file, stream, stored, "utf-8" if file.is_sheet else options.encoding)
        if first := next(blocks, None):
            blocks.put_back(first)
        match _text_format(first.text if first else "", given):
            case "adjacency":
                yield AdjacencyTable(file, blocks, spec, options)
            case "mtx":
                yield MatrixMarketTable(file, blocks, spec, options)
            case "jsonl":
                yield JsonLinesTable(file, blocks)
            case "networkx":
                yield NetworkxTable(file, blocks)
            case _:
                yield TextTable(file, blocks, spec, options, lead)


def _text_format(text: str, given: Format | None) -> Format:
    if not text:
        return "text"
    if given == "text" or given == "adjacency":
        return given
    for name, start in _TEXT_STARTS.items():
        if re.match(start, text[: 1 << 16]):
            return name
    return given or "text"


def _format_by_name(file: InputFile) -> Format | None:
    key = os.path.splitext(file.key)[0] if file.suffix in compression.SUFFIXES else file.key
    return _TEXT_SUFFIXES.get(os.path.splitext(key)[1].lower())


def _refuse_unread(file: InputFile, start: bytes, given: Format | None, spec: ColumnSpec) -> None:
    names = [name for name, magic in _UNREAD_BYTES.items() if re.match(magic, start, re.DOTALL)]
    if given not in ("text", "adjacency", "jsonl"):
        text = start.decode("utf-8-sig", "replace").lstrip()
        names += [name for name, pattern in _UNREAD_TEXT.items() if re.match(pattern, text)]
        if not names and re.match(_JSON_ARRAY, text):
            head = Head((), [[line] for line in text.splitlines()], 1)
            raise UserError(file.path, "each line is a JSON array", spec.adjacency_advice(head))
    if name := next(iter(names), _UNREAD_SUFFIXES.get(file.suffix)):
        remedy = "Shardwalk does not read that. Write the rows as CSV, Parquet or JSON Lines."
        raise UserError(file.path, f"this is {name}", remedy)
