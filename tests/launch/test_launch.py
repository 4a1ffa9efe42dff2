"""What the launchers print, and ids from the environment. tests/engines runs the real things."""

import dataclasses
import http.server
import os
import re
import resource
import shlex
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import psutil
import pytest
import yaml
from harness import (
    ODD_NAME,
    ROOT,
    TOY,
    command,
    config_of,
    read_tsv,
    shardwalk,
    wait_until,
    write_config,
)
from hypothesis import example, given
from hypothesis import strategies as st
from msgspec.structs import replace

from shardwalk.cluster.ip_list import Cluster, Role
from shardwalk.cluster.ranks import Rank, find_rank
from shardwalk.command import Flags
from shardwalk.config.settings import Config
from shardwalk.errors import UserError
from shardwalk.estimate.calculator import footprint_of, graph_size
from shardwalk.launch.manifests import Manifests
from shardwalk.launch.resources import requests_for
from shardwalk.launch.spec import LaunchSpec
from shardwalk.launch.task import TaskSpec, started
from shardwalk.sizing.job_footprint import Deployment


def test_the_examples_in_deploy_are_current():
    subprocess.run([sys.executable, ROOT / "scripts/deploy-examples", "."], check=True)
    for name in ("kubernetes.yaml", "slurm.sh"):
        assert Path(name).read_text() == (ROOT / "deploy" / name).read_text(), (
            "run scripts/deploy-examples deploy"
        )


def test_the_compose_file_s_commands_fit_its_list():
    compose = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())
    # That flag stops every container when one exits, so no server would ever be restarted.
    assert "--exit-code-from" not in (ROOT / "deploy/compose.yaml").read_text()
    cluster = Cluster.parse(compose["configs"]["ip_list"]["content"], "compose.yaml")
    for role, module in ((Role.GRAPH, "graph_server"), (Role.PARAMETERS, "param_server")):
        for number, member in enumerate(cluster.of(role)):
            words = compose["services"][member.address.host]["command"]
            assert words.startswith(f"python -P -m {module} --server_id {number} ")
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


SIGNED = "https://me:hunter2@127.0.0.1:1/é/a.tsv?sig=s3cret&x='$(id)"
SIZED = ["--edges", "1B", "--nodes", "10M"]


@pytest.mark.parametrize("launcher", ["ssh", "ray", "slurm", "k8s"])
def test_a_dry_run_prints_no_secret(launcher):
    Path("ip_list.txt").write_text("127.0.0.1:8813\n127.0.0.1:8900 ps\n")
    conf = write_config(etype2files={"u2i": SIGNED})
    flags = ["--conf", conf, "--dry_run", *(SIZED if launcher != "ssh" else [])]
    done = shardwalk("launch", launcher, *flags, env=os.environ | {"AWS_SECRET_ACCESS_KEY": "k3y!"})
    assert "a.tsv" in done.stdout
    assert not re.search("hunter2|s3cret|k3y!", done.stdout + done.stderr)
    assert ("SHARDWALK_SET" in done.stdout) == (launcher in ("slurm", "k8s"))


def test_a_remote_config_and_its_environment_make_the_whole_config(monkeypatch):
    files = {"u2i": SIGNED, "u2buy2i": str(TOY / "buys.tsv")}
    config = config_of(
        etype2files=files, warm_start_from=SIGNED, eval={"test": SIGNED, "etype": "u2i"}
    )
    text, environment = LaunchSpec.of(config, 1, 1, 1).remote_config()
    assert not re.search("hunter2|s3cret", text)
    Path("job.yaml").write_text(text)
    monkeypatch.setenv(*environment.popitem())
    assert Flags("job.yaml").config() == config


def test_a_signed_url_reaches_no_command_line_and_no_file(processes):
    files = partial(http.server.SimpleHTTPRequestHandler, directory=TOY)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), files) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/clicks.tsv?sig=s3cret"
        flags = [
            "--conf",
            write_config(walk_times=1),
            "--set",
            f"etype2files.user2click2item={url}",
        ]
        run = processes.start("shardwalk", "run", *flags, "--workers", 1)
        wait_until(lambda: run.poll() is not None or "Joined" in run.said, "the worker")
        shown = [" ".join(child.cmdline()) for child in psutil.Process(run.pid).children()]
        run.ends_with(0)
        hint = command("trainer", *flags).stdout
        server.shutdown()
    assert "sig=***" in hint
    assert any("graph_server" in line for line in shown)
    assert "s3cret" not in "".join(shown)
    assert not [p for p in Path().rglob("*") if p.is_file() and b"s3cret" in p.read_bytes()]


