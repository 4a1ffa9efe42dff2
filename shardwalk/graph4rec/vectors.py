"""Reads Graph4Rec's embeddings: lines of `id<TAB>v1 v2 …`, with no manifest."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from shardwalk import _native
from shardwalk.arrays import Floats
from shardwalk.errors import UserError, excerpt
from shardwalk.ids import Ids
from shardwalk.paths import reaching

# This is far more than 4,096 values of 30 characters need. It is also the size of a block.
LONGEST_LINE = 1 << 22
_REMEDY = "Each line must be an id, a tab, and the same count of numbers with spaces between."


def files_at(place: Path) -> list[Path]:
    """Returns the file itself, or a folder's embedding.txt, or else its numbered parts."""
    if place.is_file():
        return [place]
    if (whole := place / "embedding.txt").exists():
        return [whole]
    return sorted(part for part in place.glob("part-*") if re.fullmatch(r"part-\d+", part.name))


def count_columns(files: list[Path]) -> int:
    for file in files:
        for first_line, block in _blocks(file):
            if line := block.lstrip().partition("\n")[0]:
                columns = max(1, len(line.partition("\t")[2].split()))
                _parsed(file, first_line, block, columns)
                return columns
    raise UserError(files[0], "there are no vectors here", "Name the output of an infer step.")


def read(file: Path, columns: int) -> Iterator[tuple[Ids, Floats]]:
    return (_parsed(file, first_line, block, columns) for first_line, block in _blocks(file))


def _blocks(file: Path) -> Iterator[tuple[int, str]]:
    """Yields blocks of whole lines, each with the number of its first line."""
    first_line = 1
    with reaching(str(file)), file.open(encoding="utf-8-sig") as text:
        try:
            while block := text.read(LONGEST_LINE):
                rest = text.readline(LONGEST_LINE)
                if len(rest) == LONGEST_LINE:
                    cause = f"a line is longer than {LONGEST_LINE:,} characters"
                    raise UserError(file, cause, _REMEDY)
                yield first_line, (block := block + rest)
                first_line += block.count("\n")
        except UnicodeDecodeError:
            raise UserError(file, "this is not UTF-8 text", "Save it as UTF-8.") from None


def _parsed(file: Path, first_line: int, block: str, columns: int) -> tuple[Ids, Floats]:
    try:
        return _rows(block, columns)
    except ValueError:
        for number, line in enumerate(block.split("\n"), first_line):
            try:
                _rows(line, columns)
            except ValueError:
                cause = f"{excerpt(line)} is not an id and {columns} finite values"
                raise UserError(f"{file}, line {number}", cause, _REMEDY) from None
        raise


def _rows(block: str, columns: int) -> tuple[Ids, Floats]:
    lines = "".join(f"{line}\n" for line in map(str.strip, block.split("\n")) if line)
    text, offsets, values = _native.parse_rows(lines.encode(), columns, "\t")
    ids = Ids(text, offsets)
    if len(ids) != lines.count("\n") or not np.isfinite(values).all():
        raise ValueError("a line has no tab, or a value is not finite")
    return ids, values.reshape(-1, columns)
