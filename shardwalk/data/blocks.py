"""Decodes a text file into blocks of whole rows, which any thread can then parse."""

import codecs
import contextlib
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import BinaryIO

from shardwalk._native import count_lines, open_lines
from shardwalk.config.reading import SEPARATORS, Separator
from shardwalk.data.files import InputFile
from shardwalk.data.shares import Cut, Miscut
from shardwalk.errors import ShardwalkError, UserError

BLOCK_CHARACTERS = 1 << 19
MAX_LINE_CHARACTERS = 1 << 20
_MAX_ROW_CHARACTERS = 8 * MAX_LINE_CHARACTERS
_LINE_END = re.compile(rb"\r?\n|\r(?=[^\n])")
_QUOTES = re.compile(rb'(?<!\\)"+')
# In these encodings, a byte's meaning depends on bytes far before it.
_STATEFUL = ("iso2022", "hz", "utf-7", "unicode-escape", "raw-unicode-escape")


@dataclass(frozen=True)
class Block:
    """Whole lines of one file."""

    text: str
    first_line: int
    """From 0."""
    stored_bytes: int
    is_last: bool = False

    def line(self, number: int) -> str:
        return self.text.split("\n", number + 1)[number]

    def without_lines(self, count: int) -> "Block":
        rest = "".join(self.text.split("\n", count)[count:])
        return replace(self, text=rest, first_line=self.first_line + count)


class Blocks(Iterator[Block]):
    """One reading of a text file. `stream` is the decompressed form of `stored`."""

    def __init__(self, file: InputFile, stream: BinaryIO, stored: BinaryIO, encoding: str) -> None:
        name = codecs.lookup(encoding).name
        self._file, self._encoding = file, encoding
        self.can_cut = stream is stored and not name.startswith(_STATEFUL)
        self.can_cut &= name.startswith("utf-8") or '\n"'.encode(name) == b'\n"'
        self._lines = _read_lines(file, stream, stored, encoding, range(file.size))
        self._next: Block | None = None
        self._open_row: Block | None = None
        self._data_line, self._separator = 0, ""

    def __next__(self) -> Block:
        block, self._next = self._next or next(self._lines, None), None
        if row := self._open_row:
            if block is None:
                raise Miscut
            if len(row.text) > _MAX_ROW_CHARACTERS:
                raise _too_long(self._file, row.first_line, "row", _MAX_ROW_CHARACTERS)
            block = replace(block, text=row.text + block.text, first_line=row.first_line)
            self._open_row = None
        if block is None:
            raise StopIteration
        if block.is_last or not self._separator:
            return block
        if not (lines := open_lines(block.text, self._separator)):
            return block
        self._open_row = block.without_lines(count_lines(block.text) - lines)
        return replace(block, text=block.text[: -len(self._open_row.text)])

    def with_even_quotes(self) -> Iterator[Block]:
        """Yields blocks that are likely to be whole rows, while the separator is not known."""
        for block in self:
            while block.text.count('"') % 2 and len(block.text) < MAX_LINE_CHARACTERS:
                if not (more := next(self, None)):
                    break
                size = block.stored_bytes + more.stored_bytes
                block = Block(block.text + more.text, block.first_line, size, more.is_last)
            yield block

    def put_back(self, block: Block, separator: Separator | None = None) -> None:
        """Says where the data starts. With the separator, no later block ends within quotes."""
        self._next, self._data_line = block, block.first_line
        if separator in ("comma", "semicolon", "pipe"):
            self._separator = SEPARATORS[separator][0]

    def narrow(self, cut: Cut) -> None:
        """Starts again, with only the rows of the cut."""
        self._next = self._open_row = None
        self._lines = self._lines_of(cut)

    def _lines_of(self, cut: Cut) -> Iterator[Block]:
        begin, end = (_row_start(self._file, at, self._separator) for at in (cut.begin, cut.end))
        skip, block = 0 if begin else self._data_line, Block("", 0, 0)
        with self._file.open_range(begin, end) as stored:
            for block in _read_lines(self._file, stored, stored, self._encoding, range(begin, end)):
                yield (
                    block.without_lines(skip - block.first_line)
                    if skip > block.first_line
                    else block
                )
        cut.lines = block.first_line + count_lines(block.text)
        if begin > end or (cut.lines < skip and end < self._file.size):
            raise Miscut


