"""Reads an input as a load would, but gives its edges back in order and builds no graph."""

from pathlib import Path

import pytest
import yaml
from harness import config_of

from shardwalk.data.sources import edge_source
from shardwalk.errors import UserError
from shardwalk.ids import Ids


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(name)


def source_of(path, relation="user2item", **settings):
    config = config_of(model="deepwalk", etype2files={relation: str(path)}, **settings)
    return edge_source(config.etype2files[relation], config)


def rows_of(source):
    """Each edge as text: its two ids, and its weight if the input has weights."""
    rows = []
    for _, make in source.batches():
        batch = make()
        columns = [Ids(*batch.ids(0)), Ids(*batch.ids(1))]
        columns += [[f"{weight:g}" for weight in batch.weights()]] * source.weighted
        rows += map(" ".join, zip(*columns, strict=True))
    return rows


def read(path, relation="user2item", **settings):
    return rows_of(source_of(path, relation, **settings))


def read_as_advised(path, relation="user2item"):
    """Expects a refusal, and reads the input again with the lines that it says to add."""
    with pytest.raises(UserError, match="It starts:") as refusal:
        read(path, relation)
    lines = yaml.safe_load(refusal.value.remedy.partition("add this to the config:")[2])
    return read(path, relation, **lines)
