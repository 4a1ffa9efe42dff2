"""Divides an input's bytes among the processes that read it together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from shardwalk.data.files import InputFile
from shardwalk.parallel import even_split

Value = TypeVar("Value")

# Each reader of a file reads its start too, so a cut nearer than this to an end is not worth it.
MIN_CUT_BYTES = 1 << 20


class Readers:
    """The processes that share the reading. This one is alone, and `graph.team.Team` is not."""

    rank, size = 0, 1
    cuts_files = True

    def gather(self, value: Value, kind: type[Value]) -> list[Value]:
        """Returns every reader's value, by rank. All must make the same calls in the same order."""
        return [value]

    def name(self, rank: int) -> str:
        return "this process"


ALONE = Readers()


class Miscut(Exception):
    """A text file was cut within a row, so the readers must start again and take whole files."""


@dataclass
class Cut:
    """One reader's bytes of a file. Both neighbours move a bound to the same row's start."""

    file: InputFile
    begin: int
    end: int
    lines: int = 0
    """The lines that were read. Those of a cut that starts within the file count from there."""

    @property
    def has_middle(self) -> bool:
        """The reader of a file's middle takes all of a file that cannot be cut."""
        return 2 * self.begin <= self.file.size < 2 * self.end


def share_of(files: Sequence[InputFile], readers: Readers) -> Iterator[InputFile | Cut]:
    """Lays the files end to end, and yields what lies in this reader's equal part of them."""
    sizes = [max(1, file.size) for file in files]
    own, first = even_split(sum(sizes), readers.rank, readers.size), 0
    for file, size in zip(files, sizes, strict=True):
        margin = MIN_CUT_BYTES if readers.cuts_files and file.can_seek else size
        begin, end = (_bound(at - first, size, margin) for at in (own.start, own.stop))
        first += size
        if begin < end:
            yield file if end - begin == size else Cut(file, begin, end)


def _bound(offset: int, size: int, margin: int) -> int:
    if margin <= offset <= size - margin:
        return offset
    return 0 if 2 * offset <= size else size