class BlockTable:
    """What the tables of all text formats share."""

    def __init__(self, file: InputFile, blocks: Blocks) -> None:
        self.file, self._blocks, self.can_cut = file, blocks, blocks.can_cut
        self.warnings: list[str] = []

    def narrow(self, cut: Cut) -> None:
        self._blocks.narrow(cut)


def _read_lines(
    file: InputFile, stream: BinaryIO, stored: BinaryIO, encoding: str, span: range
) -> Iterator[Block]:
    """The position of `stored`, which holds that span of the file, tells the progress."""
    is_utf8 = codecs.lookup(encoding).name == "utf-8"
    reader = io.TextIOWrapper(stream, "utf-8-sig" if is_utf8 else encoding)
    line, position, following = 0, span.start, ""
    while True:
        with reading_stream(file, is_packed=stream is not stored):
            try:
                start, rest = reader.read(BLOCK_CHARACTERS), reader.readline(MAX_LINE_CHARACTERS)
                text, following = "".join([following, start, rest]), reader.read(1)
            except UnicodeError:
                raise _not_text(file, encoding) from None
        if not text:
            return
        if len(rest) == MAX_LINE_CHARACTERS:
            raise _too_long(file, line + count_lines(text[:-1]), "line", MAX_LINE_CHARACTERS)
        if not (line or span.start) and "\0" in text:
            raise _not_text(file, encoding)
        is_last = not following and span.stop == file.size
        block = Block(text, line, stored.tell() - position, is_last)
        line, position = line + count_lines(text), stored.tell()
        yield block


def _row_start(file: InputFile, offset: int, separator: str) -> int:
    """Guesses where a row starts after the offset. The reader of the rows before checks it."""
    size = 1 << 16
    while 0 < offset < file.size:
        window = file.read(offset, min(file.size, offset + size))
        if start := _first_row(window, separator.encode()):
            return offset + start
        if len(window) < size or size > 4 * _MAX_ROW_CHARACTERS:
            return file.size
        size *= 4
    return offset


def _first_row(window: bytes, separator: bytes) -> int | None:
    """Finds a line's start whose next quote opens a field, and so does not close one."""
    ends, after = separator + b"\r\n", 0
    while line_end := _LINE_END.search(window, after):
        runs = _QUOTES.finditer(window, line_end.end()) if separator else ()
        run = next((run for run in runs if len(run[0]) % 2), None)
        if not run or (window[run.start() - 1] in ends and window[run.end() :][:1] not in ends):
            return line_end.end()
        after = run.end()
    return None


@contextlib.contextmanager
def reading_stream(file: InputFile, is_packed: bool) -> Iterator[None]:
    """Explains a damaged stream, for which each decompressor has its own exceptions."""
    with file.reading():
        try:
            yield
        except (ShardwalkError, MemoryError):
            raise
        except Exception as error:
            if isinstance(error, ConnectionError | TimeoutError) or getattr(error, "errno", None):
                raise
            remedy = (
                "Check that the file is whole" + ", and compressed as its name says" * is_packed
            )
            if file.suffix == ".lz4":
                remedy += ". Hadoop's .lz4 is not an lz4 frame: write gzip or Parquet there"
            raise UserError(file.path, f"cannot be read: {error}", f"{remedy}.") from None


def _too_long(file: InputFile, line: int, what: str, limit: int) -> UserError:
    cause = f"the {what} is longer than {limit:,} characters"
    return UserError(f"{file.path}, line {line + 1}", cause, "Check that this is the right file.")


def _not_text(file: InputFile, encoding: str) -> UserError:
    remedy = (
        "Set the `encoding` key to the file's own, such as utf-16 or cp1252. Save any other "
        "format as CSV or Parquet."
    )
    return UserError(file.path, f"this is not {encoding} text", remedy)
