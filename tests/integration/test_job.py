"""Whole jobs, from the command line."""

import json
import logging
import os
import pty
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from harness import (
    CLUSTER_2_2_2,
    command,
    community_hit_rate,
    read_tsv,
    shardwalk,
    wait_until,
    write_config,
    write_edges,
)

from shardwalk import events
from shardwalk.events import Progress
from shardwalk.models.registry import MODELS


def marks_of(model, cluster):
    if MODELS[model].family == "walk" or model == "lightgcn":
        return [pytest.mark.slow] if cluster and model != "metapath2vec" else []
    if cluster:
        return [pytest.mark.nightly]
    return [] if model in ("auto", "als", "ease", "decoupled_gcn") else [pytest.mark.slow]


@pytest.mark.parametrize(
    ("model", "cluster"),
    [
        pytest.param(model, cluster, marks=marks_of(model, cluster), id=f"{model}-{name}")
        for model in MODELS
        for name, cluster in (("alone", []), ("2-2-2", CLUSTER_2_2_2))
    ],
)
def test_every_model_finds_the_planted_communities(model, cluster):
    done = shardwalk("run", "--conf", f"{model}.yaml", "--json", *cluster)
    result = json.loads(done.stdout)
    assert community_hit_rate(model) > 0.9  # Chance is 1 in 8.
    # Chance is 1 in 16. Clicked items rightly fill half of each list, which leaves about 1 in 3.
    assert result["eval"]["recall"] > 0.25
    assert (result["wire_bytes"] > 0) == bool(cluster)
    assert len([w for w in result["workers"] if w["tally"]["pairs"]]) == (2 if cluster else 1)
    assert done.stderr.count("toy data") == 1
    logs = "".join(path.read_text() for path in Path("logs", model).iterdir())
    assert "error" not in logs
    assert "warning" not in logs


def test_one_seed_and_one_thread_give_the_same_vectors():
    def train(seed):
        shardwalk("run", "--conf", write_config(threads=1, walk_times=2, seed=seed))
        return Path("embeddings/job/item.tsv").read_bytes()

    assert train(1) == train(1) != train(2)


def test_the_trainer_ends_with_the_command_that_makes_embeddings():
    conf = write_config("my job.yaml", embed_size=10)
    done = command("trainer", "--conf", conf, "--set", "save_dir=a $dir")
    assert "in one process" in done.stderr.splitlines()[0]
    assert "part file" in done.stderr
    program, *words = shlex.split(done.stdout.splitlines()[-1])
    command(program, *words)
    as_text = read_tsv("item", "my job")
    assert community_hit_rate("my job") > 0.9

    command(program, *words, "--format", "npy", "--output-dir", "arrays")
    ids = Path("arrays/my job/item.ids.txt").read_text().splitlines()
    np.testing.assert_array_equal(
        np.load("arrays/my job/item.npy"), [as_text[name] for name in ids]
    )
    assert len(ids) == len(as_text)


def test_infer_twice_on_a_checkpoint_of_three_workers():
    conf = write_config(walk_times=3)
    shardwalk("run", "--conf", conf, "--workers", 3, "--param_servers", 3)
    first = Path("embeddings/job/user.tsv").read_bytes()
    for _ in range(2):
        shardwalk("infer", "--conf", conf)
        assert Path("embeddings/job/user.tsv").read_bytes() == first
    assert len(read_tsv("user")) == 480
    assert sorted(path.name for path in Path("embeddings").iterdir()) == [".job.runs.json", "job"]


def test_nodes_without_edges_are_left_out_and_counted():
    nodes = write_edges("nodes.tsv", [("user", n) for n in range(4)] + [("item", 9)])
    edges = write_edges("edges.tsv", [(0, 9, 1), (2, 9, 2), (2, 8, 0), (5, 9, 0)])
    conf = write_config(
        etype2files={"user2item": edges}, ntype2files={"user": nodes, "item": nodes}
    )
    shardwalk("run", "--conf", conf)
    assert (set(read_tsv("user")), set(read_tsv("item"))) == ({"0", "2"}, {"9"})
    manifest = json.loads(Path("embeddings/job/manifest.json").read_text())
    assert manifest["left_out"] == {"user": 3, "item": 1}
    assert manifest["nodes"] == {"user": 2, "item": 1}


def test_a_chain_trains_with_no_filler_node_on_more_workers_than_it_has_rows():
    files = {"n2n": write_edges("chain.tsv", [(1, 2), (2, 3)])}
    conf = write_config(model="deepwalk", etype2files=files, symmetry=False, walk_len=10)
    shardwalk("run", "--conf", conf, "--workers", 2, "--param_servers", 4, "--graph_servers", 4)
    assert set(read_tsv("n")) == {"1", "2", "3"}


