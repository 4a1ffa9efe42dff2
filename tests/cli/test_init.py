"""`shardwalk init`, and the tutorial that starts with it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import yaml
from harness import ROOT, TOY, shardwalk, shardwalk_json, write_edges

from shardwalk.formats.embeddings import read_manifest

PAIRS = [(n % 41, n * n % 53) for n in range(600)]


def written(*words):
    shardwalk("init", *words)
    assert shardwalk_json("run", "--conf", "job.yaml", "--set", "model=deepwalk")["eval"]["queries"]
    return yaml.safe_load(Path("job.yaml").read_text())


def test_an_event_table_that_is_sorted_by_event_is_split_and_held_out_by_time():
    rows = [
        (f"2024-01-{1 + n % 28:02}", item, f"u{user}", "page view")
        for n, (user, item) in enumerate(PAIRS * 9)
    ]
    rows += [
        (f"2024-01-{1 + n % 28:02}", item + n % 7, f"u{user}", "buy: #2")
        for n, (user, item) in enumerate(PAIRS)
    ]
    pd.DataFrame(rows, columns=["Timestamp", "ProductId", "Customer ID", "event_type"]).to_csv(
        "a b.csv"
    )
    config = written("a b.csv")
    assert config["where"] == {
        "customer2page_view2product": "event_type=page view",
        "customer2buy_two2product": "event_type=buy: #2",
    }
    assert config["columns"] == ["Customer ID", "ProductId"]
    assert config["eval"] == {
        "etype": "customer2buy_two2product",
        "hold_out": 0.05,
        "time_column": "Timestamp",
    }


@pytest.mark.parametrize(
    ("name", "header", "relation"),
    [
        ("data.tsv", [], "user2item"),
        ("shop2sell2good.tsv", [], "shop2sell2good"),
        ("2024.tsv", [("source", "target")], "node2node"),
        ("data.tsv", [("user1", "user2")], "user2user"),
    ],
)
def test_a_relation_is_named_after_its_file_or_its_header(name, header, relation):
    assert written(write_edges(name, header + PAIRS))["etype2files"] == {relation: name}


def test_several_files_are_several_relations_and_a_config_is_never_written_over():
    assert list(written(TOY / "clicks.tsv", TOY / "buys.tsv")["etype2files"]) == [
        "user2clicks2item",
        "user2buys2item",
    ]
    assert "this file exists" in shardwalk("init", TOY / "buys.tsv", code=2).stderr


@pytest.mark.slow
def test_the_tutorial_s_commands_run_after_the_readme_s():
    readme = (ROOT / "README.md").read_text()
    (config,) = re.findall(r"Name the files in `(.*?)`", readme)
    (notebook,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    Path("toy_data").symlink_to(TOY)
    Path(config).touch()
    subprocess.run([sys.executable, "-c", notebook], capture_output=True, check=True)
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-euc", "".join(blocks)], env=os.environ | path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Drift since the warm start" in done.stderr
    assert read_manifest(Path("embeddings/shop")).scores["recall@20"] > 0.2
    assert len(Path("top20.tsv").read_text().splitlines()) == 20 * 480
