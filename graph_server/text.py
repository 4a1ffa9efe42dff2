"""Edge and node files as text."""

import codecs
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import TypeVar

from graph_server.files import InputFile
from shardwalk_core._native import BadLine, EdgeBatch, NodeBatch
from shardwalk_core.errors import UserError, excerpt

Batch = TypeVar("Batch")

BLOCK_CHARACTERS = 1 << 19
MAX_LINE_CHARACTERS = 1 << 20
_SEPARATOR_NAMES = {"\t": "tabs", ",": "commas", " ": "spaces"}


@dataclass(frozen=True)
class _Block:
    """Whole lines of one file."""

    file: InputFile
    number: int
    text: str
    stored_bytes: int


class _Text:
    def __init__(self, path: str, files: list[InputFile], encoding: str) -> None:
        self._path, self._files = path, files
        self._encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        self.size = sum(file.size for file in files)

    def __str__(self) -> str:
        return self._path

    def _blocks(self, file: InputFile) -> Iterator[_Block]:
        with file.open() as (stream, stored):
            reader = io.TextIOWrapper(stream, self._encoding)
            number = position = 0
            try:
                while text := reader.read(BLOCK_CHARACTERS):
                    rest = reader.readline(MAX_LINE_CHARACTERS)
                    block = _Block(file, number, text + rest, stored.tell() - position)
                    if len(rest) == MAX_LINE_CHARACTERS:
                        cause = f"the line is longer than {MAX_LINE_CHARACTERS:,} characters"
                        place = self._place(block, text.count("\n"))
                        raise UserError(place, cause, "Check that this is the right file.")
                    yield block
                    number, position = number + 1, position + block.stored_bytes
            except UnicodeError:
                cause = f"this is not {self._encoding.removesuffix('-sig')} text"
                remedy = "Set the `encoding` key to the file's own, such as utf-16 or cp1252."
                raise UserError(file.path, cause, remedy) from None

    def _first_line(self, file: InputFile) -> str:
        return next((text for b in self._blocks(file) if (text := b.text.lstrip())), "").partition(
            "\n"
        )[0]

    def _separator(self, file: InputFile) -> str:
        line = self._first_line(file).strip()
        return next((mark for mark in _SEPARATOR_NAMES if mark in line), "\t")

    def _parsed(
        self, parse: Callable[[_Block, str], Batch]
    ) -> Iterator[tuple[int, Callable[[], Batch]]]:
        for file in self._files:
            separator = self._separator(file)
            for block in self._blocks(file):
                yield block.stored_bytes, partial(parse, block, separator)

    def _place(self, block: _Block, line: int) -> str:
        # Lines are counted only now, so a good file never pays for it.
        earlier = islice(self._blocks(block.file), block.number)
        line += sum(other.text.count("\n") for other in earlier)
        return f"{block.file.path}, line {line + 1}"

    def _refuse(self, block: _Block, bad: BadLine, fields: str, separator: str) -> UserError:
        line = excerpt(block.text.split("\n")[bad.line])
        cause, remedy = {
            BadLine.Cause.FIELD_COUNT: (
                f"expected {fields} separated by {_SEPARATOR_NAMES[separator]}, but found {line}",
                "Correct or remove the line.",
            ),
            BadLine.Cause.MISSING_VALUE: (f"an id is missing in {line}", "Remove the line."),
            BadLine.Cause.BAD_WEIGHT: (
                f"the weight in {line} is not a finite number of 0 or more",
                "Correct it, or leave the third column out of the file.",
            ),
        }[bad.cause]
        return UserError(self._place(block, bad.line), cause, remedy)


class TextEdges(_Text):
    @cached_property
    def weighted(self) -> bool:
        for file in self._files:
            if line := self._first_line(file).strip():
                separator = self._separator(file)
                return len(line.rstrip(separator).split(separator.strip(" ") or None)) > 2
        return False

    def batches(self) -> Iterator[tuple[int, Callable[[], EdgeBatch]]]:
        return self._parsed(self._parse)

    def _parse(self, block: _Block, separator: str) -> EdgeBatch:
        batch = EdgeBatch()
        if bad := batch.parse(block.text, separator, self.weighted):
            fields = "two ids and a weight" if self.weighted else "two ids"
            raise self._refuse(block, bad, fields, separator)
        return batch


class TextNodes(_Text):
    def batches(self) -> Iterator[tuple[int, Callable[[], NodeBatch]]]:
        return self._parsed(self._parse)

    def _parse(self, block: _Block, separator: str) -> NodeBatch:
        batch = NodeBatch()
        if bad := batch.parse(block.text, separator):
            raise self._refuse(block, bad, "a type and an id", separator)
        return batch
