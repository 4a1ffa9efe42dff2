"""Finds a config file, applies `--set`, and checks the result."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import msgspec.inspect as kinds
import yaml
from msgspec.structs import replace

from shardwalk.config import yaml_text
from shardwalk.config.reading import check_reading, expand_short_forms, for_each_relation
from shardwalk.config.schema import Schema
from shardwalk.config.settings import FOLDER_KEYS, INPUT_KEYS, LATEST, Config, with_paths
from shardwalk.config.values import PlaceOf, convert, parse_pairs
from shardwalk.config.yaml_text import Value
from shardwalk.durable import checksum
from shardwalk.errors import UserError, excerpt, nearest_hint
from shardwalk.events import log
from shardwalk.graph4rec.config import repair, translate_keys
from shardwalk.paths import is_url, local_matches
from shardwalk.small_files import read_typed_file

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel bundles the sample configs and data. An editable install uses those in the checkout.
BUNDLED = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent
_WARNED_VARIABLE = "SHARDWALK_WARNED"

Check = Callable[[Config, PlaceOf, Collection[str]], list[str]]
"""Checks a config further, given the keys that were set. It raises, or returns warnings."""


def find_config(name: str) -> Path:
    """Finds a config. A bare name is also looked for in user_configs/ and among the samples."""
    bare = os.sep not in name
    folders = [Path(), Path("user_configs"), BUNDLED / "user_configs"] if bare else [Path()]
    for folder in folders:
        if (path := (folder / name).expanduser()).exists():
            return path.absolute()
    looked = ", ".join(str((folder / name).absolute().parent) for folder in folders)
    known = [path.name for folder in folders for path in folder.glob("*.yaml")] if bare else []
    remedy = nearest_hint(name, set(known)) if known else "Check the path given to --conf."
    raise UserError(name, f"no such config file in {looked}", remedy)


def load_config(path: Path, overrides: Sequence[str] = (), check: Check | None = None) -> Config:
    """Reads a config file and applies the `KEY=VALUE` overrides. An error names its key's line."""
    text = read_typed_file(path)
    document, lines = yaml_text.parse(text, str(path))
    if not isinstance(document, dict):
        remedy = "Write `key: value` lines, with at least etype2files."
        raise UserError(path, "this file holds no settings", remedy)
    if re.search(r"^gate:\s*(#.*)?$", text, re.MULTILINE):
        # Commenting out the floors under `gate:` must not turn the gate off, as `null` does.
        document["gate"] = document.get("gate") or {}
    places = {key: f"{path}, line {line}" for key, line in lines.items()}
    # An override for one relation must not drop a value that was set once for all of them.
    document = expand_short_forms(document)
    overridden = {_apply(override, document): f"--set {override}" for override in overrides}
    if document.get("task_name") is None:
        document["task_name"] = path.stem.lstrip(".")
    place_of = partial(_place_of, places=places | overridden, whole_file=str(path))
    return make_config(document, path.parent, place_of, overridden, check, _warn_once)


def _warn(warnings: list[str]) -> None:
    for warning in warnings:
        log.warning("%s", warning)


def _warn_once(warnings: list[str]) -> None:
    """Child processes read the same config, so a variable tells them what has been said."""
    if warnings and os.environ.get(_WARNED_VARIABLE) != (mark := checksum(repr(warnings).encode())):
        os.environ[_WARNED_VARIABLE] = mark
        _warn(warnings)


def make_config(
    document: dict[str, Any],
    folder: Path,
    place_of: PlaceOf,
    overridden: Collection[str] = (),
    check: Check | None = None,
    warn: Callable[[list[str]], None] = _warn,
) -> Config:
    """Checks settings, and makes their paths absolute. Inputs are looked for in `folder` first."""
    folders = [folder, Path()]
    notices: list[str] = []
    # For any other key, null means the default.
    is_ungated = document.get("gate", {}) is None
    if document.get("model_type"):
        document, notices = translate_keys(document, overridden, place_of)
        folders.insert(0 if folder.name == "user_configs" else 2, folder.parent)
    config = _to_config(document, place_of)
    if is_ungated:
        config = replace(config, gate=None)
    if config.model_type:
        config = repair(config, notices)
    warnings = [f"{place_of('')}: {notice.strip()}" for notice in notices]
    try:
        _check_freeze(config, Schema.of(config, place_of), place_of)
        check_reading(config, place_of)
        _check_scoring(config, place_of)
        _check_files(config, place_of)
        config = _with_absolute_paths(config, folders)
        if check:
            given = [key for key, value in document.items() if value is not None]
            warnings += check(config, place_of, given)
    finally:
        # A warning may explain the error.
        warn(warnings)
    return config


def _with_absolute_paths(config: Config, folders: Sequence[Path]) -> Config:
    if config.warm_start_from and config.warm_start_from != LATEST:
        # This was a job's output, and outputs are relative to the working folder.
        source = locate_input(config.warm_start_from, [Path(), *folders])
        config = replace(config, warm_start_from=source)
    if config.encoder:
        file, _, name = config.encoder.rpartition(":")
        config = replace(config, encoder=f"{locate_input(file, folders)}:{name}")
    config = with_paths(config, INPUT_KEYS, partial(locate_input, folders=folders))
    return with_paths(config, FOLDER_KEYS, _absolute)


