"""`shardwalk.fit`, which trains in the caller's process. docs/python.md describes it."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from shardwalk.config.loading import make_config
from shardwalk.data.frames import write_frame
from shardwalk.errors import ShardwalkError, UserError
from shardwalk.events import log, show_on_console
from shardwalk.pipeline import Runner, check_job, run_job
from shardwalk.serving.embeddings import Embeddings, load


def fit(
    edges: Any, model: str = "metapath2vec", *, verbose: bool = True, **settings: Any
) -> Embeddings:
    """Trains in this process. `settings` are config keys.

    `edges` is a path, a pandas or Arrow table or a scipy sparse matrix, from users to items, or a
    dict of these by relation, such as {"user2buy2item": buys}. Nothing is left on disk unless
    `save_dir` or `output_dir` is set.
    """
    # torch's idle threads would otherwise spin on the cores that the native kernels need.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if "etype2files" in settings:
        raise UserError("fit", "etype2files is set", "Pass it as the first argument.")
    with tempfile.TemporaryDirectory(prefix="shardwalk-") as scratch, _logging(verbose):
        files, spilled = _as_files(
            edges if isinstance(edges, Mapping) else {"user2item": edges}, Path(scratch)
        )
        folders = {key: os.path.join(scratch, key) for key in ("save_dir", "output_dir", "log_dir")}
        form = {} if "output_dir" in settings else {"output_format": "npy"}
        config = make_config(
            {"model": model, "etype2files": files} | folders | form | {"gate": None} | settings,
            Path(),
            lambda _: "fit",
        )
        try:
            check_job(config)
            return load(run_job(Runner(config)).embeddings)
        except ShardwalkError as error:
            place = error.place
            for path, name in spilled.items():
                place = place.replace(path, f"the table of {name}")
            raise type(error)(place, error.cause, error.remedy) from None


def _as_files(edges: Mapping[str, Any], scratch: Path) -> tuple[dict[str, str], dict[str, str]]:
    """Each relation's path, and the relation of each file that was written for it."""
    files = {}
    written: dict[int, tuple[str, str]] = {}
    for name, source in edges.items():
        if not isinstance(source, str | os.PathLike) and id(source) not in written:
            path = scratch / f"table-{len(written)}.parquet"
            write_frame(source, name, path)
            written[id(source)] = (str(path), name)
        files[name] = written[id(source)][0] if id(source) in written else os.fspath(source)
    return files, dict(written.values())


@contextlib.contextmanager
def _logging(verbose: bool) -> Iterator[None]:
    level, propagates = log.level, log.propagate
    handler = show_on_console(supervised=False)
    handler.setLevel(logging.INFO if verbose else logging.WARNING)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagates
