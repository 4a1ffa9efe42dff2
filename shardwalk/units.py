"""Reads and writes counts, sizes and durations as people write them."""

import re
from decimal import Decimal

_NUMBER = r"\s*(\d+\.?\d*(?:e\+?\d{1,2})?)\s*"
_COUNT_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}


def parse_count(text: str) -> int:
    """Reads `10B`, `1e10`, `20M` or `1,000,000`."""
    match = re.fullmatch(_NUMBER + "([kmbgt]?)", re.sub(r"[,_](?=\d{3})", "", text.lower()))
    if not match or (count := Decimal(match[1]) * _COUNT_SUFFIXES[match[2]]) % 1 or count < 1:
        raise ValueError(f"{text!r} is not a count such as 5000, 20M, 10B or 1e10")
    return int(count)


def parse_size(text: str) -> int:
    """Reads `64GiB`, `64Gi` or `64G` as powers of 1024, and `64GB` as powers of 1000."""
    match = re.fullmatch(_NUMBER + "([kmgt])(ib|i|b|)", text.lower())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 64GiB or 512MB")
    base = 1000 if match[3] == "b" else 1024
    return int(Decimal(match[1]) * base ** (1 + "kmgt".index(match[2])))


def _scaled(value: float, base: int, suffixes: list[str]) -> str:
    for suffix in suffixes[:-1]:
        if abs(value) < 999.5:
            return f"{value:.3g}{suffix}"
        value /= base
    return f"{value:.3g}{suffixes[-1]}"


def count_text(count: float) -> str:
    return _scaled(count, 1000, ["", "k", "M", "B", "T"])


def size_text(size: float) -> str:
    return _scaled(size, 1024, [" B", " KiB", " MiB", " GiB", " TiB", " PiB"])


def duration_text(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
