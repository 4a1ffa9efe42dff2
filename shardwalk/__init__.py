"""Node embeddings from edge files, on CPUs."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardwalk.api import fit
    from shardwalk.errors import ShardwalkError
    from shardwalk.serving.embeddings import Embeddings, load
    from shardwalk.serving.results import Neighbour

__all__ = ["Embeddings", "Neighbour", "ShardwalkError", "fit", "load"]

_MODULES = {
    "Embeddings": "serving.embeddings",
    "Neighbour": "serving.results",
    "ShardwalkError": "errors",
    "fit": "api",
    "load": "serving.embeddings",
}


def __getattr__(name: str) -> object:
    """Imports a name on first use, so that `load` needs no trainer and --help needs no numpy."""
    if name not in _MODULES:
        raise AttributeError(f"module 'shardwalk' has no attribute {name!r}")
    return getattr(importlib.import_module(f"shardwalk.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
