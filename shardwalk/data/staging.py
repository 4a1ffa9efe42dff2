"""Gives every input of `fit` a path, by writing those that are in memory to a scratch folder."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from shardwalk.config.schema import Relation
from shardwalk.data import frames
from shardwalk.data.files import is_data, list_files
from shardwalk.durable import writing_to
from shardwalk.errors import ShardwalkError, UserError
from shardwalk.paths import is_url


class Staging:
    """A scratch folder, and what each file in it stands for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._names: dict[str, str] = {}
        # A table that serves several relations is written once. Holding it keeps its id unique.
        self._tables: dict[tuple[int, str | None], tuple[Any, str]] = {}

    def path_of(self, source: Any, key: str, node_type: str | None = None) -> str:
        """Returns a path for a path, a table, or a list of them. `node_type` marks a node file."""
        if _is_path(source):
            return os.fspath(source)
        if (id(source), node_type) not in self._tables:
            path = self.folder / f"input-{len(self._tables)}"
            with explained(source, key), writing_to(self.folder, "TMPDIR"):
                self._tables[id(source), node_type] = (
                    source,
                    self._write(source, key, node_type, path),
                )
        return self._tables[id(source), node_type][1]

    def edges_path(self, edges: Any, key: str, relation: Relation, symmetry: bool) -> str:
        """Like `path_of`, but it also takes a Matrix or a Network."""
        if isinstance(edges, frames.Matrix | frames.Network):
            with explained(edges, key):
                edges = edges.columns(relation.source == relation.destination, symmetry)
        return self.path_of(edges, key)

    def with_paths(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Returns the settings, with a path in place of each table."""
        changed = dict(settings)
        for key in ("names", "ntype2files"):
            if isinstance(by_type := settings.get(key), Mapping):
                changed[key] = {
                    name: self.path_of(one, f"{key}.{name}", name if key == "ntype2files" else None)
                    for name, one in by_type.items()
                }
        if isinstance(by_type := settings.get("features"), Mapping):
            changed["features"] = {
                name: self.path_of(frames.as_catalogue(one), f"features.{name}")
                for name, one in by_type.items()
            }
        if settings.get("labels") is not None:
            changed["labels"] = self.path_of(settings["labels"], "labels")
        if isinstance(settings.get("eval"), Mapping):
            scoring = changed["eval"] = dict(settings["eval"])
            if (test := scoring.get("test")) is not None:
                with explained(test, "eval.test"):
                    test = frames.as_edges(test, bool(scoring.get("columns")))
                    if isinstance(test, frames.Matrix | frames.Network):
                        test = test.columns(one_type=None, symmetry=False)
                scoring["test"] = self.path_of(test, "eval.test")
            if scoring.get("labels") is not None:
                scoring["labels"] = self.path_of(scoring["labels"], "eval.labels")
        return changed

    def in_users_words(self, text: str) -> str:
        """Replaces each scratch path in a message with what it stands for."""
        if f"{self.folder}/input-" in text:
            for path in sorted(self._names, key=len, reverse=True):
                # The scratch file's format is our own choice, and says nothing of the user's table.
                text = text.replace(f"{path}: Parquet;", f"{path}:")
                text = text.replace(path, self._names[path])
        return text

    def _write(self, source: Any, key: str, node_type: str | None, path: Path) -> str:
        is_parts = isinstance(source, list | tuple) and all(map(_is_part, source)) and source
        if is_parts:
            path.mkdir()
            self._names[str(path)] = f"the list of {key}"
            for number, part in enumerate(source):
                folder = path / f"{number:06}"
                if _is_path(part):
                    self._link(os.fspath(part), folder)
                else:
                    self._write(part, f"{key}[{number}]", node_type, folder)
            return str(path)
        path = path.with_suffix(".parquet")
        self._names[str(path)] = f"the table of {key}"
        frames.write_table(source, path, node_type)
        return str(path)

    def _link(self, pattern: str, folder: Path) -> None:
        """Makes a path's files appear in `folder`. Local files are linked, and others copied."""
        path = pattern if is_url(pattern) else os.path.abspath(os.path.expanduser(pattern))
        files = list_files(path)
        if any(file.member for file in files):
            cause = "a file inside an archive or a workbook cannot be part of a list"
            raise UserError(pattern, cause, "Pass it alone, or read it into a frame first.")
        for number, file in enumerate(files):
            *parents, name = file.key.split("/")
            # A `key=value` folder holds the value of a partition column.
            partitions = [parent for parent in parents if "=" in parent]
            # A folder's reader would skip a name such as `_a.tsv`, though the caller asked for it.
            name = name if is_data(name) else f"part-{name}" if is_data(f"part-{name}") else "part"
            part = folder.joinpath(f"{number:06}", *partitions, name)
            part.parent.mkdir(parents=True)
            if is_url(path):
                with file.reading(), file.open() as stored, part.open("wb") as copy:
                    shutil.copyfileobj(stored, copy)
            else:
                part.symlink_to(file.key)
            self._names[str(part)] = file.path


@contextlib.contextmanager
def staged() -> Iterator[Staging]:
    """Gives tables a path for a while, and keeps those paths out of errors."""
    with tempfile.TemporaryDirectory(prefix="shardwalk-") as scratch:
        staging = Staging(Path(scratch))
        try:
            yield staging
        except ShardwalkError as error:
            parts = map(staging.in_users_words, (error.place, error.cause, error.remedy))
            raise type(error)(*parts) from None


@contextlib.contextmanager
def explained(source: Any, key: str) -> Iterator[None]:
    """Turns a failure to convert the caller's object into a UserError that names its key."""
    try:
        yield
    except (TypeError, ValueError) as error:
        cause = f"this {type(source).__name__} cannot be read as a table: {str(error).rstrip('.')}"
        remedy = "Pass a path, a table, an array, a list of pairs, a matrix or a networkx graph."
        raise UserError(key, cause, remedy) from None


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _is_part(source: Any) -> bool:
    return _is_path(source) or hasattr(type(source), "__arrow_c_stream__")