def locate_input(path: str, folders: Sequence[Path] = (Path(),)) -> str:
    """Resolves a path against the first folder that has it, or else against the first folder."""
    if is_url(path := _absolute(path) if path.startswith("file://") else path):
        return path
    places = [_absolute(folder / os.path.expanduser(path)) for folder in folders]
    # A path may go on inside a file, as `data.zip/clicks.csv` does.
    found = (p for p in places if local_matches(p) or any(map(Path.is_file, Path(p).parents)))
    return next(found, places[0])


def config_text(config: Config) -> str:
    """Returns the keys that differ from their defaults, as YAML. URLs keep their secrets."""
    changed = msgspec.to_builtins(replace(config, model_type=None))
    return yaml.safe_dump(changed, sort_keys=False, allow_unicode=True, width=1000)


def uses_toy_data(config: Config) -> bool:
    return any(Path(path).parent == BUNDLED / "toy_data" for path in config.etype2files.values())


def _absolute(path: str | Path) -> str:
    path = str(path).removeprefix("file://")
    return path if is_url(path) else os.path.abspath(os.path.expanduser(path))


def _to_config(document: dict[str, Any], place_of: PlaceOf) -> Config:
    """Converts the values, with the short forms that only some keys have."""
    document = expand_short_forms(document)
    if isinstance(document.get("model"), str):
        document["model"] = document["model"].lower()
    values = convert(document, kinds.type_info(Config), "", place_of)
    return for_each_relation(msgspec.convert(values, Config))


def _check_freeze(config: Config, schema: Schema, place_of: PlaceOf) -> None:
    types = schema.types
    for name in config.freeze:
        if name not in types:
            cause = f"freeze names {excerpt(name)}, which is no node type"
            raise UserError(place_of("freeze"), cause, nearest_hint(name, types))
    if config.freeze and not config.warm_start_from:
        remedy = "Set warm_start_from, or leave freeze out."
        raise UserError(place_of("freeze"), "there are no earlier vectors to freeze", remedy)


def _check_files(config: Config, place_of: PlaceOf) -> None:
    for key in ("save_dir", "log_dir", "cache_dir"):
        if is_url(getattr(config, key) or ""):
            remedy = "Use a folder of this machine. Only inputs and output_dir may be URLs."
            raise UserError(place_of(key), f"{key} is a URL", remedy)
    if config.encoder and not re.fullmatch(r".+\.py:\w+", config.encoder):
        raise UserError(
            place_of("encoder"), f"encoder is {excerpt(config.encoder)}", "Write file.py:Class."
        )
    if config.has_features and not config.ntype2files:
        place = place_of("slots" if config.slots else "dense_features")
        raise UserError(
            place, "features come from node files, and there are none", "Set ntype2files."
        )


def _check_scoring(config: Config, place_of: PlaceOf) -> None:
    scoring = config.eval
    if config.gate and config.gate.needs_score and not (scoring and scoring.has_edges):
        remedy = "Add `eval: {hold_out: 0.05}`, or a test file."
        raise UserError(place_of("gate"), "a floor on recall needs held-out edges", remedy)
    if scoring is None:
        return
    if not (scoring.has_edges or scoring.labels):
        raise UserError(place_of("eval"), "eval.test is not set", "Set it, or hold_out, or labels.")
    if scoring.test and scoring.hold_out:
        raise UserError(place_of("eval"), "eval has both test and hold_out", "Keep one of the two.")
    if scoring.time_column and not scoring.hold_out:
        remedy = "Set it to the share of the latest edges, such as 0.05."
        raise UserError(place_of("eval.time_column"), "eval.hold_out is not set", remedy)
    if scoring.hold_out and scoring.etype and scoring.etype not in config.etype2files:
        cause = f"{scoring.etype} has no file of its own to hold edges out of"
        raise UserError(
            place_of("eval.etype"), cause, nearest_hint(scoring.etype, config.etype2files)
        )


def _apply(override: str, document: dict[str, Value]) -> str:
    """Applies one `--set` to the document, and returns its key."""
    key, equals, text = override.partition("=")
    if not equals:
        raise UserError(f"--set {override}", "there is no `=`", "Write --set KEY=VALUE.")
    *parents, leaf = key.strip().split(".")
    for parent in parents:
        inner = document.get(parent)
        nested = parse_pairs(inner) if isinstance(inner, str) else inner
        document[parent] = nested = nested if isinstance(nested, dict) else {}
        document = nested
    # Anything but a list, a mapping, a quotation or a null is plain text, even with a `#` in it.
    structured = text.startswith(("[", "{", '"', "'")) or text in ("", "null", "~")
    document[leaf] = yaml_text.parse(text, f"--set {override}")[0] if structured else text
    return key.strip()


def _place_of(key: str, places: dict[str, str], whole_file: str) -> str:
    while key and key not in places:
        key = key.rpartition(".")[0]
    return places.get(key, whole_file)
