"""The config keys that point at each public data set."""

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
RACE = {"model": "deepwalk", "embed_size": 128, "walk_times": 10, "walk_len": 80, "win_size": 10}


def dataset(data: Path, name: str) -> dict[str, Any]:
    folder = data.absolute() / name
    keys: dict[str, Any] = {
        "etype2files": {r: str(folder / f"{r}.tsv.gz") for r in _RELATIONS[name]}
    }
    if name in _RANKED:
        test = str(folder / "test.tsv.gz")
        keys["eval"] = {"test": test, "etype": _RELATIONS[name][-1], "k": _RANKED[name]}
    return keys
