"""Opens a compressed stream so that every member is read, and any damage is an error."""

import bz2
import importlib
import io
import lzma
import re
import sys
from collections.abc import Callable
from typing import Any, BinaryIO

_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_READ_BYTES = 1 << 16
# The suffixes of each codec, and the bytes that its files start with.
_CODECS = {
    (".gz", ".gzip"): rb"\x1f\x8b\x08",
    (".bz2",): rb"BZh[1-9](1AY&SY|\x17rE8P)",
    (".xz",): rb"\xfd7zXZ\0",
    (".lz4",): rb"\x04\x22\x4d\x18",
    (".zst", ".zstd"): rb"\x28\xb5\x2f\xfd",
}
SUFFIXES = tuple(suffix for suffixes in _CODECS for suffix in suffixes)


def codec_of(start: bytes, suffix: str) -> str | None:
    """Names the codec by its usual suffix. The first bytes count for more than the file's name."""
    by_bytes = (suffixes[0] for suffixes, magic in _CODECS.items() if re.match(magic, start))
    by_name = (suffixes[0] for suffixes in _CODECS if suffix in suffixes)
    return next(by_bytes, None) or next(by_name, None)


def decompressed(stored: BinaryIO, codec: str) -> BinaryIO:
    if codec in (".bz2", ".xz"):
        start = bz2.BZ2Decompressor if codec == ".bz2" else lzma.LZMADecompressor
        return io.BufferedReader(_Members(stored, start))
    if codec == ".zst":
        zstd = importlib.import_module(_ZSTD)
        # `zstd --long=31` needs a larger window than the library allows by default.
        return zstd.open(stored, "rb", options={zstd.DecompressionParameter.window_log_max: 31})
    return importlib.import_module("gzip" if codec == ".gz" else "lz4.frame").open(stored, "rb")


class _Members(io.RawIOBase):
    """Reads joined members. bz2.open and lzma.open end in silence at a damaged or padded one."""

    def __init__(self, stored: BinaryIO, start: Callable[[], Any]) -> None:
        self._stored, self._start, self._member = stored, start, start()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            data = b""
            if self._member.eof:
                data = self._member.unused_data.lstrip(b"\0")
                while not data:
                    if not (data := self._stored.read(_READ_BYTES)):
                        return 0
                    data = data.lstrip(b"\0")
                self._member = self._start()
            elif self._member.needs_input and not (data := self._stored.read(_READ_BYTES)):
                raise EOFError("the file ends before its compressed data does")
            if text := self._member.decompress(data, len(buffer)):
                buffer[: len(text)] = text
                return len(text)
