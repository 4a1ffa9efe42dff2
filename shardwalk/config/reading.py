"""The keys that say which files to read, how to read them, and which edges to hold out."""

import codecs
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta
from msgspec.structs import replace

from shardwalk.config.keys import Operational, Settings
from shardwalk.config.where import parse_where
from shardwalk.errors import UserError, excerpt, nearest_hint

Separator = Literal["tab", "comma", "semicolon", "pipe", "space", "hive", "double_colon"]
# They are tried in this order, because the later ones more often stand inside an id or a number.
SEPARATORS: dict[Separator, str] = {
    "hive": "\x01",
    "tab": "\t",
    "semicolon": ";",
    "comma": ",",
    "pipe": "|",
    "space": " ",
    "double_colon": "::",
}
Format = Literal["text", "adjacency", "jsonl", "mtx", "networkx", "parquet", "xlsx", "zip", "delta"]
_FORMAT_SPELLINGS = {
    **dict.fromkeys(("csv", "tsv"), "text"),
    **dict.fromkeys(("json", "ndjson"), "jsonl"),
    "adjlist": "adjacency",
    "edgelist": "networkx",
    "matrix_market": "mtx",
}
FeatureKind = Literal["auto", "id", "category", "categories", "number", "date", "text", "vector"]
# These keys hold a value for each relation, and may be given one value for all of them.
_PER_RELATION = ("columns", "where", "format")
_ALL = "*"


class Evaluation(Settings, frozen=True):
    """The keys under `eval`, which name the data that a result is scored on."""

    test: str | None = None
    """Held-out edges, in the form of an edge file."""
    hold_out: Annotated[float, Meta(gt=0, le=0.9)] | None = None
    """Or the share of the relation's edges to keep out of training, and score on."""
    time_column: str | None = None
    """With this column, hold_out takes the latest edges, and not random ones."""
    etype: str = ""
    """The relation that they belong to. Needed if there are several."""
    k: Annotated[int, Meta(ge=1, le=10_000)] = 20
    """Length of each ranked list."""
    columns: list[str] = []
    """By default, the file is read with its relation's `columns` and `where`."""
    max_queries: Annotated[int, Meta(ge=1, le=10**10)] = 100_000
    """With more held-out sources, a sample is scored."""
    labels: str | None = None
    """A file of `id<TAB>label` lines, to score a classifier on."""

    @property
    def has_edges(self) -> bool:
        return bool(self.test or self.hold_out)


class ReadOptions(Settings, frozen=True, kw_only=True):
    """Everything that a reader needs to turn input files into edges."""

    etype2files: Operational[Annotated[dict[str, str], Meta(min_length=1, max_length=1000)]]
    """Each relation's edges: a file, a folder of parts, a glob or a URL."""
    ntype2files: Operational[dict[str, str]] = {}
    """Each node type's node file."""
    format: Operational[dict[str, Format]] = {}
    """Each relation's file format, where the name and the first bytes do not say. A single value
    serves every relation."""
    encoding: Operational[str] = "utf-8"
    """The text encoding of data files."""
    separator: Operational[Separator | None] = None
    """Of text files. By default, found in each file."""
    header: Operational[bool | None] = None
    """Whether edge files start with column names. By default, found in each."""
    columns: Operational[dict[str, list[str]]] = {}
    """Each relation's source, destination and perhaps weight, by name or by position from 1. A
    single list serves every relation."""
    where: Operational[dict[str, str]] = {}
    """The rows that each relation takes, such as `event=buy and quantity>0`. A single value serves
    every relation."""
    time_column: Operational[str | None] = None
    """The edges' times, by name or position, or `none`. By default, the column that is plainly a
    time."""
    features: Operational[dict[str, str]] = {}
    """For each node type, a table with a row for each node."""
    feature_columns: Operational[dict[str, dict[str, FeatureKind]]] = {}
    """For each node type, a list of the columns to use, or each with its kind. By default, all of
    them."""
    max_bad_lines: Operational[Annotated[int, Meta(ge=0, le=10**15)]] = 0
    """Lines that may be skipped in each input, if they cannot be read."""
    symmetry: bool = True
    """Also store every edge backwards."""
    eval: Operational[Evaluation | None] = None
    """Held-out data to score the result on."""
    threads: Operational[Annotated[int, Meta(ge=1, le=1024)] | None] = None
    """For each process. By default, its share of the cores it may use."""


