"""The Python API."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import fsspec
import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
import scipy.sparse
from graphs import weighted_edges
from harness import ROOT, TOY, write_edges
from msgspec.structs import replace

import shardwalk
from shardwalk import api
from shardwalk.graph.connect import open_local_graph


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
        (
            pd.DataFrame({"user": [1, 2], "item": [1, 2], "weight": [1, np.inf]}),
            {"model": "lightgcn"},
            "the table of user2item, row 2",
        ),
        ([(1, 2), (1, 2, 3)], {}, "row 2 has 3 values, and the first 2"),
        ([], {}, "it is empty"),
        (np.ones((9, 6)), {}, "may be a list of edges or a matrix"),
        (nx.Graph([(1, "1")]), {}, "two of its nodes are the same as text"),
        ({"user2item": nx.path_graph(3)}, {}, "no `bipartite` attribute"),
        ({"clicks": clicks(), "buys": clicks()}, {}, "is not a relation's name"),
        ([TOY / "buys.tsv", "absent.tsv"], {}, "absent.tsv: no such file"),
        (TOY / "buys.tsv", {"names": {"item": 42}}, "names.item: this int cannot be read"),
        (TOY / "buys.tsv", {"factors": 3}, "Did you mean embed_size"),
        (42, {}, "this int cannot be read"),
        (TOY / "buys.tsv", {"embedsize": 3}, "Did you mean embed_size"),
    ],
)
def test_a_mistake_names_its_place(edges, settings, message):
    with pytest.raises(shardwalk.ShardwalkError, match=message):
        shardwalk.fit(edges, **settings)


@pytest.fixture
def read(monkeypatch):
    """Gives the relation and the weighted edges that `fit` would train on."""

    def load_only(config):
        graph = open_local_graph(replace(config, symmetry=False))
        edges = graph.summary.relations[0].name, sorted(weighted_edges(graph))
        return SimpleNamespace(embeddings="unused", edges=edges)

    def fit(*given, **settings):
        results = []
        monkeypatch.setattr(
            api, "run_job", lambda job: results.append(load_only(job.config)) or results[0]
        )
        monkeypatch.setattr(api, "_OrderedEmbeddings", lambda *_: None)
        shardwalk.fit(*given, verbose=False, **settings)
        return results[0].edges

    return fit


ROWS = [(n % 5, 10 + n % 7, 1 + n % 3) for n in range(12)]
FRAME = pd.DataFrame(ROWS, columns=["user", "item", "weight"])


def as_parts():
    return [write_edges("a/day.tsv", ROWS[:5]), Path(write_edges("b/day.tsv", ROWS[5:]))]


def as_parts_with_odd_names_and_a_url():
    with fsspec.open("memory://logs/late.tsv.gz", "wt", compression="gzip") as file:
        file.writelines(f"{a}\t{b}\t{weight}\n" for a, b, weight in ROWS[8:])
    local = [write_edges("_early.tsv", ROWS[:4]), write_edges("noon.tmp", ROWS[4:8])]
    return [*local, "memory://logs/late.tsv.gz"]


def as_bipartite_graph():
    graph = nx.Graph()
    graph.add_nodes_from(FRAME.item.tolist(), bipartite=1)
    graph.add_nodes_from(FRAME.user.tolist(), bipartite=0)
    graph.add_weighted_edges_from(ROWS)
    return graph


def as_dense_matrix():
    matrix = np.zeros((5, 17))
    matrix[FRAME.user, FRAME.item] = FRAME.weight
    return matrix


FORMS = {
    "array": lambda: np.array(ROWS),
    "float array": lambda: np.array(ROWS, float),
    "array with times": lambda: np.array([(*row, 1715000000) for row in ROWS]),
    "record array": lambda: FRAME[["item", "weight", "user"]].to_records(index=False),
    "dense matrix": as_dense_matrix,
    "dok matrix": lambda: scipy.sparse.dok_array(as_dense_matrix()),
    "tuples": lambda: ROWS,
    "generator": lambda: (list(row) for row in ROWS),
    "dicts": lambda: FRAME.to_dict("records"),
    "columns": lambda: FRAME.to_dict("list"),
    "counter": lambda: Counter({(user, item): weight for user, item, weight in ROWS}),
    "paths": as_parts,
    "odd paths": as_parts_with_odd_names_and_a_url,
    "frames": lambda: [FRAME[:5], FRAME[5:]],
    "unnamed frame": lambda: pd.DataFrame(ROWS),
    "grouped series": lambda: FRAME.groupby(["user", "item"]).weight.sum(),
    "indexed frame": lambda: FRAME.set_index("user"),
    "mixed ids": lambda: FRAME.assign(user=[str(u) if u % 2 else u for u in FRAME.user]),
    "polars": lambda: (
        pl.from_pandas(FRAME).cast({"user": pl.String}).cast({"user": pl.Categorical})
    ),
    "lazy polars": lambda: pl.from_pandas(FRAME).lazy().filter(pl.col("weight") > 0),
    "arrow dataset": lambda: pyarrow.dataset.dataset(pa.table(FRAME)),
    "arrow stream": lambda: pa.table(FRAME).to_reader(5),
    "networkx": as_bipartite_graph,
}


@pytest.mark.parametrize("form", FORMS)
def test_whatever_a_notebook_holds_gives_the_same_edges(form, read):
    expected = sorted((str(user), str(item), weight) for user, item, weight in ROWS)
    name, edges = read(FORMS[form]())
    assert (name, [(a, b, round(weight, 3)) for a, b, weight in edges]) == ("user2item", expected)


@pytest.mark.parametrize(
    ("edges", "columns"),
    [
        (FRAME, [1, 2]),
        (np.array([(9, 9, 9, *row) for row in ROWS]), (4, 5)),
        (np.array(ROWS).T[:2], None),
    ],
)
def test_columns_count_from_one_and_an_edge_index_has_a_row_for_each_end(edges, columns, read):
    assert read(edges, columns=columns)[1] == sorted((str(a), str(b), 1) for a, b, _ in ROWS)


KARATE = nx.karate_club_graph()
FRIENDS = nx.to_pandas_edgelist(KARATE)
SQUARE = scipy.sparse.csr_array(np.triu(np.ones((6, 6))))


@pytest.mark.parametrize(
    ("edges", "model", "relation"),
    [
        (FRIENDS, "node2vec", "node2node"),
        (FRIENDS, "auto", "node2node"),
        (nx.to_scipy_sparse_array(KARATE), "auto", "node2node"),
        (SQUARE, "auto", "user2item"),
        (SQUARE, "als", "user2item"),
        (FRIENDS, "graphsage", "node2node"),
        (FRIENDS, "lightgcn", "user2item"),
        (KARATE, "metapath2vec", "node2node"),
        (KARATE.edges, "deepwalk", "node2node"),
        (list(KARATE.edges), "node2vec", "node2node"),
        (list(KARATE.edges), "lightgcn", "user2item"),
        (nx.to_numpy_array(KARATE), "gat", "node2node"),
        (SQUARE, "node2vec", "node2node"),
        (SQUARE, "lightgcn", "user2item"),
        (SQUARE, "graphsage", "user2item"),
        (scipy.sparse.eye_array(6), "lightgcn", "user2item"),
        (clicks(), "deepwalk", "user2item"),
        (TOY / "clicks.tsv", "deepwalk", "user2item"),
    ],
)
def test_edges_without_a_relation_s_name_are_of_one_type_or_two(edges, model, relation, read):
    assert read(edges, model)[0] == relation


def test_a_file_is_of_one_type_by_its_header_and_is_refused_where_that_is_unclear(read):
    FRIENDS.to_csv("named.csv", index=False)
    assert read("named.csv", "node2vec")[0] == "node2node"
    assert (
        read("named.csv", "node2vec", eval={"hold_out": 0.1, "etype": "user2item"})[0]
        == "user2item"
    )
    with pytest.raises(shardwalk.ShardwalkError, match=r"Pass \{'node2node': path\} for one"):
        read(write_edges("bare.tsv", KARATE.edges), "node2vec")


@pytest.mark.parametrize("edges", [KARATE, nx.to_scipy_sparse_array(KARATE)])
def test_an_undirected_edge_is_stored_once_each_way(edges, read):
    assert len(read(edges, "deepwalk")[1]) == 78
    assert len(read(edges, "deepwalk", symmetry=False)[1]) == 2 * 78


def test_a_matrix_s_vectors_are_in_row_order_even_with_an_empty_row():
    frame = clicks()
    found = shardwalk.fit(as_matrix(frame[frame.user != 7]), "metapath2vec", walk_times=1)
    assert found.ids("user") == [str(row) for row in range(480)]
    assert found.ids("item") == [str(column) for column in range(320)]
    assert np.array_equal(found.vectors("item"), found.vectors("item", range(320)))
    assert np.array_equal(found.vectors("user")[8:], found.vectors("user", range(8, 480)))
    assert not found.vectors("user")[7].any()
    assert ("user", 7) not in found


def test_a_graph_s_vectors_are_in_the_order_of_its_nodes():
    graph = nx.relabel_nodes(KARATE, {node: float(33 - node) for node in KARATE})
    found = shardwalk.fit(graph, "node2vec", walk_times=1)
    assert found.ids("node") == [str(33 - node) for node in range(34)]


def test_a_table_serves_wherever_a_key_takes_a_path(capsys):
    frame, items = clicks().drop_duplicates(), pd.Series(range(320))
    test = frame.sample(300, random_state=0)
    found = shardwalk.fit(
        frame.drop(test.index),
        "metapath2vec",
        eval={"test": test, "labels": pd.DataFrame({"item": items, "label": items % 8})},
        label_type="item",
        names={"item": {item: f"Gadget {item}" for item in items}},
        output_dir="out",
    )
    assert found.scores["recall@20"] > 0.2
    assert found.scores["micro_f1"] > 0.9
    assert "Gadget " in Path("out/job/report.html").read_text()
    said = capsys.readouterr().err
    assert "the table of eval.test" in said
    assert "input-" not in said


def test_labels_and_node_features_may_be_tables():
    found = shardwalk.fit(
        KARATE,
        "decoupled_gcn",
        labels=pd.Series(dict(KARATE.nodes(data="club"))),
        ntype2files={"node": pd.DataFrame({"id": range(35), "size": np.arange(35) / 7})},
        dense_features=True,
        epochs=1,
    )
    assert ("node", 34) in found, "a node with features and no edge has a vector"


COMMUNITY = np.arange(328) % 8


@pytest.mark.parametrize(
    "catalogue",
    [
        pd.DataFrame({"item": range(328), "shelf": [f"shelf-{c}" for c in COMMUNITY]}).set_index(
            "item"
        ),
        np.eye(8)[COMMUNITY],
    ],
)
def test_features_in_memory_place_new_items_in_their_community(catalogue):
    found = shardwalk.fit(clicks(), "als", features={"item": catalogue}, verbose=False)
    for item in range(320, 328):
        assert int(found.similar("item", item, 1, only=range(320))[0].id) % 8 == item % 8


def test_the_log_names_only_files_that_last(capsys):
    shardwalk.fit(clicks(), "als")
    said = capsys.readouterr().err
    assert "Graph: nodes" in said and "Wrote" not in said and "shardwalk-" not in said
    assert "the table of user2item: source" in said
    shardwalk.fit(clicks(), "als", output_dir="kept")
    assert f"Wrote to {Path('kept').resolve()}" in capsys.readouterr().err


def test_default_walks_join_an_item_to_its_brand_s_sector():
    brands = [(item, item // 3) for item in range(360)]
    sectors = [(brand, brand % 6) for brand in range(120)]
    found = shardwalk.fit({"item2brand": brands, "brand2sector": sectors}, "metapath2vec")
    nearest = [
        found.similar("item", i, 1, without=range(i // 3 * 3, i // 3 * 3 + 3))[0]
        for i in range(360)
    ]
    assert np.mean([int(one.id) // 3 % 6 == i // 3 % 6 for i, one in enumerate(nearest)]) > 0.9


def test_fit_is_gated_only_when_asked():
    def fit(users, **gate):
        frame = clicks()
        return shardwalk.fit(
            frame[frame.user < users], "deepwalk", output_dir="out", walk_times=1, **gate
        )

    fit(480)
    with pytest.raises(shardwalk.ShardwalkError, match="with gate=None"):
        fit(20, gate={})
    assert len(fit(20).ids("user")) == 20
    assert len(fit(2, gate=None).ids("user")) == 2


HOST_PROGRAM = """
import ctypes, logging, os, random, signal, sys, threading, warnings
import numpy as np, pyarrow.parquet, torch

