"""What a path in a config may be: a file, a folder of parts, a glob or a URL."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator

from shardwalk.errors import JobError, ShardwalkError, UserError


def is_url(path: str) -> bool:
    return bool(re.match(r"(\w+::)*[A-Za-z][\w+.-]+://", path))


def local_matches(path: str) -> list[str]:
    """The path if it exists, or else what it matches. Folders that exist are no patterns."""
    root = path
    while not os.path.exists(root):
        root = os.path.dirname(root) or os.curdir
    if root == path:
        return [path]
    names = glob.glob(os.path.relpath(path, root), root_dir=root, recursive=True)
    return [os.path.join(root, name) for name in names if is_part(name)]


def is_part(relative: str) -> bool:
    """Spark's rule, which passes over markers, checksums and files still being written."""
    return not any(
        name.startswith(".")
        or (name.startswith("_") and "=" not in name)
        or name.endswith("._COPYING_")
        for name in relative.split("/")
    )


def missing_extra(place: object, extra: str, package: str) -> UserError:
    remedy = f"Install Shardwalk with its `{extra}` extra, or run `pip install {package}`."
    return UserError(place, f"this needs {package}, which is not installed", remedy)


@contextlib.contextmanager
def reaching(path: str) -> Iterator[None]:
    """Explains a remote store's failures, for which each client library has its own types."""
    try:
        yield
    except (ShardwalkError, MemoryError):
        raise
    except Exception as error:
        if not is_url(path):
            raise
        if isinstance(error, ImportError):
            if path.startswith(("s3://", "s3a://")):
                raise missing_extra(path, "s3", "s3fs") from None
            remedy = "Install the package that fsspec needs for it."
            raise UserError(path, f"cannot be opened: {error}", remedy) from None
        # A retry may get past a broken connection, but not past a wrong name or key.
        passing = any(re.search("Connect|Timeout", kind.__name__) for kind in type(error).__mro__)
        raise (JobError if passing else UserError)(
            path,
            f"cannot be reached: {str(error).rstrip('.') or type(error).__name__}",
            "Check the URL, and the credentials and endpoint in this machine's environment.",
        ) from None
