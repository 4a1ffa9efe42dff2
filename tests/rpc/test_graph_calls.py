"""Edge times and held-out edges, which must be the same on servers as in one process."""

from pathlib import Path

import numpy as np
import pytest
from harness import config_of, network, shardwalk, write_config, write_ip_list

from shardwalk.config.schema import Relation
from shardwalk.errors import JobError
from shardwalk.graph import service
from shardwalk.graph.connect import connect_graph, open_local_graph

U2I = Relation.parse("user2item")
HOLD_OUT = {"hold_out": 0.2, "etype": "user2item"}


def write_log(name="log.csv", step=1):
    """Each of 50 users meets 6 items, in the order of their numbers."""
    rows = [(user, user % 7 + turn, turn * 50 + user) for user in range(50) for turn in range(6)]
    lines = (f"u{user},{item},{1_700_000_000 + step * at}\n" for user, item, at in rows)
    Path(name).write_text("user,item,timestamp\n" + "".join(lines))
    return {"user2item": name}


def later_edges(graph):
    """For each edge, how many of its user's edges came after it."""
    lists = graph.lists(U2I, times=True)
    users, items = list(graph.ids_of("user")), list(graph.ids_of("item"))
    edges = zip(lists.rows, lists.indices, lists.times & 255, strict=True)
    return {(int(users[user][1:]), int(items[item])): later for user, item, later in edges}


def test_times_arrive_with_their_edges_from_any_servers_and_in_any_pieces(processes, monkeypatch):
    config = config_of(etype2files=write_log())
    expected = {(user, user % 7 + turn): 5 - turn for user in range(50) for turn in range(6)}
    processes.cluster(graph_servers=2)
    monkeypatch.setattr(service, "MESSAGE_BYTES", 64)
    local = open_local_graph(config)
    with connect_graph(config, network(), refresh=False) as served:
        assert later_edges(local) == later_edges(served) == expected
        every = served.lists(U2I, times=True)
        assert every.times.tolist() == local.lists(U2I, times=True).times.tolist()
        some = np.array([40, 3])
        assert served.lists_of(U2I, some, True).times.tolist() == every.take(some).times.tolist()
        assert served.lists(U2I).times is served.lists(U2I.reversed, times=True).times is None


def test_servers_whose_files_differ_only_in_their_times_are_refused(processes):
    write_config(etype2files=write_log())
    write_config("other.yaml", etype2files=write_log("other.csv", step=-1))
    write_ip_list(graph_servers=2)
    processes.server("graph_server", 0)
    processes.server("graph_server", 1, conf="other.yaml")
    assert "other times" in processes.worker().ends_with(2)


@pytest.mark.parametrize("param_servers", [0, 1])
def test_held_out_edges_are_served_only_to_those_who_ask(processes, param_servers):
    config = config_of(etype2files=write_log(), eval=HOLD_OUT)
    processes.cluster(graph_servers=2, param_servers=param_servers)
    training = open_local_graph(config).summary
    assert training.edges < 300
    with connect_graph(config, network(), refresh=False, whole=True) as graph:
        assert graph.summary == open_local_graph(config, whole=True).summary
        # Nothing may reload the graph while it is in use.
        said = shardwalk("check", "--conf", "job.yaml", "--ip_config", "cluster.txt", code=1).stderr
        assert "another job is using it" in said
        assert len(graph.lists(U2I).indices) == 300
    with connect_graph(config, network(), refresh=False) as graph:
        assert graph.summary == training


def test_a_running_job_s_graph_is_not_replaced_by_the_whole_one(processes):
    config = config_of(etype2files=write_log(), eval=HOLD_OUT, epochs=100_000, threads=1)
    processes.cluster(graph_servers=1, param_servers=1)
    worker = processes.worker().wait_for("Joined job")
    with pytest.raises(JobError, match="another job is using it"):
        connect_graph(config, network(retry_seconds=0), refresh=False, whole=True)
    assert worker.poll() is None