torch.manual_seed(5)
torch.set_num_threads(3)
logging.basicConfig(level=logging.DEBUG)
ours = logging.getLogger("shardwalk")
ours.addHandler(logging.NullHandler())
ours.handlers[0].name = "console"


def state():
    return {
        "environment": dict(os.environ),
        "logging": (logging.raiseExceptions, logging.root.level, list(logging.root.handlers)),
        "our logger": (ours.level, ours.propagate, list(ours.handlers)),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_rng_state().tolist()),
        "random": (random.getstate(), np.random.get_state()[1].tolist()),
        "signals": [signal.getsignal(one) for one in (signal.SIGINT, signal.SIGTERM)],
        "folder": (os.getcwd(), os.listdir(), list(sys.path)),
    }


before = state()
import shardwalk

pairs = [(f"u{n % 31}", n % 37) for n in range(300)]
for model in ("metapath2vec", "lightgcn", "graphsage"):
    shardwalk.fit(pairs, model, epochs=1, threads=1, p=2, verbose=False)
    assert [key for key, value in state().items() if value != before[key]] == [], model

# Threads that allocate at the same time each get an arena, unless malloc has been limited.
libc, together = ctypes.CDLL(None), threading.Barrier(4)
threads = [threading.Thread(target=lambda: (libc.malloc(9999), together.wait())) for _ in range(4)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
libc.malloc_stats()
"""


@pytest.mark.slow
def test_fit_leaves_the_host_program_as_it_was():
    unset = {
        name: value for name, value in os.environ.items() if not name.startswith(("OMP", "MALLOC"))
    }
    done = subprocess.run(
        [sys.executable, "-c", HOST_PROGRAM], capture_output=True, text=True, env=unset
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Arena ") > 4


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
    assert len(re.findall(r"u[37] +[1-5] +item +1\d{3} ", said.stdout)) == 10
    assert ("user", "u3") in shardwalk.load("embeddings/notebook")
