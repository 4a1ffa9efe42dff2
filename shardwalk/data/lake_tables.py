"""Keeps the dead files of Delta, Iceberg and Hudi tables from being read as parts.

Such a table keeps deleted and rewritten files in its folder, and only its log says which count.
"""

import os
import posixpath
from collections.abc import Collection
from typing import Any
from urllib.parse import unquote

from shardwalk.errors import UserError
from shardwalk.paths import is_url, missing_extra


def live_files(system: Any, folders: Collection[str], keys: Collection[str]) -> list[str]:
    """Filters the files that were found in `folders`, which may lie above or inside a table."""
    if not any(key.endswith((".parquet", ".avro", ".orc")) for key in keys):
        return list(keys)
    candidates = {*folders, *(posixpath.dirname(key) for key in keys)}
    live = set(keys)
    for root in sorted(set(map(_above_partitions, candidates))):
        if system.exists(f"{root}/_delta_log"):
            logged = _delta_files(system, root)
            live -= {key for key in keys if key.startswith(f"{root}/")} - logged
            if root in {folder.rstrip("/") for folder in folders}:
                _require_all(system, root, logged.difference(keys))
        elif name := _other_table(system, root):
            cause = f"this is part of an {name} table, whose folder also holds deleted rows"
            remedy = "Export the table's current rows as plain Parquet, or as a Delta table."
            raise UserError(_shown(system, root), cause, remedy)
    return [key for key in keys if key in live]


def _require_all(system: Any, root: str, unlisted: set[str]) -> None:
    """A glob may pass over some of a table's files, but none may be gone."""
    for key in sorted(unlisted):
        if not system.exists(key):
            cause = f"the Delta log lists {key.removeprefix(root + '/')}, which is not there"
            raise UserError(_shown(system, root), cause, "Check that the whole table was copied.")


def _above_partitions(folder: str) -> str:
    folder = folder.rstrip("/")
    while "=" in posixpath.basename(folder):
        folder = posixpath.dirname(folder)
    return folder


def _shown(system: Any, folder: str) -> str:
    return system.unstrip_protocol(folder).removeprefix("file://")


def _other_table(system: Any, root: str) -> str | None:
    parent, name = posixpath.split(root)
    if name in ("data", "metadata") and system.glob(f"{parent}/metadata/*.metadata.json"):
        return "Apache Iceberg"
    return "Apache Hudi" if system.exists(f"{root}/.hoodie") else None


def _delta_files(system: Any, root: str) -> set[str]:
    place = _shown(system, root)
    try:
        from deltalake import DeltaTable
        from deltalake.exceptions import DeltaError
    except ImportError:
        raise missing_extra(place, "delta", "deltalake") from None
    remedy = "Export the table's current rows as plain Parquet."
    # fsspec follows an http:// endpoint that the user has set, and so must the log's reader.
    is_plain_http = is_url(place) and os.environ.get("AWS_ENDPOINT_URL", "").startswith("http:")
    try:
        table = DeltaTable(place, storage_options={"allow_http": "true"} if is_plain_http else None)
        if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
            raise UserError(place, "this Delta table renames its columns by a mapping", remedy)
        features = table.protocol().reader_features or []
        if "deletionVectors" in features and table.deletion_vectors().read_all().num_rows:
            remedy = "Run `REORG TABLE ... APPLY (PURGE)` on it, or export it as plain Parquet."
            raise UserError(
                place, "this Delta table marks deleted rows in deletion vectors", remedy
            )
        paths = table.get_add_actions().column("path").to_pylist()
    except DeltaError as error:
        raise UserError(place, f"cannot be read as a Delta table: {error}", remedy) from None
    if any(is_url(path) or path.startswith(("/", "file:")) for path in paths):
        raise UserError(place, "this Delta table has files outside its folder", remedy)
    return {f"{root}/{unquote(path)}" for path in paths}
