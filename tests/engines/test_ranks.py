"""Roles that find their own ids, under mpirun, torchrun and Paddle's environment."""

import sys
from pathlib import Path

import pytest
from harness import community_hit_rate, write_config, write_ip_list
from lan import DESK, FIRST, SECOND, need

ROLES = ("graph_server", "param_server", "trainer")


@pytest.mark.parametrize("launcher", ["mpirun", "torchrun"])
def test_every_role_takes_its_id_from_the_launcher(launcher, lan):
    flags = ["--conf", write_config(), "--ip_config", write_ip_list(2, 2)]

    def words(role):
        if launcher == "mpirun":
            options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", 2]
            return [
                need("mpirun", "openmpi-bin"),
                *options,
                sys.executable,
                "-m",
                role,
                "--mode",
                "mpi",
            ]
        port = 29500 + ROLES.index(role)
        return [need("torchrun", "torch"), "--master-port", port, "--nproc-per-node", 2, "-m", role]

    *_, workers = [lan.start(FIRST, *words(role), *flags) for role in ROLES]
    said = workers.ends_with(0)
    assert "as worker 0" in said
    assert "as worker 1" in said
    lan.run(FIRST, "shardwalk", "infer", *flags)
    assert community_hit_rate() > 0.9


@pytest.mark.parametrize("style", ["endpoints", "ports"])
def test_every_role_understands_paddle_s_environment(style, lan):
    """Three nodes on two machines, each with more endpoints than workers."""
    hosts = [SECOND, FIRST, FIRST]
    shared = {
        "PADDLE_TRAINERS": ",".join(hosts),
        "TRAINER_PORTS_NUM": "4",
        "SHARDWALK_TOKEN": "dummy",
    }
    if style == "endpoints":
        endpoints = (
            f"{host}:{7000 + 10 * node + port}"
            for node, host in enumerate(hosts)
            for port in range(4)
        )
        shared["DISTRIBUTED_TRAINER_ENDPOINTS"] = ",".join(endpoints)
    else:
        shared["PADDLE_PORT"] = "7000"
    conf, started = write_config(), {}
    for node, host in enumerate(hosts):
        own = shared | {"PADDLE_TRAINER_ID": str(node), "POD_IP": host}
        for role in ROLES:
            started[role, node] = lan.start(
                host, sys.executable, "-m", role, "--conf", conf, env=own
            )
    for node in range(3):
        assert f"as worker {node}" in started["trainer", node].ends_with(0)
    assert f"{FIRST}:{7020 if style == 'endpoints' else 7004}" in started["graph_server", 2].said
    lan.run(DESK, "shardwalk", "infer", "--conf", conf, env=shared)
    assert community_hit_rate() > 0.9
    assert len(list(Path("checkpoints/job").glob("*/part-00002-*"))) > 0
