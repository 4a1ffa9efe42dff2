"""`shardwalk launch slurm`, and roles under srun, on a real Slurm of two nodes."""

import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ODD_NAME, community_hit_rate, manifests, wait_until, write_config
from lan import DESK, FIRST, SECOND, need

NODES = {"node1": FIRST, "node2": SECOND}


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
        ProctrackType=proctrack/linuxproc
        SelectType=select/cons_tres
        SelectTypeParameters=CR_Core_Memory
        MpiDefault=none
        SlurmdParameters=config_overrides
        SchedulerParameters=batch_sched_delay=0,sched_interval=1
        NodeName=node1,node2 NodeAddr={FIRST},{SECOND} CPUs=2 RealMemory=4000
        PartitionName=all Nodes=ALL Default=YES
    """)
    # This plugin touches no cgroup unless it is asked to.
    (state / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    environment = {"SLURM_CONF": str(state / "slurm.conf")}
    lan.start(DESK, daemons[1], "-D", env=environment)
    for node, host in NODES.items():
        (state / node).mkdir()
        # As on Debian, each node resolves its own name to loopback.
        names = (f"{'127.0.1.1' if name == node else at} {name}\n" for name, at in NODES.items())
        (hosts := state / f"hosts-{node}").write_text("".join(names))
        own_hosts = ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', hosts]
        lan.start(host, *own_hosts, daemons[2], "-D", "-N", node, env=environment)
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
    assert "parameter server 1 at node2:8900" in Path("logs", ODD_NAME, "slurm.log").read_text()
    assert not list(Path().rglob("hit"))
    gate = ["--set", "eval={hold_out: 0.1, etype: user2buy2item}", "--set", "gate.min_recall=1"]
    said = lan.run(DESK, *launch, *gate, env=slurm, code=3)
    assert "gate.min_recall" in said
    lan.run(DESK, *shlex.split(said.partition("all the same, run: ")[2].splitlines()[0]))


@pytest.mark.parametrize("how", ["time limit", "scancel"])
def test_a_job_that_slurm_ends_leaves_a_checkpoint(lan, slurm, how):
    conf = write_config(epochs=50_000, max_time=86_400, threads=1)
    job = lan.start(DESK, "shardwalk", "launch", "slurm", "--conf", conf, "--workers", 2, env=slurm)
    output = Path("logs/job/slurm.log")
    wait_until(lambda: output.exists() and "pairs/s" in output.read_text(), "training", 120)
    assert not manifests()
    if how == "scancel":
        lan.run(DESK, "scancel", "--name=job", env=slurm)
    else:
        lan.run(DESK, "scontrol", "update", "JobName=job", "TimeLimit=1", env=slurm)
    assert job.wait(150) != 0
    assert wait_until(manifests, "a checkpoint", 30)[0].position.first > 0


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
