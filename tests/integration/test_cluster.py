"""Servers that are started by hand, and the ways to set them up wrong."""

import json
import os
import shlex
import shutil
import signal
import socket
import time
from pathlib import Path

import psutil
import pytest
from harness import (
    TOY,
    TOY_EDGES,
    command,
    community_hit_rate,
    manifests,
    network,
    read_tsv,
    shardwalk,
    shardwalk_json,
    wait_until,
    write_config,
    write_edges,
    write_ip_list,
)

from shardwalk.cluster.address import Address
from shardwalk.cluster.ip_list import Cluster, resolve_cluster
from shardwalk.coordinator.client import job_status
from shardwalk.errors import UserError

ON_CLUSTER = ["--conf", "job.yaml", "--ip_config", "cluster.txt"]


@pytest.mark.nightly
def test_a_standing_cluster_runs_job_after_job_with_no_shared_disk(processes):
    shutil.copy(TOY / "clicks.tsv", "clicks.tsv")
    files = {
        "user2click2item": "clicks.tsv",
        "user2buy2item": write_edges("buys.tsv", [("u0", 1000)]),
    }
    write_config(etype2files=files, epochs=3, walk_times=10, gate=None)
    write_ip_list(graph_servers=4, param_servers=2)
    worker = processes.worker().wait_for("Waiting for parameter server")
    servers = [processes.server("param_server", i, "--set", f"save_dir=disk{i}") for i in (1, 0)]
    servers += [
        processes.server("graph_server", i, "--set", f"threads={4**i}") for i in (3, 1, 0, 2)
    ]
    said = worker.ends_with(0)
    assert all(line.split()[0] in said for line in Path("cluster.txt").read_text().splitlines())
    assert "arithmetic" in said
    assert "latecomer" in processes.worker().ends_with(0)

    assert "no checkpoint here" in shardwalk("infer", "--conf", "job.yaml", code=2).stderr
    command(*shlex.split(said.splitlines()[-1]))
    assert community_hit_rate() > 0.9

    write_edges("clicks.tsv", [("u0", 1000), ("new", 1000), ("new", 2000)])
    first = shardwalk_json("run", *ON_CLUSTER)
    assert (set(read_tsv("user")), set(read_tsv("item"))) == ({"u0", "new"}, {"1000", "2000"})
    second = shardwalk_json("run", *ON_CLUSTER, "--workers", 2, "--set", "embed_size=5")
    assert first["job_id"] != second["job_id"]
    assert len(read_tsv("user")["new"]) == 5

    write_edges("clicks.tsv", [("u0",)])
    assert "clicks.tsv, line 1" in shardwalk("run", *ON_CLUSTER, code=2).stderr
    assert not Path("checkpoints").exists()
    shardwalk("stop", "--ip_config", "cluster.txt")
    assert all("error" not in server.ends_with(0, seconds=5) for server in servers[:2])
    assert all(server.ends_with(0, seconds=5).count("error") <= 1 for server in servers[2:])


@pytest.mark.slow
def test_a_stopped_cluster_starts_again_at_once_and_a_held_port_is_explained(processes):
    write_config()
    servers = processes.cluster(graph_servers=1, param_servers=1)
    assert "python -m trainer --conf job.yaml" in servers[0].wait_for("Next").said
    assert "Loading: 100%" in servers[0].said
    said = processes.server("graph_server", 0).ends_with(2)
    assert all(word in said for word in ("line 1", "in use", "shardwalk status", "shardwalk stop"))
    assert json.loads(shardwalk("check", *ON_CLUSTER, "--json").stdout)["ok"]

    shardwalk("stop", "--ip_config", "cluster.txt")
    again = [processes.server(module, 0) for module in ("graph_server", "param_server")]
    assert all("error" not in server.ends_with(0, seconds=5) for server in servers)
    assert all(server.wait_for("is ready") for server in again)
    assert Path("logs/job/param_server-0.log").read_text().count("is ready") == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("127.0.0.1:1\n\nlocalhost:1 ps", "line 3: localhost:1 is the same address as 127.0.0.1:1"),
        ("[::1]:1\n[0:0::1]:1", "line 2: .* is the same address"),
        ("127.0.0.1:1\n10.0.0.2:1", "line 1: 127.0.0.1:1 is a loopback address, which 10.0.0.2:1"),
        ("127.0.0.1:1\n10.0.0.2 worker", "is a loopback address"),
        ("10.0.0.1", "line 1: '10.0.0.1' is not an address"),
        ("10.0.0.1:70000", "is not an address"),
        ("10.0.0.1:1\n10.0.0.1:2 pserver", "line 2: 'pserver' is not a role"),
        ("10.0.0.1:1 ps", "lists no graph server"),
    ],
)
def test_a_wrong_list_is_refused_with_its_line(text, message):
    with pytest.raises(UserError, match=message):
        Cluster.parse(text, Path("ip_list.txt"))


