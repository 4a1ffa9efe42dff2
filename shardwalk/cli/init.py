"""`shardwalk init`: a commented config for some data files."""

import dataclasses
import importlib.util
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

import yaml

from shardwalk.cli.guess import Guess, guess_relations, name_part
from shardwalk.config.loading import locate_input, make_config
from shardwalk.diagnostics.profile import DataProfile, profile_data
from shardwalk.errors import UserError
from shardwalk.events import log
from shardwalk.paths import is_url

_MAX_LIGHTGCN_EDGES = 20_000_000
_MAX_HELD_OUT_EDGES = 1_000_000
_COMMENTS = {
    "model": (
        "metapath2vec and deepwalk are the fastest. lightgcn ranks items best, and needs torch."
    ),
    "etype2files": "Each relation, as srctype2dsttype or srctype2name2dsttype, and its edges.\n"
    "Check the types: if both columns hold one kind of node, write the same type twice.",
    "columns": "The source, the destination and perhaps a weight.",
    "where": "Each relation's rows of the table.",
    "encoding": "Of the data files.",
    "eval": "These edges are kept out of training, to score the result on.",
    "embed_size": "Values in a vector.",
    "output_format": "tsv, npy, parquet or word2vec.",
    "gate": "A result that has shrunk this much since the last one is not published.",
}


def init(paths: Sequence[str], output: Path, encoding: str) -> None:
    if output.exists():
        raise UserError(output, "this file exists", "Remove it, or choose another with --output.")
    # Refuses an unknown encoding before a file is read with it.
    make_config(
        {"model": "deepwalk", "etype2files": {"a2b": "-"}, "encoding": encoding},
        Path(),
        lambda _: "--encoding",
    )
    located = dict.fromkeys(locate_input(path, [Path()]) for path in paths)
    guesses = _named_apart([guess for path in located for guess in guess_relations(path, encoding)])
    settings = _reading(guesses, output, encoding)
    profile = profile_data(
        make_config({"model": "deepwalk"} | settings, output.parent, lambda _: str(output))
    )
    log.info("%s", profile)

    choices = {
        "embed_size": 64,
        "output_format": "tsv",
        "gate": {"min_node_ratio": 0.8, "min_edge_ratio": 0.8},
    }
    settings = (
        {"model": _model(guesses, profile)}
        | settings
        | {"eval": _scoring(guesses, profile)}
        | choices
    )
    notes = [f"{name}: {found.edges:,} edges" for name, found in profile.relations.items()]
    blocks = [
        _comment(
            "\n".join([*notes, *(f"Likely mistake: {one}" for one in profile.likely_mistakes)])
        )
    ]
    for key, value in settings.items():
        blocks.append(
            _comment(_COMMENTS[key])
            + yaml.safe_dump({key: value}, sort_keys=False, allow_unicode=True, width=1000)
        )
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text("\n".join(blocks), encoding="utf-8")
    log.info(
        "Wrote %s. Read it through, and then:\nshardwalk run --conf %s",
        output.absolute(),
        shlex.quote(str(output)),
    )


def _comment(text: str) -> str:
    return "".join(f"# {''.join(filter(str.isprintable, line))}\n" for line in text.splitlines())


def _named_apart(guesses: list[Guess]) -> list[Guess]:
    """Relations that would have one name take their files' names."""
    named: dict[str, Guess] = {}
    for guess in guesses:
        relation = guess.relation
        if sum(other.relation == relation for other in guesses) > 1:
            title = name_part(Path(guess.path).name.partition(".")[0])
            relation = dataclasses.replace(
                relation, verb="_".join(filter(None, [relation.verb, title]))[:50]
            )
        while str(relation) in named:
            relation = dataclasses.replace(relation, verb=f"{relation.verb}_")
        named[str(relation)] = dataclasses.replace(guess, relation=relation)
    return list(named.values())


def _reading(guesses: list[Guess], output: Path, encoding: str) -> dict[str, object]:
    def shown(path: str) -> str:
        beside = not is_url(path) and Path(path).is_relative_to(output.absolute().parent)
        return os.path.relpath(path, output.parent) if beside else path

    columns = {str(guess.relation): list(guess.columns) for guess in guesses}
    settings = {
        "etype2files": {str(guess.relation): shown(guess.path) for guess in guesses},
        "columns": list(guesses[0].columns)
        if len({guess.columns for guess in guesses}) == 1
        else columns,
        "where": {str(guess.relation): guess.where for guess in guesses if guess.where},
        "encoding": encoding * (encoding != "utf-8"),
    }
    return {key: value for key, value in settings.items() if value}


def _model(guesses: list[Guess], profile: DataProfile) -> str:
    if all(guess.relation.source == guess.relation.destination for guess in guesses):
        return "deepwalk"
    is_small = sum(found.edges for found in profile.relations.values()) <= _MAX_LIGHTGCN_EDGES
    return "lightgcn" if is_small and importlib.util.find_spec("torch") else "metapath2vec"


def _scoring(guesses: list[Guess], profile: DataProfile) -> dict[str, object]:
    """Of several events, the rarest is mostly the one that matters, as a purchase does."""
    edges = {guess: profile.relations[str(guess.relation)].edges for guess in guesses}
    scored = min(
        (one for one in edges if 100 * edges[one] >= max(edges.values())), key=edges.__getitem__
    )
    scoring: dict[str, object] = {
        "etype": str(scored.relation),
        "hold_out": float(f"{min(0.05, _MAX_HELD_OUT_EDGES / edges[scored]):.1g}"),
    }
    is_timed = scored.time and all(guess.time == scored.time for guess in guesses)
    return scoring | ({"time_column": scored.time} if is_timed else {})
