"""Cuts the cells of a catalogue's column into terms, each of which is known by a 64-bit hash.

Published models store those hashes, so the way that they are computed must never change.
"""

import unicodedata
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwalk.data.catalogue import Column
from shardwalk.ids import Ids

Keys = NDArray[np.uint64]
Numbers = NDArray[np.float64]
_Places = NDArray[np.intp]
RANKS = 16
"""A number is ranked among this many quantiles."""
# The width and the shift of each set of bins, in ranks. Close numbers share most of their bins.
_BINS = np.array([(8, 0), (8, 4), (4, 0), (4, 2), (2, 1), (1, 0)])
# A word's prefix stands in for its stem.
_PREFIX_LETTERS = 4
_MAX_DIGITS = 15
# A row's terms beyond these many take no part in pairs with another column's.
_MAX_CROSSED = 8
_SPACE, _LETTER, _DIGIT, _UNSPACED = range(4)


@dataclass(frozen=True)
class Terms:
    """The terms of some rows. Row i has the next `counts[i]` of the keys."""

    counts: _Places
    keys: Keys

    @staticmethod
    def one_each(keys: Keys) -> "Terms":
        return Terms(np.ones(len(keys), np.intp), keys)

    @property
    def rows(self) -> _Places:
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def crossed(self, other: "Terms") -> "Terms":
        """Return a term for each pair of one of a row's terms here and one of its terms there."""
        ours, theirs = (np.minimum(one.counts, _MAX_CROSSED) for one in (self, other))
        counts = ours * theirs
        left, right = np.divmod(_places_within(counts), np.repeat(theirs, counts))
        left += np.repeat(np.cumsum(self.counts) - self.counts, counts)
        right += np.repeat(np.cumsum(other.counts) - other.counts, counts)
        return Terms(counts, _mixed(self.keys)[left] + other.keys[right])


def cut(column: Column) -> tuple[dict[str, Terms], Numbers | None]:
    """Return a column's terms for each way of cutting it, and any number that each cell has."""
    match column.spec.kind:
        case "text":
            return _cut_text(column.texts)
        case "category":
            # A missing value is a category of its own.
            return {"categories": Terms.one_each(_hashes_of(column.texts))}, None
        case "categories":
            terms = Terms(column.counts.astype(np.intp), _hashes_of(column.texts))
            combined = Terms.one_each(_run_sums(terms.keys, terms.counts))
            return {"categories": terms, "combination": combined}, None
        case "number" | "date":
            # Things that cost exactly the same are often of one kind, so the value is a term too.
            numbers = column.numbers.astype(np.float64) + 0.0
            bits = np.where(column.present, numbers, np.inf).view(np.uint64)
            return {"value": Terms.one_each(bits)}, numbers
    return {}, None


def binned(numbers: Numbers, quantiles: Numbers) -> Terms:
    """Return the bins that each number falls in. A missing number has bins of its own."""
    ranks = np.where(np.isnan(numbers), 2 * RANKS, np.searchsorted(quantiles, numbers))
    bins = (ranks[:, None] + _BINS[:, 1]) // _BINS[:, 0] * len(_BINS) + np.arange(len(_BINS))
    return Terms(np.full(len(numbers), len(_BINS)), bins.ravel().astype(np.uint64))


def _cut_text(texts: Ids) -> tuple[dict[str, Terms], Numbers]:
    """A text's number is its last, such as a film's year or the size of a pack."""
    # A cell may hold line breaks, so a zero byte ends each.
    text = np.where(texts.text == 0, np.uint8(32), texts.text)
    joined = np.insert(text, texts.offsets[1:].astype(np.intp), 0).tobytes()
    folded = unicodedata.normalize("NFKC", joined.decode(errors="replace")).casefold()
    codes = np.frombuffer(folded.encode("utf-32-le"), np.uint32)
    kinds = _kinds_of(codes)
    # In a script that has no spaces, each character is a word, and pairs of them carry the sense.
    is_break = np.diff(kinds, prepend=np.int8(_SPACE)).astype(bool) | (kinds == _UNSPACED)
    breaks = np.flatnonzero(is_break)
    is_word = kinds[breaks] != _SPACE
    starts, sizes = breaks[is_word], np.diff(breaks, append=len(codes))[is_word]
    rows = np.searchsorted(np.flatnonzero(codes == 0), starts)
    counts, words = np.bincount(rows, minlength=len(texts)), _hashes(codes, starts, sizes)
    firsts = np.flatnonzero(rows[1:] == rows[:-1])
    terms = {
        "words": Terms(counts, words),
        "prefixes": Terms(counts, _hashes(codes, starts, np.minimum(sizes, _PREFIX_LETTERS))),
        "pairs": Terms((counts - 1).clip(0), _mixed(words[firsts]) + words[firsts + 1]),
    }
    last = np.flatnonzero((kinds[starts] == _DIGIT) & (sizes <= _MAX_DIGITS))
    last = last[np.diff(rows[last], append=-1) != 0]
    places = _places_within(sizes[last])
    digits = codes[np.repeat(starts[last], sizes[last]) + places] - np.uint64(ord("0"))
    powers = (np.repeat(sizes[last], sizes[last]) - 1 - places).astype(np.uint64)
    numbers = np.full(len(texts), np.nan)
    numbers[rows[last]] = _run_sums(digits * np.uint64(10) ** powers, sizes[last])
    return terms, numbers


def _kinds_of(codes: NDArray[np.uint32]) -> NDArray[np.int8]:
    kinds = np.zeros(int(codes.max(initial=0)) + 1, np.int8)
    kinds[codes] = 1
    for code in np.flatnonzero(kinds):
        kinds[code] = _kind_of(chr(code))
    return kinds[codes]


def _kind_of(character: str) -> int:
    if "0" <= character <= "9":
        return _DIGIT
    if unicodedata.category(character)[0] not in "LMN":
        return _SPACE
    script = unicodedata.name(character, "").partition(" ")[0]
    is_unspaced = script in ("THAI", "LAO", "KHMER", "MYANMAR")
    return _UNSPACED if is_unspaced or unicodedata.east_asian_width(character) == "W" else _LETTER


def _hashes_of(values: Ids) -> Keys:
    offsets = values.offsets.astype(np.intp)
    return _hashes(values.text, offsets[:-1], np.diff(offsets))


def _hashes(codes: NDArray[np.unsignedinteger], starts: _Places, sizes: _Places) -> Keys:
    """Hash each run of codes, as the sum of a hash of each code and its place in the run."""
    places = _places_within(sizes)
    marked = places.astype(np.uint64) << np.uint64(32) | codes[np.repeat(starts, sizes) + places]
    return _run_sums(_mixed(marked), sizes)


def _places_within(sizes: _Places) -> _Places:
    """Number the members of each of some consecutive runs from 0."""
    return np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)


def _run_sums(values: Keys, sizes: _Places) -> Keys:
    sums, ends = np.cumulative_sum(values, include_initial=True), np.cumsum(sizes)
    return sums[ends] - sums[ends - sizes]


def _mixed(bits: Keys) -> Keys:
    for _ in range(2):
        bits = bits * np.uint64(0x9E3779B97F4A7C15)
        bits ^= bits >> np.uint64(29)
    return bits
