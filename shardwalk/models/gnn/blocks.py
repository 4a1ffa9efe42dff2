"""The sparse matrices that carry vectors from one layer of a graph network to the next."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from shardwalk import _native
from shardwalk.arrays import Floats, RowArray, aligned_zeros
from shardwalk.machine import instruction_set
from shardwalk.parallel import Pool

Entries = tuple[RowArray, RowArray, Floats]
"""The rows, columns and values of some entries of a sparse matrix."""


class Matrix(Protocol):
    """A sparse matrix that can multiply a dense one."""

    @property
    def rows(self) -> int: ...

    def times(self, dense: Floats, base: Floats, pool: Pool) -> Floats:
        """Return base + self · dense. `base` may have fewer rows than the result."""


@dataclass(frozen=True)
class Sparse:
    """A matrix that is held in memory, and multiplied by the native kernel."""

    native: _native.SparseMatrix

    @staticmethod
    def of(rows: int, columns: int, pieces: list[Entries]) -> "Sparse":
        at_rows, at_columns, values = (np.concatenate(side) for side in zip(*pieces, strict=True))
        return Sparse(_native.SparseMatrix(rows, columns, at_rows, at_columns, values))

    @property
    def rows(self) -> int:
        return self.native.rows

    def transposed(self) -> "Sparse":
        return Sparse(self.native.transposed())

    def times(self, dense: Floats, base: Floats, pool: Pool) -> Floats:
        result = aligned_zeros(self.rows, dense.shape[1], np.empty)
        parts, kernels = 2 * pool.threads, instruction_set()
        if result.size:
            pool.each(
                lambda part: self.native.multiply(dense, base, result, part, parts, kernels),
                range(parts),
            )
        return result


@dataclass(frozen=True)
class Block:
    """One layer's matrix, with its transpose for the backward pass.

    It sums a wider set of nodes into a narrower one, which is the first rows of the wider.
    """

    matrix: Matrix
    transposed: Matrix

    @staticmethod
    def of(rows: int, columns: int, pieces: list[Entries]) -> "Block":
        matrix = Sparse.of(rows, columns, pieces)
        return Block(matrix, matrix.transposed())
