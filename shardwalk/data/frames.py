"""Writes edges that are in memory to a Parquet file, so that they are read as any other input."""

from pathlib import Path
from typing import Any

from shardwalk.errors import UserError
from shardwalk.paths import missing_extra


def write_frame(frame: Any, name: str, path: Path) -> None:
    """A table, or a sparse matrix whose ids are its row and column numbers."""
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise missing_extra(name, "parquet", "pyarrow") from None
    try:
        if hasattr(frame, "tocoo"):
            entries = frame.tocoo()
            frame = {
                "source": entries.row,
                "target": entries.col,
                "weight": entries.data.astype("float32"),
            }
        # A filtered pandas frame would bring its index along as a column.
        table = (
            pa.Table.from_pandas(frame, preserve_index=False)
            if hasattr(frame, "iloc")
            else pa.table(frame)
        )
        pq.write_table(table, path, compression="none")
    except (pa.ArrowException, AttributeError, TypeError, ValueError) as error:
        cause = f"this {type(frame).__name__} cannot be read as a table: {error}"
        remedy = "Pass a path, a sparse matrix, or a table whose columns each have one type."
        raise UserError(name, cause, remedy) from None
