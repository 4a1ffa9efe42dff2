"""`shardwalk init` writes a commented config for some data files, or for a folder of them."""

import contextlib
import importlib.util
import logging
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from shardwalk.cli.guess import Guess, Inspector, Role, name_part, share_among, title
from shardwalk.config.loading import locate_input, make_config
from shardwalk.config.schema import NodeType
from shardwalk.data.catalogue import read_catalogue
from shardwalk.data.column_names import USER_NAMES, family, words
from shardwalk.data.columns import INIT_KEY, ColumnSpec
from shardwalk.diagnostics.profile import profile_data
from shardwalk.errors import UserError
from shardwalk.events import log
from shardwalk.ids import Ids
from shardwalk.paths import is_url

_MAX_HELD_OUT_EDGES = 1_000_000
_PURCHASE = re.compile(r"buy|bought|purchas|order|transaction", re.IGNORECASE)
_COMMENTS = {
    "model": "auto chooses a model, and its settings, by validation.",
    "etype2files": "Each relation, as srctype2dsttype or srctype2name2dsttype, and its edges.\n"
    "Check the types: if both columns hold one kind of node, write the same type twice.",
    "format": "How the files are read.",
    "columns": "The source, the destination and perhaps a weight.",
    "where": "The rows that each relation takes.",
    "encoding": "The encoding of the data files.",
    "eval": "The result is scored on this data, which training does not see.",
    "label_type": "The node type that the labels belong to.",
    "features": "Tables that describe nodes, so that new ones get vectors too.",
    "names": "The report shows these names beside the ids.",
    "embed_size": "The number of values in a vector.",
    "output_format": "tsv, npy, parquet or word2vec.",
}


def init(
    paths: Sequence[str],
    output: Path,
    encoding: str,
    columns: str | None = None,
    file_format: str | None = None,
) -> None:
    if output.exists():
        raise UserError(output, "this file exists", "Remove it, or choose another with --output.")
    # The flags are checked as config keys, before any file is read with them.
    given = {"columns": columns, "format": file_format}
    flags = make_config(
        {"model": "deepwalk", "etype2files": {"a2b": "-"}, "encoding": encoding}
        | {key: {"a2b": value} for key, value in given.items() if value},
        Path(),
        lambda key: f"--{key.partition('.')[0]}",
    )
    inspector = Inspector(flags, flags.columns.get("a2b", ()), flags.format.get("a2b"))
    with _quietly():
        located = dict.fromkeys(locate_input(path) for path in paths)
        draft = _Draft(
            inspector, [t for path in located for t in inspector.tables_in(path)], output
        )
    reading = draft.reading()
    profile = profile_data(
        make_config({"model": "deepwalk"} | reading, output.parent, lambda _: str(output))
    )
    log.info("%s", profile)
    edges = {name: found.edges for name, found in profile.relations.items()}
    with _quietly():
        settings = {"model": "auto"} | reading | draft.scoring(edges) | draft.descriptions()
    settings |= {"embed_size": 64, "output_format": "tsv"}

    notes = [f"{name}: {count:,} edges" for name, count in edges.items()]
    notes += [f"Likely mistake: {one}" for one in profile.likely_mistakes]
    if unused := draft.unused():
        notes.append(f"Not used: {', '.join(unused)}")
        log.info("%s", notes[-1])
    blocks = [_comment("\n".join(notes))] + [
        _comment(_COMMENTS[key])
        + yaml.dump({key: value}, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)
        for key, value in settings.items()
    ]
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text("\n".join(blocks), encoding="utf-8")
    log.info(
        "Wrote %s. Read it through, and then:\nshardwalk run --conf %s",
        output.absolute(),
        shlex.quote(str(output)),
    )


class _Dumper(yaml.SafeDumper):
    """Writes each list on one line, as people do."""

    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> Any:
        return super().represent_sequence(tag, sequence, flow_style=True)


