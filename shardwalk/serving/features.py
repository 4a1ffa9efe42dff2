"""Turns the rows of a catalogue into vectors, by a linear model that a published folder holds.

A view is one way of seeing a row: as the TF-IDF of one column's words, say, or as the pairs of its
genres and its decade. A row's vector is the sum of a linear map of each view.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import Floats
from shardwalk.csr import Csr
from shardwalk.data.catalogue import Catalogue, Column, FeatureSpec
from shardwalk.formats.manifest import require_known_format
from shardwalk.machine import instruction_set
from shardwalk.parallel import chunks
from shardwalk.serving.terms import Numbers, Terms, binned, cut

FORMAT_VERSION = 1
BINS, VECTOR = "bins", "vector"
Part = tuple[int, str]
"""A column's number, and `BINS`, `VECTOR`, or a name that `terms.cut` gives."""
# A standardised value is clipped, so that an outlier cannot outweigh a row's other features.
_MAX_DEVIATIONS = 6
_BYTES_AT_ONCE = 1 << 20


class Rows:
    """Some rows of a catalogue. Each column is cut into terms once, when a view first needs it."""

    def __init__(self, columns: Sequence[Column], rows: NDArray[np.integer]) -> None:
        self.columns, self.count = [take_rows(column, rows) for column in columns], len(rows)
        self._cut: dict[int, tuple[dict[str, Terms], Numbers | None]] = {}

    def cut(self, column: int) -> tuple[dict[str, Terms], Numbers | None]:
        if column not in self._cut:
            self._cut[column] = cut(self.columns[column])
        return self._cut[column]


@dataclass(frozen=True)
class View:
    """The features of one part, or of pairs of two parts' terms, and what was fitted for them."""

    parts: tuple[Part, ...]
    arrays: dict[str, NDArray[Any]]

    @property
    def is_dense(self) -> bool:
        return self.parts[0][1] == VECTOR

    @property
    def width(self) -> int:
        return len(self.arrays["axes" if self.is_dense else "keys"])

    def features(self, rows: Rows) -> Csr | Floats:
        """Return the features of each row. Their length is about 1."""
        if self.is_dense:
            return self.standardised(rows) @ self.arrays["axes"].T
        return self._tf_idf(self.terms(rows))

    def standardised(self, rows: Rows) -> Floats:
        values = rows.columns[self.parts[0][0]].numbers - self.arrays["means"]
        values = (values / self.arrays["deviations"]).clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)
        return np.nan_to_num(values).astype(np.float32)

    def terms(self, rows: Rows) -> Terms:
        found = []
        for column, name in self.parts:
            terms, numbers = rows.cut(column)
            if name == BINS and numbers is not None:
                found.append(binned(numbers, self.arrays[f"quantiles {column}"]))
            else:
                found.append(terms[name])
        return found[0].crossed(found[1]) if found[1:] else found[0]

    def _tf_idf(self, terms: Terms) -> Csr:
        """An unknown term has no feature, but it counts in the row's length as a rare one does."""
        keys, idf = self.arrays["keys"], self.arrays["idf"]
        rows, count = terms.rows, len(terms.counts)
        places = np.searchsorted(keys, terms.keys).clip(max=len(keys) - 1)
        is_known = keys[places] == terms.keys
        known = Csr.of_pairs(rows[is_known], places[is_known], count)
        unknown = np.bincount(rows[~is_known], minlength=count) * idf[-1] ** 2
        values, rows = idf[known.indices], known.rows.astype(np.intp)
        lengths = np.sqrt(np.bincount(rows, values**2, count) + unknown)
        return Csr(known.offsets, known.indices, (values / lengths[rows]).astype(np.float32))


class _Header(msgspec.Struct, frozen=True):
    """What a model's file holds beside its arrays."""

    format_version: int
    specs: list[FeatureSpec] = []
    views: list[tuple[Part, ...]] = []
    scale: float = 1.0
    is_centred: bool = False


