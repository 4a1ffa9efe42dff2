"""Node embeddings from edge files, on CPUs."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardwalk.api import Embeddings, fit, load
    from shardwalk.errors import ShardwalkError
    from shardwalk.serving.nearest import Neighbour

__all__ = ["Embeddings", "Neighbour", "ShardwalkError", "fit", "load"]


def __getattr__(name: str) -> object:
    """The command line starts here too, and must not wait for numpy."""
    if name not in __all__:
        raise AttributeError(f"module 'shardwalk' has no attribute {name!r}")
    return getattr(importlib.import_module("shardwalk.api"), name)


def __dir__() -> list[str]:
    return __all__
