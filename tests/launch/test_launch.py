"""What the launchers print, and ids from the environment. tests/engines runs the real things."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from harness import ODD_NAME, ROOT, command, shardwalk, write_config

from shardwalk.cluster.ip_list import Cluster, Role
from shardwalk.cluster.ranks import Rank, find_rank
from shardwalk.errors import UserError


def test_the_examples_in_deploy_are_current():
    subprocess.run([sys.executable, ROOT / "scripts/deploy-examples", "."], check=True)
    for name in ("kubernetes.yaml", "slurm.sh"):
        assert Path(name).read_text() == (ROOT / "deploy" / name).read_text(), (
            "run scripts/deploy-examples deploy"
        )


def test_the_compose_file_s_commands_fit_its_list():
    compose = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())
    cluster = Cluster.parse(compose["configs"]["ip_list"]["content"], "compose.yaml")
    for role, module in ((Role.GRAPH, "graph_server"), (Role.PARAMETERS, "param_server")):
        for number, member in enumerate(cluster.of(role)):
            words = compose["services"][member.address.host]["command"]
            assert words.startswith(f"python -m {module} --server_id {number} ")
            assert set(re.findall(r"--\w+", words)) <= set(
                command(module, "--help").stdout.replace(",", " ").split()
            )


@pytest.mark.parametrize("launcher", ["ssh", "ray", "slurm", "k8s"])
def test_a_dry_run_shows_the_job_and_leaves_nothing(launcher):
    Path("ip_list.txt").write_text("127.0.0.1:8813\n127.0.0.1:8900 ps\n")
    shown = shardwalk(
        "launch", launcher, "--conf", write_config(task_name=ODD_NAME), "--workers", 3, "--dry_run"
    ).stdout
    assert re.search(r"--workers\W+3", shown)
    assert sorted(path.name for path in Path().iterdir()) == ["ip_list.txt", "job.yaml"]


PADDLE = {"PADDLE_TRAINERS": "10.0.0.11,10.0.0.1", "PADDLE_PORT": "70", "TRAINER_PORTS_NUM": "3"}
LAUNCHED = {
    "PADDLE_TRAINER_ID": "3",
    "PADDLE_TRAINERS_NUM": "4",
    "PADDLE_CURRENT_ENDPOINT": "10.0.0.1:71",
}
PSERVER = {
    "PADDLE_PSERVERS_IP_PORT_LIST": "10.0.0.11:70,10.0.0.1:70",
    "POD_IP": "10.0.0.1",
    "TRAINING_ROLE": "PSERVER",
}


@pytest.mark.parametrize(
    ("variables", "role", "rank"),
    [
        ({}, Role.WORKER, None),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, Role.WORKER, None),
        (
            {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "RANK": "5", "WORLD_SIZE": "8"},
            Role.WORKER,
            Rank(5, 8),
        ),
        ({"JOB_COMPLETION_INDEX": "7"}, Role.GRAPH, Rank(7)),
        (PADDLE | {"PADDLE_TRAINER_ID": "1"}, Role.WORKER, Rank(1, 2)),
        (PADDLE | LAUNCHED, Role.WORKER, Rank(3, 4)),
        (PADDLE | LAUNCHED, Role.GRAPH, Rank(1)),
        (PADDLE | PSERVER, Role.PARAMETERS, Rank(1)),
    ],
)
def test_a_process_finds_its_place(variables, role, rank, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert find_rank(role) == rank


def test_a_role_that_is_not_ours_and_a_missing_mpirun_are_named(monkeypatch):
    assert "no rank" in command("trainer", "--conf", write_config(), "--mode", "mpi", code=2).stderr
    monkeypatch.setenv("PADDLE_TRAINER_ID", "0")
    monkeypatch.setenv("TRAINING_ROLE", "HETER_TRAINER")
    with pytest.raises(UserError, match="HETER_TRAINER"):
        find_rank(Role.WORKER)
