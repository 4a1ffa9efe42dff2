"""The keys that say which files to read, how to read them, and which edges to hold out."""

import codecs
import re
from collections.abc import Callable
from typing import Annotated, Literal

from msgspec import Meta

from shardwalk.config.keys import OPERATIONAL, Settings
from shardwalk.errors import UserError, excerpt, nearest_hint

Separator = Literal["tab", "comma", "semicolon", "pipe", "space", "hive"]
# In the order of trial. The later ones are more likely to stand inside an id or a number.
SEPARATORS: dict[Separator, str] = {
    "hive": "\x01",
    "tab": "\t",
    "semicolon": ";",
    "comma": ",",
    "pipe": "|",
    "space": " ",
}


class Evaluation(Settings, frozen=True):
    test: Annotated[
        str | None, Meta(description="Held-out edges, in the form of an edge file.")
    ] = None
    hold_out: Annotated[
        Annotated[float, Meta(gt=0, le=0.9)] | None,
        Meta(
            description=(
                "Or the share of the relation's edges to keep out of training, and score on."
            )
        ),
    ] = None
    time_column: Annotated[
        str | None,
        Meta(description="With this column, hold_out takes the latest edges, and not random ones."),
    ] = None
    etype: Annotated[
        str, Meta(description="The relation that they belong to. Needed if there are several.")
    ] = ""
    k: Annotated[int, Meta(ge=1, le=10_000, description="Length of each ranked list.")] = 20
    columns: Annotated[
        list[str],
        Meta(description="By default, the file is read with its relation's `columns` and `where`."),
    ] = []
    max_queries: Annotated[
        int, Meta(ge=1, le=10**10, description="With more held-out sources, a sample is scored.")
    ] = 100_000
    labels: Annotated[
        str | None, Meta(description="A file of `id<TAB>label` lines, to score a classifier on.")
    ] = None

    @property
    def has_edges(self) -> bool:
        return bool(self.test or self.hold_out)


class ReadOptions(Settings, frozen=True, kw_only=True):
    etype2files: Annotated[
        dict[str, str],
        Meta(
            min_length=1,
            max_length=1000,
            description="Each relation's edges: a file, a folder of parts, a glob or a URL.",
            extra=OPERATIONAL,
        ),
    ]
    ntype2files: Annotated[
        dict[str, str], Meta(description="Each node type's node file.", extra=OPERATIONAL)
    ] = {}
    encoding: Annotated[
        str, Meta(description="The text encoding of data files.", extra=OPERATIONAL)
    ] = "utf-8"
    separator: Annotated[
        Separator | None,
        Meta(description="Of text files. By default, found in each file.", extra=OPERATIONAL),
    ] = None
    header: Annotated[
        bool | None,
        Meta(
            description="Whether edge files start with column names. By default, found in each.",
            extra=OPERATIONAL,
        ),
    ] = None
    columns: Annotated[
        dict[str, list[str]],
        Meta(
            description="Each relation's source, destination and perhaps weight, by name or by "
            "position from 1. A single list serves every relation.",
            extra=OPERATIONAL,
        ),
    ] = {}
    where: Annotated[
        dict[str, str],
        Meta(
            description="Each relation's rows of a shared table, as `column=value`.",
            extra=OPERATIONAL,
        ),
    ] = {}
    max_bad_lines: Annotated[
        int,
        Meta(
            ge=0,
            le=10**15,
            description="Lines that may be skipped in each input, if they cannot be read.",
            extra=OPERATIONAL,
        ),
    ] = 0
    eval: Annotated[
        Evaluation | None,
        Meta(description="Held-out data to score the result on.", extra=OPERATIONAL),
    ] = None
    threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        Meta(
            description="For each process. By default, its share of the cores it may use.",
            extra=OPERATIONAL,
        ),
    ] = None


def check_reading(config: ReadOptions, place_of: Callable[[str], str]) -> None:
    try:
        "".encode(codecs.lookup(config.encoding).name)
    except (LookupError, UnicodeError):
        cause = f"{excerpt(config.encoding)} is not a text encoding"
        raise UserError(place_of("encoding"), cause, "Try utf-16, cp1252 or gb18030.") from None
    for key in ("columns", "where"):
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
    for name, condition in config.where.items():
        if not re.fullmatch(r"[^=]*[^=!<>\s]\s*=\s*[^=\s].*", condition):
            cause = f"where.{name} is {excerpt(condition)}"
            remedy = "Write column=value, such as event=click or 3=click."
            raise UserError(place_of(f"where.{name}"), cause, remedy)
