"""Reads the small files that people type: configs, address lists and tokens."""

from pathlib import Path

from shardwalk.errors import UserError

MAX_BYTES = 1 << 20


def read_typed_file(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(path, f"cannot be read: {error.strerror}", "Check the path.") from None
    except UnicodeError:
        remedy = "Save it as UTF-8. The `encoding` key applies to data files only."
        raise UserError(path, "this file is not UTF-8 text", remedy) from None
    if len(text) > MAX_BYTES:
        raise UserError(path, "this file is larger than 1 MiB", "Check that it is the right file.")
    return text
