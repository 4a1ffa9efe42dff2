"""Converts the values that users write into the types that the keys declare.

msgspec alone would refuse the short forms that the manual promises, such as `010`, `off` and
`a, b`, and its errors give no remedy.
"""

import difflib
import os
import re
from collections.abc import Callable
from numbers import Integral
from typing import Annotated, Any

import msgspec
import msgspec.inspect as kinds

from shardwalk.config.yaml_text import MAX_VALUES, Value
from shardwalk.errors import UserError, excerpt, nearest_hint

PlaceOf = Callable[[str], str]
"""Gives the place where a dotted key was set, such as a file's line."""

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# Python callers give a column's position, or a slot's name, as an integer.
_TEXT_TYPES = (str, os.PathLike, Integral)
# These are the names that libraries such as implicit, gensim and PyG have for our keys.
_OTHER_NAMES = {
    "embed_size": "factors n_factors num_factors rank dim dims dimension dimensions size "
    "embedding_dim embedding_size vector_size n_components no_components",
    "seed": "random_state random_seed rng",
    "epochs": "iterations iter n_iter max_iter n_epochs num_epochs",
    "lr": "learning_rate step_size",
    "win_size": "window window_size context_size",
    "walk_len": "walk_length",
    "walk_times": "num_walks n_walks number_walks walks_per_node",
    "neg_num": "negative negatives num_negatives num_negative_samples",
    "threads": "workers n_jobs num_threads n_threads",
    "num_layers": "layers n_layers",
    "meta_path": "metapath metapaths",
    "symmetry": "directed undirected",
    "columns": "user_col item_col weight_key usecols",
    "separator": "sep delimiter",
}


def convert(value: Any, kind: kinds.Type, key: str, place_of: PlaceOf) -> Any:
    """Returns the value as built-in types that fit `kind`, or raises a UserError for its key."""

    def refuse(remedy: str) -> UserError:
        shown = excerpt(value if isinstance(value, str) else str(value))
        return UserError(place_of(key), f"{key} is {shown}", remedy)

    match kind:
        case kinds.Metadata():
            return convert(value, kind.type, key, place_of)
        case kinds.UnionType():
            # Each union is a type or None, and the caller has left out a key that is None.
            return convert(value, kind.types[0], key, place_of)
        case kinds.StructType():
            if not isinstance(value, dict):
                raise refuse(f"Give it the keys {', '.join(f.name for f in kind.fields)}.")
            return _convert_fields(value, kind, f"{key}." if key else "", place_of)
        case kinds.DictType():
            pairs = parse_pairs(value) if isinstance(value, str) else value
            most = kind.max_length or MAX_VALUES
            if not isinstance(pairs, dict) or not (kind.min_length or 0) <= len(pairs) <= most:
                raise refuse(f"Write `name: value` lines under it, up to {most:,}, each name once.")
            return {
                str(name): convert(one, kind.value_type, f"{key}.{name}", place_of)
                for name, one in pairs.items()
            }
        case kinds.ListType():
            items = value if isinstance(value, list | tuple) else [value]
            if isinstance(value, str):
                items = [item.strip() for item in re.split("[;,]", value) if item.strip()]
            return [convert(item, kind.item_type, key, place_of) for item in items]
        case kinds.LiteralType():
            if (word := str(value).lower()) not in kind.values:
                raise refuse(nearest_hint(word, map(str, kind.values)))
            return word
        case kinds.BoolType():
            if str(value).lower() not in _BOOLEANS:
                raise refuse("Use true or false.")
            return _BOOLEANS[str(value).lower()]
        case kinds.IntType() | kinds.FloatType():
            limits = msgspec.Meta(**{end: getattr(kind, end) for end in ("gt", "ge", "lt", "le")})
            base = int if isinstance(kind, kinds.IntType) else float
            try:
                number = int(text) if (text := str(value)).isdecimal() else float(text)
                return msgspec.convert(number, Annotated[base, limits], strict=False)
            except (ValueError, msgspec.ValidationError):
                raise refuse(f"Use {describe_number(kind)}.") from None
        case kinds.StrType():
            is_text = not isinstance(value, bool) and isinstance(value, _TEXT_TYPES)
            if not is_text or value == "" or "\0" in str(value):
                raise refuse("Give it one piece of text.")
            if kind.pattern and not re.search(kind.pattern, str(value)):
                raise refuse("Use a plain folder name, with no slash and no leading dot.")
            return str(value)
    raise NotImplementedError(kind)


def describe_number(kind: kinds.IntType | kinds.FloatType) -> str:
    """Says which numbers a key takes, for error messages and the manual."""
    limits = {"above": kind.gt, "from": kind.ge, "below": kind.lt, "up to": kind.le}
    words = [
        f"{word} {int(limit) if limit == int(limit) else limit:,}"
        for word, limit in limits.items()
        if limit is not None
    ]
    return " ".join(["a whole number" if isinstance(kind, kinds.IntType) else "a number", *words])


def parse_pairs(text: str) -> dict[str, Value] | None:
    """Parses the one-line form of a mapping, `name:path,name:path`, or returns None."""
    items = [item.partition(":") for item in re.split(r",\s*(?=[^,:/]+:(?!//))", text.strip(", "))]
    pairs: dict[str, Value] = {name.strip(): path.strip() for name, _, path in items}
    return pairs if all(pairs.values()) and len(pairs) == len(items) else None


def _convert_fields(
    values: dict[str, Any], kind: kinds.StructType, prefix: str, place_of: PlaceOf
) -> dict[str, Any]:
    fields = {field.name: field for field in kind.fields}
    for name in values:
        if name not in fields:
            key = f"{prefix}{name}"
            hint = _key_hint(str(name), list(fields))
            raise UserError(place_of(key), f"{excerpt(key)} is not a key", hint)
    for name, field in fields.items():
        if field.required and values.get(name) is None:
            cause = f"{prefix}{name} is not set"
            raise UserError(place_of(prefix + name), cause, "Add it: it has no default.")
    return {
        name: convert(value, fields[name].type, prefix + name, place_of)
        for name, value in values.items()
        if value is not None
    }


def _key_hint(name: str, keys: list[str]) -> str:
    known = [key for key in keys if name.lower() in _OTHER_NAMES.get(key, "").split()]
    # Among so many keys, a loose match would nearly always find one, and mislead.
    if close := known or difflib.get_close_matches(name.lower(), keys, n=1, cutoff=0.65):
        return f"Did you mean {close[0]}?"
    return f"Use one of: {', '.join(sorted(keys))}."
