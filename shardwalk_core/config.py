"""Finds a config file, applies `--set`, and checks the result."""

import codecs
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import msgspec.inspect as kinds
from msgspec.structs import replace

from shardwalk_core import yaml_text
from shardwalk_core.errors import UserError, excerpt, nearest_hint
from shardwalk_core.schema import Schema
from shardwalk_core.settings import Config
from shardwalk_core.small_files import read_typed_file
from shardwalk_core.yaml_text import Value

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries copies. An editable install uses the checkout's own.
BUNDLED = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def find_config(name: str) -> Path:
    bare = os.sep not in name
    folders = [Path(), Path("user_configs"), BUNDLED / "user_configs"] if bare else [Path()]
    for folder in folders:
        if (path := (folder / name).expanduser()).exists():
            return path.absolute()
    looked = ", ".join(str((folder / name).absolute().parent) for folder in folders)
    known = [path.name for folder in folders for path in folder.glob("*.yaml")] if bare else []
    remedy = nearest_hint(name, set(known)) if known else "Check the path given to --conf."
    raise UserError(name, f"no such config file in {looked}", remedy)


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    document, lines = yaml_text.parse(read_typed_file(path), str(path))
    if not isinstance(document, dict):
        remedy = "Write `key: value` lines, with at least model and etype2files."
        raise UserError(path, "this file holds no settings", remedy)
    places = {key: f"{path}, line {line}" for key, line in lines.items()}
    for override in overrides:
        places[_apply(override, document)] = f"--set {override}"
    if document.get("task_name") is None:
        document["task_name"] = path.stem.lstrip(".")
    return make_config(document, path.parent, lambda key: _place_of(key, places, str(path)))


def make_config(document: dict[str, Any], folder: Path, place_of: Callable[[str], str]) -> Config:
    """Checks settings, and makes their paths absolute. Inputs are looked for in `folder` first."""
    config = msgspec.convert(_typed(document, kinds.type_info(Config), "", place_of), Config)
    try:
        "".encode(codecs.lookup(config.encoding).name)
    except LookupError:
        cause = f"{excerpt(config.encoding)} is not a text encoding"
        raise UserError(place_of("encoding"), cause, "Try utf-16, cp1252 or gb18030.") from None
    Schema.of(config, place_of)

    def located(files: dict[str, str]) -> dict[str, str]:
        return {name: locate_input(path, folder) for name, path in files.items()}

    start = config.warm_start_from
    return replace(
        config,
        etype2files=located(config.etype2files),
        ntype2files=located(config.ntype2files),
        eval=config.eval and replace(config.eval, test=locate_input(config.eval.test, folder)),
        save_dir=_absolute(config.save_dir),
        output_dir=_absolute(config.output_dir),
        log_dir=_absolute(config.log_dir),
        cache_dir=config.cache_dir and _absolute(config.cache_dir),
        warm_start_from=start if start in (None, "latest") else _absolute(str(start)),
    )


def locate_input(path: str, folder: Path) -> str:
    beside, here = _absolute(folder / os.path.expanduser(path)), _absolute(path)
    return here if os.path.exists(here) and not os.path.exists(beside) else beside


def uses_toy_data(config: Config) -> bool:
    return any(Path(path).parent == BUNDLED / "toy_data" for path in config.etype2files.values())


def _absolute(path: str | Path) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _apply(override: str, document: dict[str, Value]) -> str:
    key, equals, text = override.partition("=")
    if not equals:
        raise UserError(f"--set {override}", "there is no `=`", "Write --set KEY=VALUE.")
    *parents, leaf = key.strip().split(".")
    for parent in parents:
        inner = document.get(parent)
        nested = _pairs(inner) if isinstance(inner, str) else inner
        document[parent] = nested = nested if isinstance(nested, dict) else {}
        document = nested
    # Anything but a list, a mapping, a quotation or a null is taken as it stands, `#` and all.
    structured = text.startswith(("[", "{", '"', "'")) or text in ("", "null", "~")
    document[leaf] = yaml_text.parse(text, f"--set {override}")[0] if structured else text
    return key.strip()


def _place_of(key: str, places: dict[str, str], whole_file: str) -> str:
    while key and key not in places:
        key = key.rpartition(".")[0]
    return places.get(key, whole_file)


