"""`shardwalk launch ssh`, through a real sshd on each of two hosts."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import NARROW, ODD_NAME, community_hit_rate, wait_until, write_config, write_edges
from lan import DESK, FIRST, SECOND, need

HOSTS = (FIRST, SECOND)


@pytest.fixture
def launch(lan, tmp_path):
    sshd = need("sshd", "openssh-server")
    for key in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    Path("/run/sshd").mkdir(exist_ok=True)
    options = [
        f"AuthorizedKeysFile={tmp_path}/user_key.pub",
        "StrictModes=no",
        "PidFile=none",
        "UsePAM=yes",
    ]
    for host in HOSTS:
        server = [sshd, "-D", "-e", "-f", os.devnull, "-p", 2222, "-h", tmp_path / "host_key"]
        lan.start(host, *server, *(f"-o{option}" for option in options)).wait_for("listening")
    Path("ssh config").write_text(
        f"Port 2222\nIdentityFile {tmp_path}/user_key\nLogLevel ERROR\n"
        f"UserKnownHostsFile {tmp_path}/known_hosts\nStrictHostKeyChecking accept-new\n"
    )
    Path("ip_list.txt").write_text(
        "".join(f"{host}:8813\n{host}:8900 ps\n{host} worker\n" for host in HOSTS)
    )
    Path(ODD_NAME).symlink_to(sys.prefix)
    flags = ["--ssh", shlex.join(["ssh", "-F", "ssh config"]), "--conf", "job.yaml"]
    flags += [
        "--remote_dir",
        tmp_path / "remote $x",
        "--python",
        tmp_path / ODD_NAME / "bin/python",
    ]
    return lambda *more: lan.start(DESK, "shardwalk", "launch", "ssh", *flags, *more)


def ours(lan):
    return [pid for host in HOSTS for pid in lan.processes(host, " shardwalk.launch")]


def test_a_job_outlives_a_lost_server_and_its_results_come_here(lan, launch):
    write_config(task_name=ODD_NAME, epochs=85, threads=1, **NARROW)
    job = launch().wait_for("Joined job")
    (server,) = lan.processes(SECOND, "launch param_server")
    assert "TOKEN" not in Path(f"/proc/{server}/cmdline").read_text()
    os.kill(server, signal.SIGKILL)
    said = job.ends_with(0)
    (ports,) = (line for line in said.splitlines() if "must be open" in line)
    assert all(f"{host}:{port}" in ports for host in HOSTS for port in (8813, 8900))
    assert "SIGKILL" in said
    assert community_hit_rate(ODD_NAME) > 0.9
    assert len(list(Path("logs", ODD_NAME).glob("*-[01].log"))) == 6
    assert not Path("checkpoints").exists()
    assert not list(Path().rglob("hit"))
    assert not ours(lan)


def test_no_process_outlives_a_launcher_that_is_killed(lan, launch):
    write_config(epochs=100_000, threads=1)
    job = launch().wait_for("Joined job")
    assert len(ours(lan)) >= 12
    job.kill()
    wait_until(lambda: not ours(lan), "the hosts' processes to end", 15)


def test_what_is_wrong_on_a_host_is_named_with_the_job_s_exit_code(lan, launch):
    write_config()
    assert "cannot be started there" in launch("--python", "/absent/python").ends_with(2)
    assert "the connection failed" in launch("--ssh", "ssh -F none -p 2223").ends_with(1)
    bad = write_edges("bad.tsv", [(1, 2), (1, 3), (1,), (2, 2)])
    assert "bad.tsv, line 3" in launch("--set", f"etype2files.user2buy2item={bad}").ends_with(2)
    lan.start(SECOND, sys.executable, "-u", "-m", "http.server", "--bind", SECOND, 8900).wait_for(
        "Serving"
    )
    said = launch().ends_with(2)
    assert f"{SECOND}:8900" in said
    assert "Nothing was started" in said
    assert not ours(lan)
