"""Finds the files behind an input path, opens them, and tells when they have changed."""

import contextlib
import functools
import io
import os
import re
import stat
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, BinaryIO
from urllib.parse import unquote, urlsplit

import fsspec
import xxhash

from shardwalk.data import compression, lake_tables
from shardwalk.errors import JobError, UserError
from shardwalk.formats.summary import digest
from shardwalk.paths import is_part, is_url, local_matches, reaching, retrying
from shardwalk.redaction import without_secrets

PARALLEL_REQUESTS = 8
SAMPLE_BYTES = 1 << 16
_REQUEST_BYTES = 1 << 24
# This holds the first block of a text file.
_SKIM_BYTES = 9 << 16
_NOT_DATA = re.compile(
    r"(?i:(readme|licen[cs]e)(\.(txt|rst|html|pdf))?|thumbs\.db|desktop\.ini)|~\$.*|.*~"
    r"|.*\.(md|crc|md5|sha1|sha256|tmp|temp|partial|crdownload|inprogress|bak)"
)
_COPY_MARK = re.compile(r"( ?\(\d+\)|( -)?[ _][Cc]opy( \d+)?| \(copy\))+$")
_TABLE_SUFFIXES = (".tsv", ".csv", ".txt", ".parquet", ".jsonl", ".json", ".xlsx", ".zip")

Opener = Callable[[], AbstractContextManager[BinaryIO]]
Fetch = Callable[[int, int], bytes]