def _pairs(text: str) -> dict[str, Value] | None:
    """Reads the one-line form of a mapping, `name:path,name:path`."""
    items = [item.partition(":") for item in re.split(r",\s*(?=[^,:/]+:)", text.strip(", "))]
    pairs: dict[str, Value] = {name.strip(): path.strip() for name, _, path in items}
    return pairs if all(pairs.values()) and len(pairs) == len(items) else None


def _typed(value: Any, kind: kinds.Type, key: str, place_of: Callable[[str], str]) -> Any:
    """Converts text to what `kind` declares, and checks it."""

    def refuse(wanted: str) -> UserError:
        shown = excerpt(value if isinstance(value, str) else msgspec.json.encode(value).decode())
        return UserError(place_of(key), f"{key} is {shown}", wanted)

    match kind:
        case kinds.Metadata():
            return _typed(value, kind.type, key, place_of)
        case kinds.UnionType():
            return _typed(value, kind.types[0], key, place_of)
        case kinds.StructType():
            if not isinstance(value, dict):
                raise refuse(f"Give it the keys {', '.join(f.name for f in kind.fields)}.")
            return _typed_fields(value, kind, f"{key}." if key else "", place_of)
        case kinds.DictType():
            pairs = _pairs(value) if isinstance(value, str) else value
            most = kind.max_length or yaml_text.MAX_VALUES
            if not isinstance(pairs, dict) or not (kind.min_length or 0) <= len(pairs) <= most:
                raise refuse(f"Write `name: value` lines under it, up to {most:,}, each name once.")
            return {k: _typed(v, kind.value_type, f"{key}.{k}", place_of) for k, v in pairs.items()}
        case kinds.ListType():
            items = value if isinstance(value, list | tuple) else [value]
            if isinstance(value, str):
                items = [item.strip() for item in re.split("[;,]", value) if item.strip()]
            return [_typed(item, kind.item_type, key, place_of) for item in items]
        case kinds.LiteralType():
            if value not in kind.values and (value := str(value).lower()) not in kind.values:
                raise refuse(nearest_hint(value, map(str, kind.values)))
            return value
        case kinds.BoolType():
            if str(value).lower() not in _BOOLEANS:
                raise refuse("Use true or false.")
            return _BOOLEANS[str(value).lower()]
        case kinds.IntType() | kinds.FloatType():
            number = _number(str(value), kind)
            if number is None:
                noun = "a whole number" if isinstance(kind, kinds.IntType) else "a number"
                least = f"above {kind.gt}" if kind.ge is None else f"from {kind.ge}"
                raise refuse(f"Use {noun} {least} up to {kind.le:,}.")
            return number
        case kinds.StrType():
            if not isinstance(value, str | os.PathLike) or not value or "\0" in str(value):
                raise refuse("Give it one piece of text.")
            if kind.pattern and not re.search(kind.pattern, str(value)):
                raise refuse("Use a plain folder name, with no slash and no leading dot.")
            return str(value)
    raise NotImplementedError(kind)


def _typed_fields(
    values: dict[str, Any], kind: kinds.StructType, prefix: str, place_of: Callable[[str], str]
) -> dict[str, Any]:
    fields = {field.name: field for field in kind.fields}
    for name in values.keys() - fields.keys():
        hint = nearest_hint(name, fields)
        raise UserError(place_of(prefix + name), f"{excerpt(prefix + name)} is not a key", hint)
    for name, field in fields.items():
        if field.required and values.get(name) is None:
            cause = f"{prefix}{name} is not set"
            raise UserError(place_of(prefix + name), cause, "Add it: it has no default.")
    return {
        name: _typed(value, fields[name].type, prefix + name, place_of)
        for name, value in values.items()
        if value is not None
    }


def _number(text: str, kind: kinds.IntType | kinds.FloatType) -> float | None:
    try:
        number = int(text) if text.isdecimal() else float(text)
    except ValueError:
        return None
    above = number > kind.gt if kind.gt is not None else number >= (kind.ge or 0)
    if not above or kind.le is None or number > kind.le:
        return None
    if isinstance(kind, kinds.FloatType):
        return float(number)
    return int(number) if number == int(number) else None
