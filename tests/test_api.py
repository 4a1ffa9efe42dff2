"""The Python API."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from harness import ROOT, TOY

import shardwalk


def clicks():
    frame = pd.read_csv(TOY / "clicks.tsv", sep="\t", names=["user", "item"])
    return frame.assign(user=frame.user.str[1:].astype(int), item=frame.item - 1000)


def as_matrix(frame):
    return scipy.sparse.csr_array((np.ones(len(frame)), (frame.user, frame.item)))


def as_file(frame):
    frame.to_csv("clicks.csv", index=False)
    return Path("clicks.csv")


def as_filtered_and_categorical(frame):
    return frame.sample(frac=1, random_state=0).astype({"user": "category", "item": "string"})


@pytest.mark.parametrize(
    "form", [pd.DataFrame, pa.table, as_matrix, as_file, as_filtered_and_categorical]
)
def test_any_table_finds_the_communities_and_leaves_nothing_behind(form, capsys):
    found = shardwalk.fit(form(clicks()), verbose=False)
    assert found.types == ["item", "user"]
    assert sorted(map(int, found.ids("item"))) == list(range(320))
    assert (
        np.mean([int(found.similar("item", item, 1)[0].id) % 8 == item % 8 for item in range(320)])
        > 0.9
    )
    assert (
        np.mean(
            [int(found.similar("user", u, 1, among="item")[0].id) % 8 == u % 8 for u in range(480)]
        )
        > 0.9
    )
    assert capsys.readouterr().err == ""
    assert {path.name for path in Path().iterdir()} <= {"clicks.csv"}


def test_one_event_table_is_split_held_out_saved_and_loaded():
    events = clicks().assign(
        kind=["view", "view", "buy"] * 1920,
        at=pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(5760) % 50, "D"),
    )
    found = shardwalk.fit(
        dict.fromkeys(["user2view2item", "user2buy2item"], events),
        where={"user2view2item": "kind=view", "user2buy2item": "kind=buy"},
        eval={"hold_out": 0.1, "time_column": "at", "etype": "user2buy2item"},
        embed_size=16,
    )
    assert found.scores["recall@20"] > 0.2
    assert ("item", 7) in found
    assert ("item", "007") not in found
    assert found["item", 7].tolist() == found.vectors("item", ["3", "7"])[1].tolist()
    first, second = found.similar("item", 7, 2)
    assert found.similar("item", 7, 1, without=[first.id]) == [second]

    found.save("kept", format="parquet")
    again = shardwalk.load("kept")
    assert (again.scores, again.ids("user")) == (found.scores, found.ids("user"))
    assert np.array_equal(again.vectors("user"), found.vectors("user"))
    assert Path("kept/report.html").exists()
    with pytest.raises(KeyError, match="no vector for the item 'x'"):
        again["item", "x"]
    with pytest.raises(KeyError, match="Did you mean item"):
        again.ids("items")


@pytest.mark.parametrize(
    ("edges", "settings", "message"),
    [
        (pd.DataFrame({"user": [1, 2], "item": ["a", None]}), {}, "the table of user2item, row 2"),
        (pd.DataFrame({"user": [1, "b"], "item": [1, 2]}), {}, "cannot be read as a table"),
        (42, {}, "this int cannot be read"),
        (TOY / "buys.tsv", {"embedsize": 3}, "Did you mean embed_size"),
    ],
)
def test_a_mistake_names_its_place(edges, settings, message):
    with pytest.raises(shardwalk.ShardwalkError, match=message):
        shardwalk.fit(edges, **settings)


@pytest.mark.parametrize("model", ["metapath2vec", "lightgcn"])
def test_ctrl_c_ends_the_training_and_the_next_fit_works(model):
    # A shell starts its background jobs with the signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    shardwalk.fit(clicks(), model, epochs=1)
    threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        shardwalk.fit(clicks(), model, epochs=100_000)
    time.sleep(0.3)
    used = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - used < 0.1, "a thread still trains"
    assert len(shardwalk.fit(clicks(), model, epochs=1).ids("item")) == 320


def test_the_readme_s_lines_run():
    (lines,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    Path("toy_data").symlink_to(TOY)
    said = subprocess.run([sys.executable, "-c", lines], capture_output=True, text=True, check=True)
    assert "Neighbour(type='item'" in said.stdout
