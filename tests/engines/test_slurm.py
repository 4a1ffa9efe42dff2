"""`shardwalk launch slurm`, and roles under srun, on a real Slurm of two nodes."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ODD_NAME, community_hit_rate, wait_until, write_config
from lan import DESK, FIRST, SECOND, need


@pytest.fixture
def slurm(lan, tmp_path):
    daemons = [need("munged", "munge"), need("slurmctld", "slurmctld"), need("slurmd", "slurmd")]
    state = tmp_path / "slurm"
    state.mkdir()
    subprocess.run([need("mungekey", "munge"), f"--keyfile={state}/key"], check=True)
    files = [f"--{name}={state}/{name}" for name in ("socket", "pid-file", "seed-file")]
    lan.start(DESK, daemons[0], "--foreground", "--force", f"--key-file={state}/key", *files)
    wait_until((state / "socket").exists, "munge")
    (state / "slurm.conf").write_text(f"""
        ClusterName=test
        SlurmctldHost={socket.gethostname().partition(".")[0]}({DESK})
        SlurmUser=root
        AuthInfo=socket={state}/socket
        StateSaveLocation={state}
        SlurmctldPidFile={state}/controller.pid
        SlurmdPidFile={state}/%n.pid
        SlurmdSpoolDir={state}/%n
        ProctrackType=proctrack/pgid
        SelectType=select/cons_tres
        MpiDefault=none
        SlurmdParameters=config_overrides
        SchedulerParameters=batch_sched_delay=0,sched_interval=1
        NodeName={FIRST},{SECOND} CPUs=2 RealMemory=4000
        PartitionName=all Nodes=ALL Default=YES
    """)
    # This plugin touches no cgroup unless it is asked to.
    (state / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    environment = {"SLURM_CONF": str(state / "slurm.conf")}
    lan.start(DESK, daemons[1], "-D", env=environment)
    for host in (FIRST, SECOND):
        (state / host).mkdir()
        lan.start(host, daemons[2], "-D", "-N", host, env=environment)
    wait_until(
        lambda: lan.run(DESK, "sinfo", "-h", "-o", "%D %t", env=environment) == "2 idle\n",
        "the nodes",
    )
    return environment


def test_a_submitted_job_runs_on_its_allocation_and_gives_its_exit_code(lan, slurm):
    launch = [
        "shardwalk",
        "launch",
        "slurm",
        "--conf",
        write_config(task_name=ODD_NAME),
        "--workers",
        2,
    ]
    lan.run(DESK, *launch, "--", "--time=5", env=slurm)
    assert community_hit_rate(ODD_NAME) > 0.9
    assert f"parameter server 1 at {SECOND}:8900" in Path("logs", ODD_NAME, "slurm.log").read_text()
    assert not list(Path().rglob("hit"))
    gate = ["--set", "eval={hold_out: 0.1, etype: user2buy2item}", "--set", "gate.min_recall=1"]
    assert "gate.min_recall" in lan.run(DESK, *launch, *gate, env=slurm, code=3)


def test_roles_take_their_ids_from_srun(lan, slurm):
    Path("ip_list.txt").write_text(
        "".join(f"{host}:8813\n{host}:8900 ps\n" for host in (FIRST, SECOND))
    )
    flags, environment = (
        ["--conf", write_config(), "--ip_config", "ip_list.txt"],
        slurm | {"SHARDWALK_TOKEN": "dummy"},
    )
    step = f"srun --overlap {sys.executable} -m"
    script = f'{step} graph_server "$@" & {step} param_server "$@" & {step} trainer "$@"'
    said = lan.run(
        DESK,
        "salloc",
        "--nodes=2",
        "bash",
        "-c",
        f'{script}; shardwalk infer "$@"',
        "-",
        *flags,
        env=environment,
    )
    assert "as worker 0" in said
    assert "as worker 1" in said
    assert community_hit_rate() > 0.9
