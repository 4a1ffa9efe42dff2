"""`shardwalk launch ray`, on a real Ray."""

import os
import signal
import tempfile

import psutil
import pytest
from harness import CLUSTER_2_2_2, NARROW, ODD_NAME, community_hit_rate, wait_until, write_config
from lan import FIRST, SECOND, need


@pytest.fixture
def environment():
    need("ray", "pip install ray")
    # The paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield {
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": "dummy",
        }


def test_a_job_on_two_nodes_outlives_a_killed_actor(environment, lan):
    node = ["ray", "start", "--block", "--num-cpus=2", "--object-store-memory=100000000"]
    head = ["--head", "--include-dashboard=false", f"--node-ip-address={FIRST}"]
    lan.start(FIRST, *node, *head, env=environment | {"PYTHONUNBUFFERED": "1"}).wait_for(
        "runtime started"
    )
    joining = [f"--address={FIRST}:6379", f"--node-ip-address={SECOND}"]
    lan.start(SECOND, *node, *joining, env=environment | {"PYTHONUNBUFFERED": "1"}).wait_for(
        "runtime started"
    )

    conf = write_config(task_name=ODD_NAME, epochs=110, **NARROW)
    words = ["launch", "ray", "--conf", conf, "--address", f"{FIRST}:6379", *CLUSTER_2_2_2]
    job = lan.start(FIRST, "shardwalk", *words, env=environment).wait_for("Joined job", 120)
    assert all(lan.processes(host, "--conf") for host in (FIRST, SECOND))
    server = next(
        pid for host in (SECOND, FIRST) for pid in lan.processes(host, "launch param_server")
    )
    actor = psutil.Process(server).parent()
    assert actor.name().startswith("ray::")
    os.kill(actor.pid, signal.SIGKILL)
    assert "Restarting it" in job.ends_with(0, 150)
    assert community_hit_rate(ODD_NAME) > 0.9
    wait_until(
        lambda: not any(lan.processes(host, " shardwalk.launch") for host in (FIRST, SECOND)),
        "an end",
    )


def test_with_no_cluster_a_local_one_serves(environment, lan):
    lan.run(FIRST, "shardwalk", "launch", "ray", "--conf", write_config(), env=environment)
    assert community_hit_rate() > 0.9