@pytest.mark.parametrize("cluster", [[], ["--workers", "2"]], ids=["alone", "cluster"])
def test_a_bad_line_ends_the_job_with_its_place(cluster):
    files = {"u2i": write_edges("edges.tsv", [(1, 2)] * 499 + [(1,)] + [(1, 2)] * 500)}
    done = shardwalk("run", "--conf", write_config(etype2files=files), *cluster, code=2)
    assert "edges.tsv, line 500" in done.stderr


def test_a_diverging_job_stops_and_leaves_the_old_output():
    conf = write_config(walk_times=2)
    shardwalk("run", "--conf", conf)
    before = Path("embeddings/job/item.tsv").read_bytes()
    assert "no longer finite" in shardwalk("run", "--conf", conf, "--set", "lr=1e6", code=1).stderr
    assert Path("embeddings/job/item.tsv").read_bytes() == before


def test_a_folder_of_other_things_is_never_replaced():
    write_edges("embeddings/job/thesis.txt", [])
    assert "not an embeddings folder" in shardwalk("run", "--conf", write_config(), code=2).stderr
    assert Path("embeddings/job/thesis.txt").exists()
    assert not Path("checkpoints").exists()


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_child_outlives_a_run(how, processes):
    run = processes.start("shardwalk", "run", "--conf", write_config(epochs=5000), *CLUSTER_2_2_2)
    run.wait_for("Joined job")
    children = psutil.Process(run.pid).children()
    assert sorted(child.cmdline()[3] for child in children) == sorted(
        2 * ["graph_server", "param_server", "trainer"]
    )
    run.send_signal(how)
    run.ends_with(-how if how == signal.SIGKILL else 1)

    def is_gone(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(is_gone, children)), "the children to end", seconds=10)


def test_progress_is_a_bar_on_a_terminal_and_plain_lines_in_a_log():
    words = ["run", "--conf", write_config(threads=1)]
    plain = shardwalk(*words).stderr
    assert "\r" not in plain
    assert "pairs/s" in plain
    ours, theirs = pty.openpty()
    endless = [sys.executable, "-m", "shardwalk", *words, "--set", "epochs=100000"]
    with subprocess.Popen(endless, stderr=theirs) as run:
        os.close(theirs)
        shown = b""
        try:
            while not re.search(rb"\r[^\r]*%\|[^\r]*loss[^\r]*left", shown):
                shown += os.read(ours, 4096)
        finally:
            run.kill()


def test_the_time_left_goes_by_the_pace_of_the_steps_and_not_by_the_set_up(monkeypatch):
    now = 0
    monkeypatch.setattr(Progress, "seconds", property(lambda _: now))
    progress, shown = Progress("Training"), []
    # The set-up takes 100 s, and then each tenth takes 4 s, until the job goes back.
    for now, share in [(50, 0), (104, 0.1), (108, 0.2), (110, 0.2), (112, 0.3), (113, 0.1)]:  # noqa: B007
        progress.update(share, "")
        shown.append(progress.stage.figures)
    assert shown == ["", "", "32.0 s left", "30.0 s left", "28.0 s left", ""]


def test_a_run_says_a_dozen_lines_and_keeps_the_details_in_its_log_file():
    said = shardwalk("run", "--conf", "auto.yaml").stderr
    lines = [line for line in said.splitlines() if not re.match(r"\w+: \d?\d%", line)]
    assert len(set(lines)) == len(lines) <= 12, said
    assert re.search("Recall@20 0.4.* most popular 0.07", said)
    assert "Recall by degree" in Path("logs/auto/run.log").read_text()


def test_help_servers_and_walk_models_stay_light():
    def imports(*words):
        argv = [sys.executable, "-X", "importtime", *words]
        lines = subprocess.run(argv, capture_output=True, text=True, check=True).stderr.splitlines()
        return {line.rpartition("|")[2].strip() for line in lines}

    assert not {"numpy", "grpc", "yaml"} & imports("-m", "shardwalk", "--help")
    assert not {"torch", "grpc"} & imports(
        "-m", "shardwalk", "run", "--conf", write_config(walk_times=1)
    )
    servers = imports("-c", "import graph_server.serve, param_server.serve")
    assert "grpc" in servers
    assert "torch" not in servers


def test_a_bad_held_out_line_is_found_before_training():
    test = {"test": write_edges("test.tsv", [("u1", 1000), ("u2",)]), "etype": "user2buy2item"}
    assert "test.tsv, line 2" in shardwalk("run", "--conf", write_config(eval=test), code=2).stderr
    assert not Path("checkpoints").exists()


def test_a_long_wait_after_the_last_step_is_not_logged_again_and_again(monkeypatch):
    clock, shown = [0.0], []
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    handler = logging.Handler()
    handler.emit = lambda record: shown.append(record.progress.share)
    handler.addFilter(events._Thinned())
    monkeypatch.setattr(events.log, "handlers", [handler])
    monkeypatch.setattr(events.log, "isEnabledFor", lambda _: True)
    progress = events.Progress("Training")
    for share in (0.5, 0.999, 1, 1):
        clock[0] += 100
        progress.update(share, "")
    progress.end()
    assert shown == [0.5, 1]
