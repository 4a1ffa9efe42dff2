"""The config keys that point at each public data set."""

import gzip
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

_RELATIONS = {
    "blogcatalog": ["user2user"],
    "cora": ["paper2paper"],
    "gatne-amazon": ["item2ra2item", "item2rb2item"],
    "gowalla": ["user2item"],
    "movietweetings": ["user2item"],
    "taobao": ["user2view2item", "user2cart2item", "user2buy2item"],
}
_RANKED = {"gowalla": 20, "movietweetings": 20, "taobao": 10}
_FEATURED = {"cora": "paper", "movietweetings": "item"}
RACE = {"model": "deepwalk", "embed_size": 128, "walk_times": 10, "walk_len": 80, "win_size": 10}
LARGE = RACE | {
    "embed_size": 64,
    "walk_times": 1,
    "walk_len": 10,
    "win_size": 2,
    "output_format": "npy",
}


def dataset(data: Path, name: str) -> dict[str, Any]:
    folder = data.absolute() / name
    keys: dict[str, Any] = {
        "etype2files": {r: str(folder / f"{r}.tsv.gz") for r in _RELATIONS[name]}
    }
    if name in _RANKED:
        test = str(folder / "test.tsv.gz")
        keys["eval"] = {"test": test, "etype": _RELATIONS[name][-1], "k": _RANKED[name]}
    return keys


def read_table(path: Path) -> list[list[str]]:
    return [line.split("\t") for line in gzip.decompress(path.read_bytes()).decode().splitlines()]


def write_table(path: Path, rows: Iterable[Sequence[str]]) -> str:
    path.write_text("".join("\t".join(row) + "\n" for row in rows))
    return str(path)


def feature_lines(data: Path, name: str) -> list[list[str]]:
    """Cora's words or MovieTweetings' genres, as the lines of a node file."""
    return [
        [_FEATURED[name], node, "s " + ",".join(f"tag:{value}" for value in values.split())]
        for node, values in read_table(data / name / "features.tsv.gz")
    ]


def with_features(data: Path, name: str, folder: Path) -> dict[str, Any]:
    path = write_table(folder / "nodes.tsv", feature_lines(data, name))
    return {"ntype2files": {_FEATURED[name]: path}, "slots": ["tag"]}


def with_cora_labels(data: Path, folder: Path) -> dict[str, Any]:
    """The 140 of the training split."""
    classes, split = (read_table(data / f"cora/{name}.tsv.gz") for name in ("labels", "split"))
    known = {node for node, part in split if part == "train"}
    return {
        "labels": write_table(folder / "labels.tsv", (row for row in classes if row[0] in known))
    }