@pytest.mark.slow
def test_a_server_refuses_an_id_or_address_that_is_not_its_own():
    write_config()
    # An address reserved for documentation. The server only tries to bind it, and sends nothing.
    Path("cluster.txt").write_text("192.0.2.1:8813\n")

    def refusal(module, *words):
        return command(module, *ON_CLUSTER, *words, code=2).stderr

    assert "--server_id is 1, but the last graph server is 0" in refusal(
        "graph_server", "--server_id", 1
    )
    assert "no parameter server is listed" in refusal("param_server")
    assert "there is no token" in refusal("graph_server")
    said = refusal("graph_server", "--insecure")
    assert "line 1: 192.0.2.1:8813 is not an address of this machine" in said
    assert "ready" not in said
    assert (
        "uses the toy data" in command("graph_server", "--ip_config", "cluster.txt", code=2).stderr
    )


@pytest.mark.slow
def test_a_worker_names_what_differs_from_the_servers(processes):
    write_config()
    processes.cluster(graph_servers=1, param_servers=1)

    def refusal(*words):
        return command("trainer", *ON_CLUSTER, *words, code=2).stderr

    assert "symmetry is false here but true there" in refusal("--set", "symmetry=false")
    assert "columns is" in refusal("--set", "columns=[2, 1]")
    assert "user2view2item" in refusal("--set", f"etype2files.user2view2item={TOY}/buys.tsv")
    assert "its user2buy2item edges are not" in refusal(
        "--set", f"etype2files.user2buy2item={TOY}/clicks.tsv"
    )
    graph, rows = Path("cluster.txt").read_text().splitlines()
    Path("cluster.txt").write_text(f"{graph}\n")
    assert "ip_list.txt differs from ours. Only it lists parameter server 0" in refusal()
    Path("cluster.txt").write_text(f"{rows.removesuffix(' ps')}\n")
    assert "line 1: what listens there is not a graph server" in refusal()


def test_graph_servers_that_read_different_edges_are_refused(processes):
    write_config()
    write_config("other.yaml", etype2files=TOY_EDGES | {"user2buy2item": str(TOY / "held_out.tsv")})
    write_ip_list(graph_servers=2)
    processes.server("graph_server", 0)
    processes.server("graph_server", 1, conf="other.yaml")
    said = processes.worker().ends_with(2)
    assert "user2buy2item is 960 edges" in said
    assert "user2click2item is" not in said


@pytest.mark.slow
def test_workers_that_clash_with_a_running_one_are_refused(processes):
    write_config(epochs=2000)
    processes.cluster(graph_servers=1, param_servers=1)
    first = processes.worker("--worker_id", 0).wait_for("Joined job")
    assert "worker 0 is already at work" in processes.worker("--worker_id", 0).ends_with(2)
    assert "win_size is 2 here but null in the job" in processes.worker(
        "--set", "win_size=2"
    ).ends_with(2)
    # A whole run has only come too early, and a scheduler should try it again.
    assert "wait for its end" in shardwalk("run", *ON_CLUSTER, "--set", "win_size=2", code=1).stderr
    assert network().is_in_use()
    first.kill()
    first.wait()
    # That is sooner than its heartbeats would be missed.
    wait_until(lambda: not network().is_in_use(), "the cluster to be free", seconds=10)


@pytest.mark.slow
def test_without_a_parameter_server_a_second_worker_is_refused(processes):
    write_config(epochs=2000, threads=1)
    processes.cluster(graph_servers=1)
    first = processes.worker().wait_for("parameters in this process")
    for words in ([], ["--worker_id", 1]):
        assert "there can be only one worker" in processes.worker(*words).ends_with(2)
    assert first.poll() is None


@pytest.mark.nightly
def test_a_slow_worker_holds_up_no_result(processes):
    write_config(epochs=4, threads=1)
    processes.cluster(graph_servers=1, param_servers=1)
    fast, slow = (processes.worker("--workers", 2) for _ in range(2))
    slow.wait_for("Joined job").send_signal(signal.SIGSTOP)
    fast.wait_for("fell silent", seconds=40).ends_with(0)
    slow.send_signal(signal.SIGCONT)
    slow.ends_with(0)
    shardwalk("infer", "--conf", "job.yaml")
    assert community_hit_rate() > 0.9


