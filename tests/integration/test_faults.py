"""Lost processes, resumed jobs and damaged checkpoints."""

import json
import re
import signal
from pathlib import Path

import numpy as np
import pytest
from harness import (
    CLUSTER_2_2_2,
    NARROW,
    TOY_EDGES,
    child,
    community_hit_rate,
    config_of,
    manifests,
    network,
    shardwalk,
    shardwalk_json,
    wait_until,
    write_config,
)

from shardwalk.coordinator.client import job_status
from shardwalk.errors import StaleError
from shardwalk.launch.supervisor import MAX_RESTARTS
from shardwalk.models.ranking.trainer import RankingTrainer
from shardwalk.training.session import WorkerOptions
from shardwalk.training.worker import train_alone, train_on_cluster

TASK = Path("checkpoints/job")
# Long enough to be caught in the middle, on any machine.
LONG = {"epochs": 30, "threads": 1, "save_seconds": 0.05, **NARROW}


def interrupted(processes, how=signal.SIGKILL, checkpoints=1, **settings):
    run = processes.start("shardwalk", "run", "--conf", write_config(**LONG | settings))
    wait_until(lambda: len(manifests()) >= checkpoints, "a checkpoint")
    run.send_signal(how)
    run.wait()
    assert not manifests()[0].finished
    return manifests()


@pytest.mark.parametrize("coordinator", [False, True])
@pytest.mark.slow
def test_a_run_outlives_the_loss_of_each_role(coordinator, processes):
    run = processes.start("shardwalk", "run", "--conf", write_config(**LONG), *CLUSTER_2_2_2)
    wait_until(manifests, "a checkpoint")
    job_id, number = manifests()[0].job_id, 0 if coordinator else 1
    for module in ("trainer", "graph_server", "param_server"):
        child(run, module, number).kill()
    said = run.ends_with(0)
    assert len(re.findall("SIGKILL, and too little memory .* Restarting", said)) == 3
    assert "Resuming from" in Path("logs/job/param_server-0.log").read_text()
    assert manifests()[0].job_id == job_id
    assert community_hit_rate() > 0.9


def test_a_child_that_keeps_dying_ends_the_run_and_is_named(processes):
    run = processes.start("shardwalk", "run", "--conf", write_config(epochs=5000), "--workers", 1)
    for restarts in range(MAX_RESTARTS + 1):
        wait_until(lambda: run.said.count("Restarting") == restarts, "a restart")  # noqa: B023
        child(run, "graph_server", 0).kill()
    last = run.ends_with(1, seconds=10).partition("error: ")[2]
    assert all(part in last for part in ("graph server 0 at", "SIGKILL", "graph_server-0.log"))


@pytest.mark.slow
def test_the_same_command_resumes_on_another_cluster_past_a_damaged_checkpoint(processes):
    newest, before = interrupted(processes, checkpoints=2)[:2]
    assert "newest job is unfinished" in shardwalk("infer", "--conf", "job.yaml", code=2).stderr
    shardwalk("infer", "--conf", "job.yaml", "--infer_from", TASK / newest.name)
    part = TASK / newest.name / newest.parts[0].file
    part.write_bytes(part.read_bytes()[:-4] + b"\1\2\3\4")
    assert (
        "damaged"
        in shardwalk("infer", "--conf", "job.yaml", "--infer_from", part.parent, code=1).stderr
    )

    done = shardwalk("run", "--conf", "job.yaml", "--json", *CLUSTER_2_2_2)
    assert f"Passing over checkpoint {newest.name}" in done.stderr
    assert f"Resuming from {TASK.absolute() / before.name}" in done.stderr
    result = json.loads(done.stdout)
    assert result["job_id"] == newest.job_id
    # 4 pairs for each node of a walk, less the 20 / 3 that its two ends lack.
    assert result["pairs"] == pytest.approx(before.position.total * (4 * 24 - 20 / 3), rel=0.15)
    assert community_hit_rate() > 0.9


def test_changed_edges_are_trained_anew(processes):
    unfinished = interrupted(processes)[0]
    write_config(
        etype2files=TOY_EDGES | {"user2buy2item": TOY_EDGES["user2click2item"]}, walk_times=1
    )
    done = shardwalk("run", "--conf", "job.yaml", "--json")
    assert re.search("Training anew.*user2buy2item is 5,760 edges", done.stderr)
    assert json.loads(done.stdout)["job_id"] != unfinished.job_id


def test_sigterm_saves_and_a_second_run_of_the_task_is_refused(processes):
    run = processes.start("shardwalk", "run", "--conf", write_config(epochs=5000, threads=1))
    run.wait_for("Training: ")
    assert "another run of this task" in shardwalk("run", "--conf", "job.yaml", code=1).stderr
    assert not manifests()
    run.terminate()
    run.ends_with(1)
    assert manifests()[0].position.first > 0


@pytest.mark.slow
def test_a_stalled_server_is_named_and_the_last_checkpoint_still_loads(processes):
    write_config(**LONG | {"epochs": 100}, wait_seconds=3)
    stalled = processes.cluster(graph_servers=1, param_servers=2)[-1]
    worker = processes.worker()
    wait_until(manifests, "a checkpoint")
    stalled.send_signal(signal.SIGSTOP)
    assert re.search("error: .*parameter server 1 at .* no answer", worker.ends_with(1, seconds=30))
    shardwalk("infer", "--conf", "job.yaml", "--infer_from", TASK / manifests()[0].name)


def test_old_checkpoints_are_pruned():
    jobs = [train_alone(config_of(walk_times=1))[0].manifest.job_id for _ in range(3)]
    assert [manifest.job_id for manifest in manifests()] == jobs[:0:-1]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["metapath2vec", "lightgcn"])
def test_max_time_ends_a_job_that_would_take_hours(model):
    # With narrow vectors, a fast machine would need only minutes for LightGCN.
    width = {"embed_size": 256} if model == "lightgcn" else NARROW
    conf = write_config(model=model, epochs=100_000, max_time=4, threads=1, **width)
    assert shardwalk_json("run", "--conf", conf)["pairs"] > 0
    position = manifests()[0].position
    assert 0 < position.first < position.total / 100
    assert community_hit_rate() > 0.9


@pytest.mark.slow
def test_workers_that_come_and_go_leave_no_trace_in_a_ranking_model(processes, monkeypatch):
    def rows(checkpoint):
        return np.concatenate([part.tables["embedding"] for part in checkpoint])

    settings = {"model": "lightgcn", "compression": "none", "threads": 1}
    alone, config = (
        rows(train_alone(config_of(**settings, task_name="alone"))[0]),
        config_of(**settings),
    )
    processes.cluster(param_servers=2)
    episodes, others, train = [], [], RankingTrainer.train

    def eventful(trainer, work, tables, meter):
        episodes.append((work.first, tables.group.size))
        if len(episodes) == 1:
            others.append(processes.worker())
            with network().coordinator() as coordinator:
                wait_until(lambda: len(job_status(coordinator).workers) == 2, "a second worker")
        if len(episodes) == 4:
            others[0].terminate()
            others[0].wait()
        train(trainer, work, tables, meter)
        if len(episodes) == 2:
            raise StaleError("its rows are staged, and it never completes")

    monkeypatch.setattr(RankingTrainer, "train", eventful)
    shared = rows(train_on_cluster(config, network(), WorkerOptions()))
    assert episodes == [(0, 1), (6, 2), (6, 2), (12, 2), (12, 1), (18, 1)]
    assert np.linalg.norm(shared - alone) < 0.01 * np.linalg.norm(alone)