@dataclass(frozen=True)
class FeatureModel:
    """Predicts the vectors of one node type. `weights` has a matrix for each of the `views`."""

    specs: list[FeatureSpec]
    """How the columns were read. `read_catalogue` takes them, to read new rows alike."""
    intercept: Floats
    metric: Floats
    """The length of `vector @ metric` is the typical size of that vector's scores."""
    views: list[View] = field(default_factory=list)
    weights: list[Floats] = field(default_factory=list)
    scale: float = 1.0
    """It gives predicted vectors their fair place beside trained ones."""
    is_centred: bool = False
    """Whether vectors are scaled about the intercept. Scaling does not lift a negative score."""

    @staticmethod
    def file_name(node_type: str) -> str:
        return f"{node_type}.features.safetensors"

    def vectors(self, catalogue: Catalogue) -> Floats:
        """Return a vector for each row of a catalogue that was read with `specs`."""
        columns, every_row = catalogue.columns, np.arange(len(catalogue.ids))
        pieces = [self.predict(Rows(columns, rows)) for rows in in_pieces(columns, every_row)]
        return np.concatenate([np.empty((0, len(self.intercept)), np.float32), *pieces])

    @property
    def centre(self) -> Floats:
        return self.intercept * self.is_centred

    def predict(self, rows: Rows) -> Floats:
        result = np.tile(self.intercept - self.centre, (rows.count, 1))
        for view, weights in zip(self.views, self.weights, strict=True):
            features = view.features(rows)
            if isinstance(features, Csr):
                assert features.weights is not None
                entries = (features.rows, features.indices, features.weights)
                result += multiply(_native.SparseMatrix(rows.count, view.width, *entries), weights)
            else:
                result += features @ weights
        # Features tell a direction more surely than a length, so lengths are evened out by half.
        sizes = np.linalg.norm(result @ self.metric, axis=1, keepdims=True)
        return self.centre + result * (np.float32(self.scale) / np.sqrt(sizes.clip(1e-30)))

    def encode(self) -> bytes:
        header = _Header(
            FORMAT_VERSION,
            self.specs,
            [view.parts for view in self.views],
            self.scale,
            self.is_centred,
        )
        arrays = {"header": np.frombuffer(msgspec.json.encode(header), np.uint8)}
        for number, (view, weights) in enumerate(zip(self.views, self.weights, strict=True)):
            for name, array in (view.arrays | {"weights": weights}).items():
                arrays[f"{number}/{name}"] = np.ascontiguousarray(array)
        return safetensors.numpy.save(
            arrays | {"intercept": self.intercept, "metric": np.ascontiguousarray(self.metric)}
        )

    @staticmethod
    def decode(data: bytes) -> "FeatureModel":
        stored = safetensors.numpy.load(data)
        header = msgspec.json.decode(stored["header"].tobytes(), type=_Header)
        require_known_format("the model of the features", header.format_version, FORMAT_VERSION)
        views = [View(parts, {}) for parts in header.views]
        for key, array in stored.items():
            number, _, name = key.partition("/")
            if name:
                views[int(number)].arrays[name] = array
        weights = [view.arrays.pop("weights") for view in views]
        return FeatureModel(
            header.specs,
            stored["intercept"],
            stored["metric"],
            views,
            weights,
            header.scale,
            header.is_centred,
        )


def multiply(matrix: _native.SparseMatrix, dense: Floats) -> Floats:
    """Return a sparse product, computed on this thread."""
    result = np.empty((matrix.rows, dense.shape[1]), np.float32)
    matrix.multiply(dense, dense[:0], result, 0, 1, instruction_set())
    return result


def _row_bytes(columns: Sequence[Column]) -> float:
    """Return the mean size of a row's cells."""
    total = sum(one.numbers.nbytes + len(one.texts.text) for one in columns)
    return 8 * len(columns) + total / max(1, len(columns[0].present))


def in_pieces(columns: Sequence[Column], rows: NDArray[np.intp]) -> Iterator[NDArray[np.intp]]:
    """Cut some rows into pieces that are small enough to be turned into terms at once."""
    for span in chunks(0, len(rows), 1 + int(_BYTES_AT_ONCE / _row_bytes(columns))):
        yield rows[span.start : span.stop]


def take_rows(column: Column, rows: NDArray[np.integer]) -> Column:
    """Return some rows of a column."""
    present = column.present[rows]
    if column.spec.kind == "categories":
        every = np.arange(len(column.texts), dtype=np.uint32)
        texts = column.texts.take(Csr.of_sizes(column.counts, every).take(rows).indices)
        return Column(column.spec, present, texts=texts, counts=column.counts[rows])
    if column.spec.kind in ("text", "category"):
        return Column(column.spec, present, texts=column.texts.take(rows))
    return Column(column.spec, present, column.numbers[rows])