def test_check_tells_a_bad_name_from_a_refused_port_and_a_silent_one():
    write_config()
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        # With its queue full, a listener drops new connections in silence, as a firewall does.
        with socket.create_connection(full.getsockname()):
            ports = [closed.getsockname()[1], full.getsockname()[1]]
            # An empty label makes the name fail on this machine, with no query sent.
            Path("cluster.txt").write_text(
                "no..name:1\n" + "".join(f"127.0.0.1:{p}\n" for p in ports)
            )
            done = shardwalk("check", *ON_CLUSTER, "--json", code=2)
    problems = [server["problem"] for server in json.loads(done.stdout)["servers"]]
    for problem, cause in zip(problems, ("does not resolve", "refused", "firewall"), strict=True):
        assert cause in problem
        assert problem in done.stderr


def test_a_list_that_the_user_gave_is_never_given_up(processes):
    write_config()
    write_ip_list(name="ip_list.txt")
    patient = processes.start("trainer", "--conf", "job.yaml")
    hasty = command("trainer", "--conf", "job.yaml", "--set", "wait_seconds=1", code=1)
    assert "no answer in" in hasty.stderr
    patient.wait_for("Waiting for graph server 0")
    assert not json.loads(shardwalk("status", "--json", code=1).stdout)["graph_servers"][0]["ready"]


def test_with_no_flags_the_trainer_uses_the_bundled_server_if_it_fits(processes):
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", 8813))
        except OSError:
            pytest.skip("port 8813 is in use")
    processes.start("graph_server", "--server_id", 0).wait_for("is ready")
    used = command("trainer", "--conf", "metapath2vec.yaml").stderr.splitlines()[0]
    assert used == "Training on graph server 0 at 127.0.0.1:8813"
    other = write_config(etype2files={"a2b": write_edges("edges.tsv", [(1, 2)])})
    assert "in one process" in command("trainer", "--conf", other).stderr.splitlines()[0]


@pytest.mark.slow
def test_the_printed_infer_command_names_a_list_that_was_only_found(processes):
    write_config(walk_times=1)
    write_ip_list(graph_servers=1, param_servers=1, name="ip_list.txt")
    processes.server("graph_server", 0, ip_config="ip_list.txt")
    param_server = processes.server(
        "param_server", 0, "--set", "save_dir=far", ip_config="ip_list.txt"
    )
    last_line = command("trainer", "--conf", "job.yaml").stdout.splitlines()[-1]
    assert "/far/job/" in command(*shlex.split(last_line)).stderr

    param_server.send_signal(signal.SIGSTOP)
    assert "may still be running" in shardwalk("stop", code=1).stderr


@pytest.mark.nightly
def test_a_job_that_its_worker_has_left_is_put_away_and_new_edges_are_seen_at_once(processes):
    shutil.copy(TOY / "clicks.tsv", "clicks.tsv")
    write_config(etype2files={"user2item": "clicks.tsv"}, epochs=3000, gate=None)
    processes.cluster(graph_servers=1, param_servers=1)
    left = processes.worker().wait_for("Joined job")
    left.send_signal(signal.SIGINT)
    left.ends_with(1)
    wait_until(
        lambda: shardwalk_json("status", *ON_CLUSTER[2:])["job"]["state"] == "stopped", "its end"
    )
    shardwalk("run", "--conf", "job.yaml", "--set", "epochs=1", "--set", "walk_times=1")

    processes.worker().wait_for("Joined job").kill()
    write_edges("clicks.tsv", [("new", 1)])
    shardwalk("run", *ON_CLUSTER, "--set", "epochs=1")
    assert set(read_tsv("user")) == {"new"}


@pytest.mark.slow
def test_workers_that_halve_their_partitions_find_the_communities_too():
    # So wide a table takes long enough to move that its partitions are halved.
    padding = write_edges("padding.tsv", [(n, n + 1) for n in range(0, 9000, 2)])
    files = {"user2item": TOY_EDGES["user2click2item"], "pad2pad": padding}
    walked = {"meta_path": "user2item-item2user", "walk_times": 20}
    conf = write_config(etype2files=files, embed_size=1024, threads=1, **walked)
    shardwalk("run", "--conf", conf, "--workers", 2)
    manifest = json.loads(max(Path("checkpoints/job").glob("*/manifest.json")).read_text())
    assert manifest["job"]["plan"]["output_shift"] == 1
    assert community_hit_rate() > 0.9


def start_long_job(processes):
    """Two parameter servers, with work done that no checkpoint holds yet."""
    # Under a time limit, the first episodes are short.
    write_config(epochs=5000, threads=1, max_time=86_400)
    servers = processes.cluster(graph_servers=1, param_servers=2)
    worker = processes.worker().wait_for("Joined job")
    with network().coordinator() as coordinator:
        wait_until(lambda: job_status(coordinator).pairs > 2e6, "an episode")
    assert not manifests()
    return servers, worker


