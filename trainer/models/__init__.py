"""The models. Each has one module, which is imported only when it is used."""

import importlib

from trainer.step import Model

_MODULES = {"deepwalk": "walk_model", "node2vec": "walk_model", "metapath2vec": "walk_model"}


def model_named(name: str) -> Model:
    model: Model = importlib.import_module(f"{__name__}.{_MODULES[name]}").MODEL
    return model
