"""Loads a user's own encoder from the file that the config names, and checks what it returns."""

import contextlib
import functools
import sys
import traceback
import types
from collections.abc import Iterator, Sequence
from pathlib import Path

import xxhash
from torch import Tensor, nn

from shardwalk.config.settings import Config
from shardwalk.errors import UserError, nearest_hint
from shardwalk.models.gnn.encoders.base import Encoder, EncoderSpec
from shardwalk.models.gnn.neighbours import Layer

ENCODER_FACT = "the encoder's file"
"""The name under which a job records the encoder that it was trained with."""


class Custom(Encoder):
    """Wraps the user's module, so that a fault in it is reported with its file and line."""

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec)
        module = users_class(spec.config)
        self._place = str(spec.config.encoder)
        with _as_user_error(self._place):
            self.inner = module(spec.config.embed_size, len(spec.graph.directions), spec.layers)
        if any("running_" in name for name, _ in self.inner.named_buffers()):
            cause = "it keeps running statistics, which workers cannot share"
            raise UserError(self._place, cause, "Use LayerNorm, or pass track_running_stats=False.")

    def forward(self, x: Tensor, layers: Sequence[Layer]) -> Tensor:
        with _as_user_error(self._place):
            vectors = self.inner(x, layers)
        wanted = (layers[-1].size if layers else len(x), x.shape[1])
        if not isinstance(vectors, Tensor):
            found = type(vectors).__name__
        elif vectors.shape != wanted or vectors.dtype != x.dtype:
            found = f"{vectors.dtype} of shape {tuple(vectors.shape)}"
        else:
            return vectors
        remedy = f"Return float32 of shape (layers[-1].size, dim), here {wanted}."
        raise UserError(self._place, f"it gave {found}", remedy)


def users_class(config: Config) -> type[nn.Module]:
    """Run the user's file, and return the class that `encoder` names."""
    path, name, source = _read(config)
    modules = {
        key: one
        for key, one in _run(path, source).items()
        if isinstance(one, type) and issubclass(one, nn.Module)
    }
    if name not in modules:
        remedy = nearest_hint(name, modules) if modules else "Define one."
        raise UserError(path, f"it has no torch.nn.Module named {name}", remedy)
    return modules[name]


def encoder_version(config: Config) -> str:
    """Identify the class and the contents of its file, as a JSON string."""
    _, name, source = _read(config)
    return f'"{name}, digest {xxhash.xxh3_64_hexdigest(source)}"'


def _read(config: Config) -> tuple[str, str, bytes]:
    """Return the file's path, the class's name and the file's contents."""
    if not config.encoder:
        remedy = "Use the config that trained it."
        raise UserError("encoder", "the checkpoint is of `model: custom`", remedy)
    path, _, name = config.encoder.rpartition(":")
    try:
        return path, name, Path(path).read_bytes()
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        cause = "there is no such file" if missing else f"it cannot be read: {error.strerror}"
        raise UserError(path, cause, "Every worker needs the encoder's file.") from None


@functools.cache
def _run(path: str, source: bytes) -> dict[str, object]:
    # Python's bytecode cache misses an edit that keeps the file's size and second, so it is unused.
    module = sys.modules["shardwalk_encoder"] = types.ModuleType("shardwalk_encoder")
    module.__file__ = path
    with _as_user_error(f"{path}:"):
        exec(compile(source, path, "exec"), vars(module))
    return vars(module)


@contextlib.contextmanager
def _as_user_error(encoder: str) -> Iterator[None]:
    """Report an exception from the user's code as theirs to fix, with its line."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        path = encoder.rpartition(":")[0]
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == path]
        place = f"{path}, line {lines[-1]}" if lines else encoder.rstrip(":")
        cause = f"{type(error).__name__}: {error}".rstrip(".")
        remedy = "Correct the encoder. docs/models.md has an example."
        raise UserError(place, cause, remedy) from None