@pytest.mark.parametrize("pause", [0, 0.3])
def test_a_signal_to_every_process_at_once_leaves_a_checkpoint(processes, pause):
    servers, worker = start_long_job(processes)
    # The coordinator hears last. A launcher then signals its children a second time.
    for process in [servers[2], servers[0], worker, servers[1]] * 2:
        process.terminate()
        time.sleep(pause * (process is servers[2]))
    for server in servers:
        server.ends_with(0, seconds=20)
    newest = manifests()[0]
    assert newest.position.first > 0
    assert {part.file[:10] for part in newest.parts} == {"part-00000", "part-00001"}
    shardwalk("infer", "--conf", "job.yaml", "--infer_from", Path("checkpoints/job", newest.name))


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_server_stops_whichever_thread_takes_the_signal(processes, how):
    write_config()
    for server in processes.cluster(graph_servers=1, param_servers=1):
        main = psutil.Process(server.pid)
        wait_until(lambda main=main: main.status() == psutil.STATUS_SLEEPING, "an idle server")
        # Linux offers a process's signal first to the thread whose id it was sent to.
        os.kill(next(one.id for one in main.threads() if one.id != server.pid), how)
        server.ends_with(0, seconds=20)


def test_a_server_that_is_evicted_has_the_job_saved_and_the_job_resumes_on_its_return(processes):
    servers, worker = start_long_job(processes)
    servers[2].terminate()
    servers[2].ends_with(0, seconds=20)
    (saved,) = manifests()
    processes.server("param_server", 1)
    worker.wait_for(f"Resuming from {Path('checkpoints/job', saved.name).absolute()}")


@pytest.fixture
def names(monkeypatch):
    """The only names that resolve. No query is sent."""
    known, real = {}, socket.getaddrinfo

    def look_up(host, *more, **options):
        return real(known.get(host, host), *more, **options, flags=socket.AI_NUMERICHOST)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return known


def test_a_name_that_debian_maps_to_loopback_is_served_to_the_other_machines(names):
    names |= {"node1": "127.0.1.1", "node2": "10.0.0.2", "localhost": "127.0.0.1"}

    def listens_on(text):
        cluster = Cluster.parse(text, "a list")
        return [cluster.listen_address(member).host for member in cluster.servers]

    assert listens_on("node1:1\nnode2:1") == ["0.0.0.0", "node2"]
    assert listens_on("node1:1\nnode1:2") == ["node1", "node1"]
    with pytest.raises(UserError, match="is a loopback address"):
        listens_on("localhost:1\nnode2:1")


def test_a_server_waits_for_its_own_name_to_resolve(names, monkeypatch):
    address = Address("pod-0", 1)
    assert not address.ips
    monkeypatch.setattr(time, "sleep", lambda _: names.update({"pod-0": "10.0.0.2"}))
    assert [str(ip) for ip in address.resolved("a list", 60).ips] == ["10.0.0.2"]


def test_an_own_name_that_never_resolves_is_a_failure_that_may_pass():
    write_config(wait_seconds=1)
    # An empty label makes the name fail on this machine, with no query sent.
    Path("cluster.txt").write_text("no..name:1\n")
    said = command(
        "graph_server", *ON_CLUSTER, "--insecure", "--set", "etype2files={a2b: job.yaml}", code=1
    ).stderr
    assert all(part in said for part in ("Waiting for the name", "line 1", "does not resolve"))


def test_grpc_finds_every_name_that_the_system_s_resolver_does(processes):
    write_config()
    # getaddrinfo reads this short form as 127.0.0.1. gRPC's default resolver does not.
    listed = Path(write_ip_list())
    listed.write_text(listed.read_text().replace("127.0.0.1", "127.1"))
    processes.server("graph_server", 0).wait_for("is ready")
    assert shardwalk_json("status", *ON_CLUSTER[2:])["graph_servers"][0]["ready"]


def test_which_list_a_command_finds(monkeypatch):
    def first_port(*arguments):
        return (cluster := resolve_cluster(*arguments)) and cluster.servers[0].address.port

    assert first_port(None, True) is None
    Path("ip_list.txt").write_text("127.0.0.1:1")
    Path("named.txt").write_text("127.0.0.1:2")
    assert [first_port(None), first_port(None, True), first_port(Path("named.txt"))] == [None, 1, 2]
    monkeypatch.setenv("PADDLE_TRAINER_ENDPOINTS", "127.0.0.1:3")
    assert first_port(None) == 1
    Path("ip_list.txt").unlink()
    assert first_port(None) == 3