@dataclass(frozen=True)
class InputFile:
    """A file on a disk, in an object store or inside an archive."""

    key: str
    """Its name within its file system, without a URL's query."""
    path: str
    """Its name in messages, which holds no password or signature."""
    size: int
    version: str
    """Changes whenever the file is written. It is empty if the store has no such mark."""
    open: Opener = field(compare=False, repr=False)
    """Gives the bytes as they are stored, with seek()."""
    fetch: Fetch | None = field(default=None, compare=False, repr=False)
    """Gets a range of bytes in one request, on any thread. Only an object store's files have it."""
    member: str = ""
    """The file or sheet inside it that the input's path names, if any."""
    is_sheet: bool = False
    """It is a workbook's sheet, which is given as UTF-8 CSV whatever the config says of text."""
    can_seek: bool = True
    """False inside an archive, where a seek unpacks all that comes before."""

    @property
    def is_versioned(self) -> bool:
        return bool(self.version)

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.key)[1].lower()

    @cached_property
    def partitions(self) -> dict[str, str]:
        """The names and values of the `key=value` folders that it lies in."""
        pairs = (folder.partition("=") for folder in self.key.split("/")[:-1])
        return {
            unquote(key): "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            for key, equals, value in pairs
            if equals and key
        }

    def read(self, begin: int, end: int) -> bytes:
        """Stored bytes, without the large block that an open remote file fetches."""
        if self.fetch:
            data = self.fetch(begin, end)
            # A server that knows no ranges sends the whole file.
            return data[begin:end] if len(data) == self.size else data
        with self.reading(), self.open() as stored:
            stored.seek(begin)
            return stored.read(end - begin)

    def open_range(self, begin: int, end: int) -> BinaryIO:
        """Opens the file at `begin`. No byte outside the range is fetched, or can be read."""
        step = _REQUEST_BYTES if self.fetch else _SKIM_BYTES
        return _ranged(self.fetch or self.read, self.size, self.path, range(begin, end), step)

    @cached_property
    def skimmed(self) -> "InputFile":
        """The same file for those who want only its first rows, and so fetch little at a time."""
        if not self.fetch:
            return self
        fetch, whole = functools.lru_cache(16)(self.fetch), range(self.size)
        return replace(self, open=partial(_ranged, fetch, self.size, self.path, whole, _SKIM_BYTES))

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Names the file if its disk or store fails."""
        try:
            with reaching(self.path):
                yield
        except OSError as error:
            remedy = "Check that the file is there, and may be read."
            raise UserError(self.path, f"cannot be read: {error.strerror}", remedy) from None


def list_files(path: str) -> list[InputFile]:
    """The file itself, the parts anywhere under a folder, or what a glob matches, in order."""
    try:
        files = retrying(path, lambda: _remote_files(path) if is_url(path) else _local_files(path))
    except OSError as error:
        remedy = "Check that it is there, and may be read."
        raise UserError(error.filename, f"cannot be read: {error.strerror}", remedy) from None
    return checked_parts(files, path)


def is_data(relative: str) -> bool:
    """Whether a file in a folder is a part, and not a marker, a note or an unfinished copy."""
    return is_part(relative) and not _NOT_DATA.fullmatch(relative.rpartition("/")[2])


def checked_parts(files: list[InputFile], path: str) -> list[InputFile]:
    """Sorts the files, and refuses two that are the same part, in another form or copied."""
    if not files:
        remedy = "Notes, temporary files and names that start with `.` or `_` are passed over."
        raise UserError(path, "this folder holds no data file", remedy)
    by_stem: dict[str, InputFile] = {}
    by_origin: dict[tuple[str, int], InputFile] = {}
    for file in sorted(files, key=lambda file: file.key):
        stem = file.key
        while stem.lower().endswith(compression.SUFFIXES + _TABLE_SUFFIXES):
            stem = stem.rpartition(".")[0]
        twin = by_stem.setdefault(stem, file)
        if twin.key == file.key:
            # A file manager's copy has another name, but the same size.
            twin = by_origin.setdefault((_COPY_MARK.sub("", stem), file.size), file)
        if twin.key != file.key:
            cause = f"{twin.path} lies beside it, so the same rows may be read twice"
            remedy = "Remove or rename one of them, or choose the files with a glob."
            raise UserError(file.path, cause, remedy)
    return list(by_stem.values())


def content_digest(files: list[InputFile]) -> str:
    """A cheap digest of the files, which is the same for copies on different machines."""
    return digest(sorted(samples_of(files)))


def version_digest(files: list[InputFile], sample_bytes: int = 1 << 10) -> str:
    """A digest that changes once any of the files is written, even to the same size and date."""
    # An object's ETag already depends on its content, so it needs no request.
    untagged = [file for file in files if not file.version.startswith("etag")]
    marks = [(file.key, file.member, file.size, file.version) for file in files]
    return digest([marks, samples_of(untagged, sample_bytes)])


def checksum_of(file: InputFile) -> str:
    """A digest of every byte."""
    content = xxhash.xxh3_64()
    with file.reading(), file.open() as stored:
        while data := stored.read(_SKIM_BYTES):
            content.update(data)
    return content.hexdigest()


def samples_of(files: list[InputFile], count: int = SAMPLE_BYTES) -> list[str]:
    """For each file, a digest of its size and of that many bytes at both its ends."""

    def sample(file: InputFile) -> str:
        return (_remembered_sample if file.version.startswith("etag") else _sample)(file, count)

    if not all(file.fetch for file in files):
        return list(map(sample, files))
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        return list(pool.map(sample, files))


def _sample(file: InputFile, count: int) -> str:
    ranges = [(0, count), (file.size - count, file.size)]
    if file.size <= 2 * count:
        ranges = [(0, file.size)] if file.size else []
    ends = b"".join(file.read(begin, end) for begin, end in ranges)
    return xxhash.xxh3_64_hexdigest(ends, seed=file.size)


_remembered_sample = functools.lru_cache(1 << 16)(_sample)


def _local_files(path: str) -> list[InputFile]:
    matches = local_matches(path)
    if not matches:
        archive = path
        while not os.path.exists(archive):
            archive = os.path.dirname(archive) or os.curdir
        if os.path.isfile(archive):
            return [replace(_local_files(archive)[0], member=os.path.relpath(path, archive))]
        remedy = "A relative path is looked for beside the config, then in the working folder."
        raise UserError(path, "no such file or folder", remedy)
    is_named = matches == [path] and os.path.isfile(path)
    if matches != [path]:
        matches = [name for name in matches if is_data(os.path.basename(name))]
    tops = [name if os.path.isdir(name) else os.path.dirname(name) for name in matches]
    files, folders = {}, set()
    while matches:
        found = os.stat(name := matches.pop())
        if stat.S_ISREG(found.st_mode):
            version = f"{found.st_ino} {found.st_mtime_ns} {found.st_ctime_ns}"
            files[name] = InputFile(name, name, found.st_size, version, partial(_open_local, name))
        elif not stat.S_ISDIR(found.st_mode):
            cause = "this is a pipe or a device, and inputs are read more than once"
            raise UserError(name, cause, "Write the data to a file.")
        elif (found.st_dev, found.st_ino) not in folders:  # A link may lead back.
            folders.add((found.st_dev, found.st_ino))
            matches += [os.path.join(name, part) for part in os.listdir(name) if is_data(part)]
    if is_named:
        return list(files.values())
    return [files[key] for key in lake_tables.live_files(fsspec.filesystem("file"), tops, files)]


def _open_local(name: str) -> BinaryIO:
    return open(name, "rb")


def _remote_files(url: str) -> list[InputFile]:
    system, root = fsspec.core.url_to_fs(url)
    system.invalidate_cache()
    try:
        matches = {root: system.info(root)}
    except FileNotFoundError as error:
        if error.__cause__ and root.startswith("http") and "*" not in root:
            raise
        fixed = re.split(r"[^/]*[*?[]", root)[0]
        found = system.glob(root, detail=True).items()
        matches = {key: info for key, info in found if is_data(key.removeprefix(fixed))}
    if not matches:
        raise UserError(url, "no such file or folder", "Check the URL.")
    if root in matches and matches[root]["type"] != "directory":
        return [_remote_file(system, root, matches[root])]
    parts: dict[str, dict[str, Any]] = {}
    tops = []
    for match, described in matches.items():
        is_folder = described["type"] == "directory"
        tops.append(match if is_folder else match.rpartition("/")[0])
        found = (system.find(match, detail=True) if is_folder else {match: described}).items()
        parts |= {k: v for k, v in found if not k.endswith("/") and is_data(k.removeprefix(match))}
    live = lake_tables.live_files(system, tops, parts)
    return [_remote_file(system, key, parts[key]) for key in live]


def _remote_file(system: Any, name: str, info: dict[str, Any]) -> InputFile:
    path = without_secrets(system.unstrip_protocol(name))
    key = name
    if name.startswith(("http://", "https://")):
        url = urlsplit(name)
        key = url.netloc.rpartition("@")[2] + url.path
    if info.get("size") is None:
        return _downloaded(system, name, key, path)
    etag = info.get("ETag") or info.get("etag")
    marks = ("mtime", "LastModified", "last_modified", "Last-Modified", "created")
    dates = [str(info[mark]) for mark in marks if info.get(mark)]
    version = f"etag {etag}" if etag else " ".join(dates)
    if not system.async_impl:
        return InputFile(key, path, info["size"], version, partial(system.open, name, "rb"))

    def fetch(begin: int, end: int) -> bytes:
        return retrying(path, lambda: system.cat_file(name, start=begin, end=end))

    def opened() -> BinaryIO:
        return _ranged(fetch, info["size"], path, range(info["size"]), _REQUEST_BYTES)

    return InputFile(key, path, info["size"], version, opened, fetch)


def _downloaded(system: Any, name: str, key: str, path: str) -> InputFile:
    """Copies a file whose server gives no length, since readers need its size and must seek."""
    copy = tempfile.NamedTemporaryFile(prefix="shardwalk-")  # noqa: SIM115
    content = xxhash.xxh3_64()
    with system.open(name, "rb", block_size=0) as stream:
        while data := stream.read(_REQUEST_BYTES):
            content.update(data)
            copy.write(data)
    copy.flush()
    # The copy is deleted when the last reference to this function goes.
    return InputFile(key, path, copy.tell(), content.hexdigest(), lambda: _open_local(copy.name))


def _ranged(fetch: Fetch, size: int, path: str, within: range, step: int) -> BinaryIO:
    return io.BufferedReader(_RangeReader(fetch, size, path, within, step))


class _RangeReader(io.RawIOBase):
    """Reads an object in large ranges, each one request that can be repeated if it fails."""

    def __init__(self, fetch: Fetch, size: int, path: str, within: range, step: int) -> None:
        self._fetch, self._size, self._path = fetch, size, path
        self._position, self._origin, self._end = within.start, within.start, within.stop
        self._blocks: dict[int, bytes] = {}
        self._block_bytes = step

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, self._size)[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        if not self._origin <= self._position < self._end:
            return 0
        begin = self._position - (self._position - self._origin) % self._block_bytes
        end = min(self._end, begin + self._block_bytes)
        block = self._blocks.pop(begin, None) or self._fetch(begin, end)
        if len(block) == self._size:  # A server that knows no ranges sends the whole file.
            begin, self._origin, self._block_bytes = 0, 0, self._size
        elif len(block) != end - begin:
            remedy = "Run again once it is complete."
            raise JobError(self._path, "the file changed while it was being read", remedy)
        # Parquet reads several columns side by side, so the last few blocks are kept.
        self._blocks = dict([*self._blocks.items(), (begin, block)][-4:])
        data = memoryview(block)[self._position - begin : self._end - begin][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
