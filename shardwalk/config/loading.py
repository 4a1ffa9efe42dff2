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
from shardwalk.config.reading import SEPARATORS, check_reading
from shardwalk.config.schema import Schema
from shardwalk.config.settings import LATEST, Config
from shardwalk.config.yaml_text import Value
from shardwalk.errors import UserError, excerpt, nearest_hint
from shardwalk.events import log
from shardwalk.formats.summary import digest
from shardwalk.graph4rec.config import repair_relations, translate_keys
from shardwalk.paths import is_url, local_matches
from shardwalk.small_files import read_typed_file

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries copies. An editable install uses the checkout's own.
BUNDLED = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent
_TOLD_VARIABLE = "SHARDWALK_NOTICES_TOLD"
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
    overridden = {_apply(override, document): f"--set {override}" for override in overrides}
    if document.get("task_name") is None:
        document["task_name"] = path.stem.lstrip(".")
    place_of = partial(_place_of, places=places | overridden, whole_file=str(path))
    return make_config(document, path.parent, place_of, overridden)


def make_config(
    document: dict[str, Any],
    folder: Path,
    place_of: Callable[[str], str],
    overridden: Collection[str] = (),
) -> Config:
    """Checks settings, and makes their paths absolute. Inputs are looked for in `folder` first."""
    folders = [folder, Path()]
    notices: list[str] = []
    if document.get("model_type"):
        document, notices = translate_keys(document, overridden, place_of)
        folders.insert(0 if folder.name == "user_configs" else 2, folder.parent)
    config = _converted(document, place_of)
    if config.model_type:
        config = _repaired(config, notices)
        _tell_once(place_of(""), notices)
    _check_freeze(config, Schema.of(config, place_of), place_of)
    check_reading(config, place_of)
    _check_scoring(config, place_of)
    _check_model(config, place_of)

    def located(files: dict[str, str]) -> dict[str, str]:
        return {name: locate_input(path, folders) for name, path in files.items()}

    def if_set(path: str | None) -> str | None:
        return path and locate_input(path, folders)

    for key in ("save_dir", "log_dir", "cache_dir"):
        if is_url(getattr(config, key) or ""):
            remedy = "Use a folder of this machine. Only inputs and output_dir may be URLs."
            raise UserError(place_of(key), f"{key} is a URL", remedy)
    if config.warm_start_from and config.warm_start_from != LATEST:
        # It was a job's output, so the working folder comes first.
        source = locate_input(config.warm_start_from, [Path(), *folders])
        config = replace(config, warm_start_from=source)
    return replace(
        config,
        etype2files=located(config.etype2files),
        ntype2files=located(config.ntype2files),
        names=located(config.names),
        labels=if_set(config.labels),
        encoder=config.encoder
        and ":".join(
            [
                locate_input(config.encoder.rpartition(":")[0], folders),
                config.encoder.rpartition(":")[2],
            ]
        ),
        eval=config.eval
        and replace(config.eval, test=if_set(config.eval.test), labels=if_set(config.eval.labels)),
        save_dir=_absolute(config.save_dir),
        output_dir=_absolute(config.output_dir),
        log_dir=_absolute(config.log_dir),
        cache_dir=config.cache_dir and _absolute(config.cache_dir),
    )


def locate_input(path: str, folders: Sequence[Path]) -> str:
    """In the first folder that has it. If none does, a message will name the first."""
    if is_url(path := _absolute(path) if path.startswith("file://") else path):
        return path
    places = [_absolute(folder / os.path.expanduser(path)) for folder in folders]
    return next((place for place in places if local_matches(place)), places[0])


def config_text(config: Config) -> str:
    """The keys that differ from their defaults, as a config of our own style."""
    changed = msgspec.to_builtins(replace(config, model_type=None))
    return yaml.safe_dump(changed, sort_keys=False, allow_unicode=True, width=1000)


def uses_toy_data(config: Config) -> bool:
    return any(Path(path).parent == BUNDLED / "toy_data" for path in config.etype2files.values())