Options = TypeVar("Options", bound=ReadOptions)


def expand_short_forms(document: dict[str, Any]) -> dict[str, Any]:
    """Rewrites the reading keys into their declared types. Call for_each_relation afterwards."""
    document = dict(document)
    if isinstance(separator := document.get("separator"), str):
        names = {mark: name for name, mark in SEPARATORS.items()}
        escapes = {"\\t": "tab", "\\x01": "hive", "\\001": "hive"}
        document["separator"] = (names | escapes).get(separator, separator)
    if type(document.get("time_column")) is int:
        document["time_column"] = str(document["time_column"])
    if isinstance(chosen := document.get("feature_columns"), dict):
        document["feature_columns"] = {name: _with_kinds(one) for name, one in chosen.items()}
    for key in _PER_RELATION:
        value = document.get(key)
        # Text that starts with a relation's name and a colon is a mapping on one line.
        if not value or (isinstance(value, str) and re.match(r"\s*\w+2\w+\s*:", value)):
            continue
        values = value if isinstance(value, dict) else {_ALL: value}
        document[key] = {name: _expanded(key, one) for name, one in values.items()}
    return document


def _with_kinds(columns: Any) -> Any:
    """Turns `[title, {year: category}]` into a mapping from each column to its kind."""
    if isinstance(columns, str):
        pairs = (one.partition(":") for one in columns.split(","))
        columns = {name.strip(): kind.strip() for name, _, kind in pairs}
    if not isinstance(columns, list | tuple | dict):
        return columns
    kinds: dict[Any, Any] = {}
    for one in [columns] if isinstance(columns, dict) else columns:
        kinds |= one if isinstance(one, dict) else {str(one): None}
    return {str(name): kind or "auto" for name, kind in kinds.items()}


def _expanded(key: str, value: Any) -> Any:
    if key == "where" and isinstance(value, list | tuple):
        return " and ".join(map(str, value))
    if key == "format" and isinstance(value, str):
        return _FORMAT_SPELLINGS.get(value.lower(), value)
    if key == "columns" and isinstance(value, list | tuple):
        return [str(one) if isinstance(one, int) else one for one in value]
    return value


def for_each_relation(options: Options) -> Options:
    """Gives each relation the values that were set once for all of them."""
    shared = {key: getattr(options, key).get(_ALL) for key in _PER_RELATION}
    changes = {
        key: dict.fromkeys(options.etype2files, one)
        | {name: own for name, own in getattr(options, key).items() if name != _ALL}
        for key, one in shared.items()
        if one
    }
    return replace(options, **changes)


def check_reading(config: ReadOptions, place_of: Callable[[str], str]) -> None:
    """Refuses reading keys that cannot be right, whatever the files hold."""
    try:
        "".encode(codecs.lookup(config.encoding).name)
    except (LookupError, UnicodeError):
        cause = f"{excerpt(config.encoding)} is not a text encoding"
        raise UserError(place_of("encoding"), cause, "Try utf-16, cp1252 or gb18030.") from None
    for key in _PER_RELATION:
        for name in getattr(config, key).keys() - config.etype2files.keys():
            cause = f"{key} is set for {excerpt(name)}, which is not in etype2files"
            hint = nearest_hint(name, config.etype2files)
            raise UserError(place_of(f"{key}.{name}"), cause, hint)
    lists = {f"columns.{name}": columns for name, columns in config.columns.items()}
    if config.eval and config.eval.columns:
        lists["eval.columns"] = config.eval.columns
    for key, columns in lists.items():
        if len(columns) not in (2, 3):
            remedy = "Write [source, destination] or [source, destination, weight]."
            raise UserError(place_of(key), f"{key} lists {len(columns)}", remedy)
    for name in config.feature_columns.keys() - config.features.keys():
        cause = f"feature_columns is set for {excerpt(name)}, which has no table in features"
        raise UserError(place_of(f"feature_columns.{name}"), cause, "Add its table there.")
    times = {config.time_column, config.eval and config.eval.time_column} - {None, "none", "None"}
    if len(times) > 1:
        cause = "time_column and eval.time_column name different columns"
        raise UserError(place_of("time_column"), cause, "Name the same column in both.")
    for name, conditions in config.where.items():
        parse_where(conditions, place_of(f"where.{name}"))