def test_the_programs_start_beside_a_user_s_modules_of_the_same_names():
    for name in ("trainer", "graph_server", "param_server"):
        Path(f"{name}.py").write_text("raise SystemExit('this is the wrong module')\n")
    environment = os.environ | {"PYTHONPATH": os.getcwd()}
    shardwalk("run", "--conf", write_config(walk_times=1), "--workers", 1, env=environment)
    assert len(read_tsv("item")) == 320


def test_the_gate_s_command_publishes_what_a_local_cluster_held_back():
    conf = write_config(walk_times=1, eval={"hold_out": 0.1, "etype": "user2buy2item"})
    flags = ["--conf", conf, "--set", "gate.min_recall=1", "--workers", 1]
    last_line = shardwalk("run", *flags, code=3).stderr.splitlines()[-1]
    command(*shlex.split(last_line.partition("all the same, run: ")[2]))
    assert len(read_tsv("item")) == 320


def test_a_task_sizes_itself_by_the_memory_that_was_reserved_for_it():
    script = "import sys, shardwalk.machine as m; sys.exit(str(m.allowed_memory()))"
    with started(TaskSpec(argv=["-c", script], memory=300 << 20)) as task, task:
        assert int(b"".join(task.lines())) == 300 << 20


SHOP = Config(model="metapath2vec", etype2files={"u2i": "s3://shop/clicks/"}, task_name="shop")


@given(st.lists(st.text("aZ9-_ é", min_size=1, max_size=80), min_size=2, max_size=2, unique=True))
@example(["a" * 30, "a" * 31])
@example(["a" * 60, "a" * 61])
def test_any_task_gets_names_of_its_own_that_kubernetes_can_use(tasks):
    jobs = [LaunchSpec.of(replace(SHOP, task_name=task), 1, 1, 1) for task in tasks]
    names = {Manifests(job, None, "image", "claim").name for job in jobs}
    assert len(names) == 2
    for name in names:
        assert re.fullmatch(r"[a-z][a-z0-9-]*[a-z0-9]", name)
        assert len(f"{name}-graph") <= 52


def test_pods_get_limits_spill_space_and_secrets_whatever_the_launcher_s_machine():
    conf = write_config(etype2files=SHOP.etype2files)
    flags = ["launch", "k8s", "--conf", conf, *SIZED, "--dry_run"]
    assert "--secret NAME" in shardwalk(*flags).stderr

    def containers(**options):
        objects = list(yaml.safe_load_all(shardwalk(*flags, "--secret", "s3", **options).stdout))
        assert "threads: 8" in objects[0]["data"]["job.yaml"]
        pods = [one["spec"]["template"] for one in objects if "template" in one.get("spec", {})]
        return {one["name"]: one for pod in pods for one in pod["spec"]["containers"]}

    def small_machine():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        resource.setrlimit(resource.RLIMIT_RSS, (1 << 30, 1 << 30))

    found, on_a_laptop = containers(), containers(preexec_fn=small_machine)
    assert set(found) == {"graph", "ps", "workers", "infer"}
    for name, container in found.items():
        resources = container["resources"]
        assert resources == on_a_laptop[name]["resources"]
        assert resources["limits"] == {"memory": resources["requests"]["memory"]}
        assert container["envFrom"] == [{"secretRef": {"name": "s3"}}]
    # Each edge is spilled as two numbers of 4 bytes.
    assert int(found["graph"]["resources"]["requests"]["ephemeral-storage"][:-2]) << 20 > 8 * 10**9


def test_a_request_covers_an_estimate_that_is_a_fifth_too_low():
    job = dataclasses.replace(LaunchSpec.of(SHOP, 2, 2, 4), edges=10**9, nodes=10**7)
    size, _ = graph_size(SHOP, False, job.edges, job.nodes)
    estimate = footprint_of(SHOP, size, Deployment(2, 2, 4, 8, 16 << 30, False))
    asked = requests_for(job, 8, 16 << 30).memory
    assert 0.8 * (asked[Role.GRAPH] << 20) > estimate.graph_server
    assert 0.8 * (asked[Role.PARAMETERS] << 20) > estimate.param_server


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
