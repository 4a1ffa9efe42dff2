"""Pins the names that users are shown, in the manual or by --help, in fixtures/surface.txt."""

import importlib
import inspect
import re
from pathlib import Path

import click
import msgspec
from harness import ROOT

import shardwalk
from shardwalk.cli.main import shardwalk as commands
from shardwalk.config.settings import Config
from shardwalk.models.registry import MODELS
from shardwalk.result import RunResult

PINNED = Path(__file__).parent / "fixtures" / "surface.txt"
ROLES = (
    "graph_server.__main__",
    "param_server.__main__",
    "param_server.aggregator",
    "trainer.__main__",
)


def command_lines(name, command):
    yield f"command {name}"
    for one in command.params:
        if not getattr(one, "hidden", False):
            yield from (f"command {name} {word}" for word in one.opts + one.secondary_opts)
    if isinstance(command, click.Group):
        for word, inner in command.commands.items():
            if not inner.hidden:
                yield from command_lines(f"{name} {word}", inner)


def key_lines(name, kind):
    if isinstance(kind, msgspec.inspect.StructType):
        for field in kind.fields:
            yield f"{name}.{field.encode_name}"
            yield from key_lines(f"{name}.{field.encode_name}", field.type)
    elif isinstance(kind, msgspec.inspect.LiteralType):
        yield from (f"{name} = {value}" for value in kind.values)
    else:
        wrapped = (getattr(kind, part, None) for part in ("type", "item_type", "value_type"))
        for inner in filter(None, (*getattr(kind, "types", ()), *wrapped)):
            yield from key_lines(name, inner)


def python_lines(name, thing):
    yield f"python {name}"
    if inspect.isfunction(thing):
        for place, one in enumerate(inspect.signature(thing).parameters.values()):
            how = place if one.kind == one.POSITIONAL_OR_KEYWORD else one.kind.name.lower()
            yield f"python {name}({one.name}): {how}{', optional' * (one.default is not one.empty)}"
    elif inspect.isclass(thing):
        members = vars(thing).keys() | vars(thing).get("__annotations__", {}).keys()
        # How an error travels between processes is our own affair.
        for member in members - {"failure"}:
            if not member.startswith("_") or member in ("__getitem__", "__contains__", "__len__"):
                yield from python_lines(f"{name}.{member}", getattr(thing, member, None))


def surface():
    lines = set(command_lines("shardwalk", commands))
    for module in ROLES:
        name = module.removesuffix(".__main__")
        lines |= set(command_lines(name, importlib.import_module(module).main))
    lines |= set(key_lines("config", msgspec.inspect.type_info(Config)))
    lines |= set(key_lines("result", msgspec.inspect.type_info(RunResult)))
    lines |= {f"config.model = {name}" for name in MODELS}
    for name in shardwalk.__all__:
        lines |= set(python_lines(name, getattr(shardwalk, name)))
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    source = "".join(file.read_text() for file in ROOT.glob("shardwalk/**/*.py"))
    documented = re.findall(r"SHARDWALK_[A-Z_]+", manual)
    return lines | {f"variable {name}" for name in documented if name in source}


def test_nothing_that_was_released_is_gone():
    assert not set(PINNED.read_text().splitlines()) - surface()


def test_whatever_is_public_was_made_so_on_purpose():
    assert not surface() - set(PINNED.read_text().splitlines())
