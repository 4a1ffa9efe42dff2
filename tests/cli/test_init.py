"""`shardwalk init`, and the tutorial that starts with it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import yaml
from harness import ROOT, TOY, shardwalk, shardwalk_json, write_edges

from shardwalk.cli.init import init
from shardwalk.errors import UserError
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


def drafted(*paths, **flags):
    Path("job.yaml").unlink(missing_ok=True)
    init(list(map(str, paths)), Path("job.yaml"), "utf-8", **flags)
    return yaml.safe_load(Path("job.yaml").read_text())


def test_each_table_of_a_folder_or_a_zip_gets_its_place():
    write_edges("d/plays.dat", [("songId", "listenerId", "plays")] + [(b, a, 2) for a, b in PAIRS])
    write_edges(
        "d/friends.dat", [("listenerId", "friendId")] + [(n // 2, n) for n in range(40)] * 30
    )
    write_edges(
        "d/songs.dat", [("songId", "title", "year")] + [(n, f"Song {n}", 1) for n in range(53)]
    )
    write_edges("d/people.dat", [("listenerId", "age", "job")] + [(n, 30, 1) for n in range(41)])
    write_edges("d/test.tsv", PAIRS[:50])
    write_edges("d/notes.py", [("import os",)])
    for folder in ("d", Path(shutil.make_archive("all", "zip", ".", "d")).name):
        config, inside = drafted(folder), folder.replace("zip", "zip/d")
        assert config["etype2files"] == {
            "listener2song": f"{inside}/plays.dat",
            "listener2listener": f"{inside}/friends.dat",
        }
        assert config["columns"]["listener2song"] == ["listenerId", "songId", "plays"]
        assert config["eval"] == {"etype": "listener2song", "test": f"{inside}/test.tsv"}
        assert config["model"] == "auto" and config["features"] == {
            "listener": f"{inside}/people.dat",
            "song": f"{inside}/songs.dat",
        }
        assert config["names"] == {"song": f"{inside}/songs.dat"} and "gate" not in config
        assert "# Not used: notes.py\n" in Path("job.yaml").read_text()


def test_a_folder_of_parts_is_one_table():
    for month in ("may", "june"):
        write_edges(f"d/{month}.tsv", [("user", "item", "clicked")] + [(*p, 1) for p in PAIRS])
    config = drafted("d")
    assert (config["etype2files"], config["where"]) == (
        {"user2item": "d"},
        {"user2item": "clicked>0"},
    )


def test_a_shop_s_export_has_customers_and_items_not_invoices():
    header = ("InvoiceNo", "StockCode", "Quantity", "InvoiceDate", "CustomerID")
    rows = [
        (7, b, n % 9 - 1, f"2024-01-{1 + n % 28}", f"{a}.0" * (n > 150))
        for n, (a, b) in enumerate(PAIRS)
    ]
    config = drafted(write_edges("sales.tsv", [header, *rows]))
    assert config["etype2files"] == {"customer2item": "sales.tsv"}
    assert config["columns"] == ["CustomerID", "StockCode", "Quantity"]
    assert config["eval"]["time_column"] == "InvoiceDate"
    write_edges("sales.tsv", [header, *rows, (7, 1, 1, "", 1)])
    assert "time_column" not in drafted("sales.tsv")["eval"]


def test_what_init_cannot_know_it_asks_for_as_a_flag():
    write_edges("t.tsv", [("a b", "venue", "guest")] + [(1, *pair) for pair in PAIRS])
    assert "the command:\n  --columns 'a b,venue'" in shardwalk("init", "t.tsv", code=2).stderr
    assert written("t.tsv", "--columns", "guest,venue")["etype2files"] == {"guest2venue": "t.tsv"}
    write_edges("train.txt", [range(n, n + 2 + n % 5) for n in range(50)])
    with pytest.raises(UserError, match="--format adjacency"):
        drafted("train.txt")
    assert drafted("train.txt", file_format="adjacency")["format"] == {"user2item": "adjacency"}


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