def _absolute(path: str | Path) -> str:
    path = str(path).removeprefix("file://")
    return path if is_url(path) else os.path.abspath(os.path.expanduser(path))


def _converted(document: dict[str, Any], place_of: Callable[[str], str]) -> Config:
    """Also takes the short forms that two keys have."""
    document = dict(document)
    if isinstance(separator := document.get("separator"), str):
        names = {mark: name for name, mark in SEPARATORS.items()}
        spelt_out = {"\\t": "tab", "\\x01": "hive", "\\001": "hive"}
        document["separator"] = (names | spelt_out).get(separator, separator)
    shared = document.get("columns")
    if isinstance(shared, dict) or (isinstance(shared, str) and _pairs(shared)):
        shared = None
    elif shared:
        document["columns"] = {"": shared}
    config = msgspec.convert(_typed(document, kinds.type_info(Config), "", place_of), Config)
    if shared:
        return replace(config, columns=dict.fromkeys(config.etype2files, config.columns[""]))
    return config


def _repaired(config: Config, notices: list[str]) -> Config:
    renamed = repair_relations(config)
    notices += [f"{old} is read as {new}, as meta_path has it." for old, new in renamed.items()]
    changes = {
        key: {renamed.get(name, name): value for name, value in getattr(config, key).items()}
        for key in ("etype2files", "columns", "where")
    }
    if config.eval and config.eval.etype in renamed:
        config = replace(config, eval=replace(config.eval, etype=renamed[config.eval.etype]))
    config = replace(config, **changes)
    types = {end for name in config.etype2files for end in name.split("2")}
    if unused := sorted(config.ntype2files.keys() - types):
        notices.append(f"no relation has the node type {', '.join(unused)}, so it is left out.")
    return replace(config, ntype2files={k: v for k, v in config.ntype2files.items() if k in types})


def _tell_once(place: str, notices: list[str]) -> None:
    """The processes that this one starts read the same config, and inherit the mark."""
    if os.environ.get(_TOLD_VARIABLE) != (mark := digest([place, notices])):
        os.environ[_TOLD_VARIABLE] = mark
        for notice in notices:
            log.warning("%s: %s", place, notice.strip())


def _check_freeze(config: Config, schema: Schema, place_of: Callable[[str], str]) -> None:
    types = {end for one in schema.directions for end in (one.source, one.destination)}
    for name in config.freeze:
        if name not in types:
            cause = f"freeze names {excerpt(name)}, which is no node type"
            raise UserError(place_of("freeze"), cause, nearest_hint(name, types))
    if config.freeze and not config.warm_start_from:
        remedy = "Set warm_start_from, or leave freeze out."
        raise UserError(place_of("freeze"), "there are no earlier vectors to freeze", remedy)


def _check_model(config: Config, place_of: Callable[[str], str]) -> None:
    if (config.model == "custom") != bool(config.encoder):
        raise UserError(
            place_of("encoder"),
            "`model: custom` and `encoder` go together",
            "Set both, or neither.",
        )
    if config.encoder and not re.fullmatch(r".+\.py:\w+", config.encoder):
        raise UserError(
            place_of("encoder"), f"encoder is {excerpt(config.encoder)}", "Write file.py:Class."
        )
    if config.has_features and not config.ntype2files:
        place = place_of("slots" if config.slots else "dense_features")
        raise UserError(
            place, "features come from node files, and there are none", "Set ntype2files."
        )
    if config.labels and not config.model.startswith("decoupled"):
        remedy = "Use decoupled_gcn or decoupled_gat. To score on labels, set eval.labels."
        raise UserError(place_of("labels"), f"{config.model} cannot learn from labels", remedy)


def _check_scoring(config: Config, place_of: Callable[[str], str]) -> None:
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
    items = [item.partition(":") for item in re.split(r",\s*(?=[^,:/]+:(?!//))", text.strip(", "))]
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
