"""Starts the product's programs with short leases, by forking a process that has imported them.

A lost process then costs a storm a fraction of a second, and not a quarter of a minute.
"""

import multiprocessing
import os
import runpy
import sys
import threading
from multiprocessing import forkserver
from multiprocessing.process import BaseProcess
from pathlib import Path
from unittest import mock

LEASE_SECONDS = 1.0
IMPORTED = [
    "chaos.short_leases",
    "graph_server.serve",
    "param_server.serve",
    "trainer.standalone",
    "shardwalk.cli.infer",
    "shardwalk.cli.run",
]


def start(folder: Path, module: str, *words: object) -> BaseProcess:
    """Do what `python -m module words` would do in the folder."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(IMPORTED)
    # A command sets these before it imports the libraries that read them.
    environment = {"OPENBLAS_NUM_THREADS": "1", "GRPC_DNS_RESOLVER": "native"}
    with mock.patch.dict(os.environ, environment, PYTHONPATH=str(Path(__file__).parents[1])):
        forkserver.ensure_running()
    process = context.Process(target=_run, args=(folder, module, list(map(str, words))))
    process.start()
    return process


def _run(folder: Path, module: str, words: list[str]) -> None:
    os.chdir(folder)
    with open("output.txt", "a") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    sys.argv = [module, *words]
    runpy.run_module(module, run_name="__main__")


def _exit_with_parent() -> None:
    """A storm that is itself killed must leave no server behind."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
