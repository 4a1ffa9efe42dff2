"""The models. Each has one module, which is imported only when it is used."""

import importlib
import importlib.util

from shardwalk_core.errors import UserError
from trainer.step import Model

_MODULES = {
    "deepwalk": "walk_model",
    "node2vec": "walk_model",
    "metapath2vec": "walk_model",
    "lightgcn": "lightgcn",
}


def model_named(name: str) -> Model:
    model: Model = importlib.import_module(f"{__name__}.{_MODULES[name]}").MODEL
    return model


def require_trainable(name: str) -> None:
    """Checks without importing torch, which takes seconds."""
    if model_named(name).needs_torch and importlib.util.find_spec("torch") is None:
        remedy = "Install it with: pip install torch==2.13.0"
        raise UserError("model", f"{name} needs torch, which is not installed", remedy)