class _Draft:
    """Gives each table its place in the config."""

    def __init__(self, inspector: Inspector, tables: list[str], output: Path) -> None:
        self._inspector, self._tables, self._output = inspector, tables, output
        self._by_role: dict[Role, list[str]] = defaultdict(list)
        for path in tables:
            self._by_role[inspector.role(path) if tables[1:] else "edges"].append(path)
        if not self._by_role["edges"]:
            remedy = "Run `shardwalk init` on the file of edges alone."
            raise UserError(os.path.dirname(tables[0]), "no table here looks like edges", remedy)
        guesses = [guess for path in self._by_role["edges"] for guess in inspector.relations(path)]
        self.guesses = _named_apart(sorted(guesses, key=_ranks_for_users, reverse=True))
        self._used: set[str] = set()

    def reading(self) -> dict[str, Any]:
        specs = {str(guess.relation): guess.spec for guess in self.guesses}
        columns = {
            name: [int(one) if one.isdecimal() else one for one in spec.columns]
            for name, spec in specs.items()
            if spec.columns
        }
        first = next(iter(columns.values()), None)
        encoding = self._inspector.options.encoding
        settings = {
            "etype2files": {str(one.relation): self._use(one.path) for one in self.guesses},
            "format": {name: spec.format for name, spec in specs.items() if spec.format},
            "columns": first if all(columns.get(name) == first for name in specs) else columns,
            "where": {
                n: " and ".join(map(str, spec.where)) for n, spec in specs.items() if spec.where
            },
            "encoding": encoding if encoding != "utf-8" else None,
        }
        return {key: value for key, value in settings.items() if value}

    def scoring(self, edges: dict[str, int]) -> dict[str, Any]:
        """Scores on a test file and on labels where there are some, or else on held-out edges."""
        scoring: dict[str, Any] = self._test(edges)
        settings: dict[str, Any] = {"eval": scoring}
        for path in self._by_role["labels"][:1] if importlib.util.find_spec("sklearn") else []:
            if node_type := self._type_of(path, "label"):
                scoring["labels"] = self._use(path)
                settings |= {"label_type": str(node_type)} if len(self._ids) > 1 else {}
        if not scoring:
            scored = _most_wanted(self.guesses, edges)
            share = min(0.05, _MAX_HELD_OUT_EDGES / edges[str(scored.relation)])
            scoring |= {"etype": str(scored.relation), "hold_out": float(f"{share:.1g}")}
            is_shared = scored.time and all(guess.time == scored.time for guess in self.guesses)
            if is_shared and all(map(self._inspector.has_all_times, self.guesses)):
                scoring["time_column"] = scored.time
        return settings

    def descriptions(self) -> dict[str, Any]:
        """Gives each node type its catalogue, and its names."""
        found: dict[str, dict[str, str]] = {"features": {}, "names": {}}
        for path in self._by_role["names"]:
            if node_type := self._type_of(path, "name"):
                found["names"][str(node_type)] = self._use(path)
        for path in self._by_role["features"]:
            if not (node_type := self._type_of(path, None)):
                continue
            with contextlib.suppress(UserError):
                columns = read_catalogue(path, node_type, self._inspector.options).columns
                if node_type not in found["features"]:
                    found["features"][str(node_type)] = self._use(path)
                # Without a header, the names are in the second column.
                texts = {
                    words(one.spec.name)[-1]
                    for one in columns
                    if one.spec.kind == "text" and words(one.spec.name)
                }
                has_names = texts & {"name", "title", "2"} and self._type_of(path, "name")
                if has_names and node_type not in found["names"]:
                    found["names"][str(node_type)] = self._use(path)
        return {key: paths for key, paths in found.items() if paths}

    def unused(self) -> list[str]:
        return [os.path.basename(path) for path in self._tables if path not in self._used]

    def _test(self, edges: dict[str, int]) -> dict[str, Any]:
        """Finds the relation whose nodes the test file's pairs are, if it can be read as pairs."""
        for path in self._by_role["test"]:
            shares = {}
            for guess in self.guesses:
                known = [self._ids[guess.relation.source], self._ids[guess.relation.destination]]
                with contextlib.suppress(UserError):
                    ends = self._inspector.first_ids(path, replace(guess.spec, is_inherited=True))
                    shares[guess.relation] = min(map(share_among, ends, known))
            if (best := max(shares.values(), default=0)) > 0:
                fitting = [guess for guess in self.guesses if shares.get(guess.relation) == best]
                return {
                    "etype": str(_most_wanted(fitting, edges).relation),
                    "test": self._use(path),
                }
        return {}

    def _type_of(self, path: str, value: str | None) -> NodeType | None:
        """Finds the node type that a table of labels or names, or else a catalogue, describes."""
        scores = {}
        for node_type, known in self._ids.items():
            spec = ColumnSpec(
                INIT_KEY, (node_type, value or ""), kind="values" if value else "catalogue"
            )
            with contextlib.suppress(UserError):
                ids = self._inspector.first_ids(path, spec)[0]
                table = self._inspector.read(path, spec)
                header = table.head.names if table.head else ()
                is_named = node_type in " ".join([title(path), *header]).lower()
                # Types that are both numbered from 1 share ids, so each side must cover the other.
                if cover := share_among(ids, known) * share_among(known, ids):
                    scores[node_type] = cover + is_named
        return max(scores, key=scores.__getitem__, default=None)

    @cached_property
    def _ids(self) -> dict[NodeType, Ids]:
        found = defaultdict(list)
        for guess in self.guesses:
            sources, destinations = self._inspector.first_ids(guess.path, guess.spec)
            found[guess.relation.source].append(sources)
            found[guess.relation.destination].append(destinations)
        return {node_type: Ids.join(ids).distinct()[0] for node_type, ids in found.items()}

    def _use(self, path: str) -> str:
        """Marks a table as used, and returns its path as the config should spell it."""
        self._used.add(path)
        is_beside = not is_url(path) and Path(path).is_relative_to(self._output.absolute().parent)
        return os.path.relpath(path, self._output.parent) if is_beside else path


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hides the readers' lines while files are tried in ways that the config will not use."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def _comment(text: str) -> str:
    return "".join(f"# {''.join(filter(str.isprintable, line))}\n" for line in text.splitlines())


def _named_apart(guesses: list[Guess]) -> list[Guess]:
    """Adds the file's name to each relation that would have the same name as another."""
    named: dict[str, Guess] = {}
    for guess in guesses:
        relation = guess.relation
        if sum(other.relation == relation for other in guesses) > 1:
            verb = "_".join(filter(None, [relation.verb, name_part(title(guess.path))]))
            relation = replace(relation, verb=verb[:50])
        while str(relation) in named:
            relation = replace(relation, verb=f"{relation.verb}_")
        named[str(relation)] = replace(guess, relation=relation)
    return list(named.values())


def _most_wanted(guesses: list[Guess], edges: dict[str, int]) -> Guess:
    """Chooses the relation to score: purchases, or else the main table's rarest common event."""

    def count(guess: Guess) -> int:
        return edges[str(guess.relation)]

    main = max(guesses, key=lambda guess: (_ranks_for_users(guess), count(guess)))
    purchases = [guess for guess in guesses if _PURCHASE.search(guess.relation.verb)]
    events = [one for one in guesses if one.path == main.path and 100 * count(one) >= count(main)]
    return max(purchases, key=count) if purchases else min(events, key=count)


def _ranks_for_users(guess: Guess) -> bool:
    ends = (guess.relation.source, guess.relation.destination)
    return [family(end) is USER_NAMES for end in ends] == [True, False]
