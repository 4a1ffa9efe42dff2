"""Workers that split the columns, against one process."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import (
    child,
    command,
    community_hit_rate,
    config_of,
    manifests,
    read_tsv,
    shardwalk,
    wait_until,
    write_config,
    write_edges,
)
from jobs import run_alone
from node_files import featured

from shardwalk.launch.local import free_ports
from shardwalk.models.gnn import trainer

SPLIT = {"propagation": "full", "embed_size": 11, "epochs": 3, "threads": 1}
# With batch_size set, one process trains lightgcn with torch too.
SPLIT["batch_size"] = 512


def assert_same_as_one_process(**settings):
    run_alone(config_of(**settings, task_name="alone"))
    for node_type in ("user", "item"):
        ours, alone = read_tsv(node_type), read_tsv(node_type, "alone")
        assert list(ours) == list(alone)
        np.testing.assert_allclose(list(ours.values()), list(alone.values()), atol=2e-3)


@pytest.mark.nightly
def test_a_team_equals_one_process_though_the_columns_do_not_divide():
    settings = SPLIT | {"model": "decoupled_gat"} | featured()
    said = shardwalk("run", "--conf", write_config(**settings), "--workers", 3).stderr
    assert "3 workers split the 11 columns" in said
    assert_same_as_one_process(**settings)


@pytest.mark.nightly
def test_a_team_keeps_frozen_vectors_as_one_process_does():
    settings = SPLIT | {"model": "lightgcn", "loss": "bpr"}
    run_alone(config_of(**settings, task_name="first"))
    settings |= {"warm_start_from": "embeddings/first", "freeze": ["item"]}
    said = shardwalk("run", "--conf", write_config(**settings), "--workers", 2).stderr
    assert "2 workers split the 11 columns" in said
    np.testing.assert_array_equal(*(list(read_tsv("item", t).values()) for t in ("job", "first")))
    assert_same_as_one_process(**settings)


@pytest.mark.nightly
def test_under_torchrun_with_tls_labels_and_a_disk_for_each_worker():
    labels = write_edges("labels.tsv", [(n, n % 8) for n in range(1000, 1080)])
    settings = (
        SPLIT
        | featured("dense")
        | {"model": "decoupled_gcn", "labels": labels, "label_type": "item"}
    )
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout key.pem -out cert.pem"
    subprocess.run([*make.split(), "-addext", "subjectAltName=IP:127.0.0.1"], check=True)
    shutil.copy("cert.pem", "ca.pem")
    flags = f"--conf {write_config(**settings)} --tls_dir . --set save_dir=disk$RANK"
    own_disk = f'exec "$0" -m trainer {flags}'
    meeting = [
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{free_ports(1)[0]}",
        "--local-addr=127.0.0.1",
    ]
    command(
        "torch.distributed.run",
        *meeting,
        "--nproc-per-node=2",
        "--no-python",
        "sh",
        "-c",
        own_disk,
        sys.executable,
    )
    assert list(Path("disk1").rglob("part-00001-*"))
    shardwalk("infer", "--conf", "job.yaml", "--set", "save_dir=disk0")
    assert_same_as_one_process(**settings)


@pytest.mark.nightly
def test_a_team_that_loses_a_member_goes_on_in_half_precision(processes):
    settings = {"epochs": 12, "save_seconds": 0.05, "compression": "bf16", "embed_size": 32}
    conf = write_config(**SPLIT | settings, model="lightgcn")
    run = processes.start("shardwalk", "run", "--conf", conf, "--workers", 2)
    job_id = wait_until(manifests, "a checkpoint")[0].job_id
    child(run, "trainer", 1).send_signal(signal.SIGKILL)
    assert "worker 1: it was killed by SIGKILL" in run.ends_with(0)
    assert manifests()[0].job_id == job_id
    assert community_hit_rate() > 0.9


@pytest.mark.parametrize("relation", ["user2item", "node2node"])
def test_edges_that_do_not_fit_stream_from_the_cache(relation, monkeypatch, caplog):
    pairs = np.random.default_rng(0).integers(300, size=(20_000, 2))
    settings = SPLIT | {
        "model": "lightgcn",
        "etype2files": {relation: write_edges("edges.tsv", pairs)},
        "cache_dir": "cache",
    }
    run_alone(config_of(**settings, task_name="held"))
    monkeypatch.setattr(trainer, "allowed_memory", lambda: 1 << 20)
    with caplog.at_level("INFO", "shardwalk"):
        run_alone(config_of(**settings))
    assert "stream from the cache" in caplog.text
    ours, held = (read_tsv(relation[:4], task) for task in ("job", "held"))
    np.testing.assert_allclose(list(ours.values()), list(held.values()), atol=2e-3)
