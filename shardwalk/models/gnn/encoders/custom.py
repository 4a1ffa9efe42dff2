"""A user's own encoder, from the file that the config names."""

import contextlib
import functools
import importlib.util
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

from torch import Tensor, nn

from shardwalk.config.settings import Config
from shardwalk.errors import UserError, nearest_hint
from shardwalk.models.gnn.model import EncoderSpec
from shardwalk.models.gnn.neighbours import Layer


class Custom(nn.Module):
    def __init__(self, shape: EncoderSpec) -> None:
        super().__init__()
        kind = users_class(shape.config)
        self._place = str(shape.config.encoder)
        with _blaming(self._place):
            self.inner = kind(shape.config.embed_size, len(shape.graph.directions), shape.layers)
        if any("running_" in name for name, _ in self.inner.named_buffers()):
            cause = "it keeps running statistics, which workers cannot share"
            raise UserError(self._place, cause, "Use LayerNorm, or pass track_running_stats=False.")

    def forward(self, x: Tensor, layers: Sequence[Layer]) -> Tensor:
        with _blaming(self._place):
            vectors = self.inner(x, layers)
        wanted = (layers[-1].size if layers else len(x), x.shape[1])
        if not isinstance(vectors, Tensor) or vectors.shape != wanted or vectors.dtype != x.dtype:
            found = (
                f"{vectors.dtype} of shape {tuple(vectors.shape)}"
                if isinstance(vectors, Tensor)
                else type(vectors).__name__
            )
            raise UserError(
                self._place,
                f"it gave {found}",
                f"Return float32 of shape (layers[-1].size, dim), here {wanted}.",
            )
        return vectors


def users_class(config: Config) -> type[nn.Module]:
    if not config.encoder:
        raise UserError(
            "encoder", "the checkpoint is of `model: custom`", "Use the config that trained it."
        )
    path, _, name = config.encoder.rpartition(":")
    if not Path(path).is_file():
        raise UserError(path, "there is no such file", "Every worker needs the encoder's file.")
    modules = {
        key: one
        for key, one in _contents(path, Path(path).stat().st_mtime_ns).items()
        if isinstance(one, type) and issubclass(one, nn.Module)
    }
    if name not in modules:
        raise UserError(
            path,
            f"it has no torch.nn.Module named {name}",
            nearest_hint(name, modules) if modules else "Define one.",
        )
    return modules[name]


@functools.cache
def _contents(path: str, _: int) -> dict[str, object]:
    spec = importlib.util.spec_from_file_location("shardwalk_encoder", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with _blaming(f"{path}:"):
        spec.loader.exec_module(module)
    return vars(module)


@contextlib.contextmanager
def _blaming(encoder: str) -> Iterator[None]:
    """A fault in the user's file is theirs to mend, and is named with its line."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        path = encoder.rpartition(":")[0]
        lines = [
            frame.lineno
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename == path
        ]
        place = f"{path}, line {lines[-1]}" if lines else encoder.rstrip(":")
        raise UserError(
            place,
            f"{type(error).__name__}: {error}".rstrip("."),
            "Correct the encoder. docs/models.md has an example.",
        ) from None
