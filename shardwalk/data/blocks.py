"""Decodes a text file into blocks of whole rows, which any thread can then parse."""

import codecs
import contextlib
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from shardwalk._native import count_lines
from shardwalk.data.files import InputFile
from shardwalk.errors import ShardwalkError, UserError

BLOCK_CHARACTERS = 1 << 19
MAX_LINE_CHARACTERS = 1 << 20
_MAX_QUOTED_LINES = 1000


@dataclass(frozen=True)
class Block:
    """Whole rows of one file."""

    text: str
    first_line: int
    """From 0."""
    stored_bytes: int

    def line(self, number: int) -> str:
        return self.text.split("\n", number + 1)[number]

    def without_lines(self, count: int) -> "Block":
        rest = self.text.split("\n", count)[count:]
        return Block("".join(rest), self.first_line + count, self.stored_bytes)


def read_blocks(
    file: InputFile, stream: BinaryIO, stored: BinaryIO, encoding: str
) -> Iterator[Block]:
    """`stream` is the decompressed form of `stored`, whose position tells the progress."""
    is_utf8 = codecs.lookup(encoding).name == "utf-8"
    reader = io.TextIOWrapper(stream, "utf-8-sig" if is_utf8 else encoding)
    line = position = 0
    while True:
        with reading_stream(file, is_packed=stream is not stored):
            try:
                text = reader.read(BLOCK_CHARACTERS)
                text += _rest_of_row(reader, text, file, line)
            except UnicodeError:
                raise _not_text(file, encoding) from None
        if not text:
            return
        if not line and "\0" in text:
            raise _not_text(file, encoding)
        block = Block(text, line, stored.tell() - position)
        line, position = line + count_lines(text), stored.tell()
        yield block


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


def _rest_of_row(reader: io.TextIOWrapper, text: str, file: InputFile, line: int) -> str:
    pieces: list[str] = []
    quotes, added = text.count('"') if '"' in text else 0, 0
    while rest := reader.readline(MAX_LINE_CHARACTERS):
        if len(rest) == MAX_LINE_CHARACTERS:
            cause = f"the line is longer than {MAX_LINE_CHARACTERS:,} characters"
            place = f"{file.path}, line {line + count_lines(text) + len(pieces) + 1}"
            raise UserError(place, cause, "Check that this is the right file.")
        pieces.append(rest)
        quotes, added = quotes + rest.count('"'), added + len(rest)
        # After an odd number of quotes, the line end may lie inside a field.
        if quotes % 2 == 0 or len(pieces) >= _MAX_QUOTED_LINES or added > MAX_LINE_CHARACTERS:
            break
    return "".join(pieces)


def _not_text(file: InputFile, encoding: str) -> UserError:
    remedy = (
        "Set the `encoding` key to the file's own, such as utf-16 or cp1252. Save any other "
        "format as CSV or Parquet."
    )
    return UserError(file.path, f"this is not {encoding} text", remedy)
