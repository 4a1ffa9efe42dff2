"""Tells files, globs and URLs apart, and explains the failures of remote stores."""

import contextlib
import errno
import glob
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from shardwalk.errors import JobError, ShardwalkError, UserError
from shardwalk.events import log

Result = TypeVar("Result")
RETRY_PAUSES = (0.5, 2.0, 6.0)
# HTTP's "request timeout" and "too many requests".
_BUSY_STATUSES = (408, 429)


class StoreUnavailable(JobError):
    """A remote store failed in a way that may pass."""


def is_url(path: str) -> bool:
    return bool(re.match(r"(\w+::)*[A-Za-z][\w+.-]+://", path))


def local_matches(path: str) -> list[str]:
    """Returns the path if it exists, or else its matches. An existing folder is not a pattern."""
    root = path
    while not os.path.exists(root):
        root = os.path.dirname(root) or os.curdir
    if root == path:
        return [path]
    names = glob.glob(os.path.relpath(path, root), root_dir=root, recursive=True)
    return [os.path.join(root, name) for name in names if is_part(name)]


def is_part(relative: str) -> bool:
    """Whether a file is data by Spark's rule, which skips markers and unfinished files."""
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
    """Turns a remote store's failure into a UserError if a retry is useless, or else a JobError."""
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
        cause = f"cannot be reached: {str(error).rstrip('.') or type(error).__name__}"
        if _is_refusal(error):
            remedy = "Check the URL, and the credentials and endpoint in the environment."
            raise UserError(path, cause, remedy) from None
        remedy = "The store or the network may be down. Check the endpoint, and run this again."
        raise StoreUnavailable(path, cause, remedy) from None


def retrying(path: str, call: Callable[[], Result]) -> Result:
    """Makes a call to the store at `path`, and repeats it after a failure that may pass."""
    for pause in RETRY_PAUSES:
        try:
            with reaching(path):
                return call()
        except StoreUnavailable as error:
            log.info("%s %s. Trying again in %g s.", error.place, error.cause, pause)
            time.sleep(pause)
    with reaching(path):
        return call()


def _is_refusal(error: BaseException) -> bool:
    """Whether the store, or its client, understood the request and said no."""
    # fsspec reports a failed HTTP request as a missing file, and keeps the true cause.
    if isinstance(error, FileNotFoundError) and isinstance(error.__cause__, OSError | TimeoutError):
        return _is_refusal(error.__cause__)
    for one in (error.__cause__, error):
        if isinstance(status := getattr(one, "status", None), int):
            return status < 500 and status not in _BUSY_STATUSES
    if isinstance(error, OSError) and error.errno in (errno.EINVAL, errno.EPERM):
        return True
    # botocore is imported only by those who use S3.
    botocore = sys.modules.get("botocore.exceptions")
    no_keys = (botocore.NoCredentialsError, botocore.ParamValidationError) if botocore else ()
    wrong_name = (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError)
    return isinstance(error, (PermissionError, NotImplementedError, *wrong_name, *no_keys))
