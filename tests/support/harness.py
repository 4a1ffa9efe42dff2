"""Runs the product as a user does."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import yaml

from shardwalk.cluster.ip_list import Cluster
from shardwalk.config.loading import load_config
from shardwalk.formats.checkpoint import list_checkpoints
from shardwalk.launch.local import free_ports
from shardwalk.rpc.client import ClusterConnector
from shardwalk.rpc.security import Security

ROOT = Path(__file__).parents[2]
TOY = ROOT / "toy_data"
TOY_EDGES = {"user2click2item": str(TOY / "clicks.tsv"), "user2buy2item": str(TOY / "buys.tsv")}
# It must stay text in any command, script or manifest.
ODD_NAME = "a b'c\"$(touch hit)`id` %j *"
# In a long job, wider vectors would learn the toy shop's stray edges by heart.
NARROW = {"embed_size": 32}
CLUSTER_2_2_2 = ["--graph_servers", "2", "--param_servers", "2", "--workers", "2"]


def write_edges(path, edges):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join("\t".join(map(str, edge)) + "\n" for edge in edges))
    return str(path)


def write_config(name="job.yaml", **settings):
    """The toy shop, unless the settings say otherwise."""
    settings = {"model": "metapath2vec", "etype2files": TOY_EDGES} | settings
    if settings["model"] in ("deepwalk", "node2vec", "metapath2vec") and not settings.get("slots"):
        # The spectral start finds the communities by itself, which would hide a fault in training.
        settings.setdefault("spectral_start", False)
    Path(name).write_text(yaml.safe_dump(settings, sort_keys=False))
    return name


def config_of(**settings):
    return load_config(Path(write_config(**settings)).absolute())


def command(module, *words, code=0, **options):
    done = subprocess.run(
        [sys.executable, "-m", module, *map(str, words)],
        capture_output=True,
        text=True,
        timeout=150,
        **options,
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == code, done.stderr
    return done


def shardwalk(*words, **options):
    return command("shardwalk", *words, **options)


def shardwalk_json(*words, **options):
    return json.loads(shardwalk(*words, "--json", **options).stdout)


def read_tsv(node_type, task="job", folder="embeddings"):
    lines = Path(folder, task, f"{node_type}.tsv").read_text().removesuffix("\n").split("\n")
    rows = [line.split("\t") for line in lines]
    vectors = {name: np.array(values.split(" "), np.float32) for name, values in rows}
    assert len(vectors) == len(rows), "a node is listed twice"
    assert all(np.isfinite(vector).all() for vector in vectors.values())
    return vectors


def community_hit_rate(task="job", folder="embeddings"):
    """How often a toy item's nearest item, and a toy user's best item, is of its community."""
    items, users = read_tsv("item", task, folder), read_tsv("user", task, folder)
    assert (len(items), len(users)) == (320, 480)
    of_item = np.array([int(name) % 8 for name in items])
    of_user = np.array([int(name[1:]) % 8 for name in users])
    table = np.stack(list(items.values()))
    unit = table / np.linalg.norm(table, axis=1, keepdims=True)
    nearest = (unit @ unit.T - 2 * np.eye(len(unit))).argmax(axis=1)
    best = (np.stack(list(users.values())) @ table.T).argmax(axis=1)
    return min(np.mean(of_item[nearest] == of_item), np.mean(of_item[best] == of_user))


def write_ip_list(graph_servers=1, param_servers=0, name="cluster.txt"):
    ports = free_ports(graph_servers + param_servers)
    roles = [""] * graph_servers + [" ps"] * param_servers
    Path(name).write_text("".join(f"127.0.0.1:{p}{r}\n" for p, r in zip(ports, roles, strict=True)))
    return name


def wait_until(condition, what, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.03)
    return result


class Process(subprocess.Popen):
    def __init__(self, output, argv, env=None, **options):
        self.output = Path(output).absolute()
        with self.output.open("w") as file:
            super().__init__(
                list(map(str, argv)),
                stdout=file,
                stderr=subprocess.STDOUT,
                env=os.environ | (env or {}),
                **options,
            )

    @property
    def said(self):
        return self.output.read_text()

    def wait_for(self, text, seconds=60):
        wait_until(lambda: self.poll() is not None or text in self.said, repr(text), seconds)
        assert text in self.said, self.said
        return self

    def ends_with(self, code, seconds=90):
        assert self.wait(seconds) == code, self.said
        assert "Traceback" not in self.said, self.said
        return self.said


class Processes(contextlib.ExitStack):
    """Starts processes in the background, and kills what is left of them."""

    count = 0

    def start(self, module, *words, **options):
        self.count += 1
        process = Process(
            f"output-{self.count}.txt", [sys.executable, "-m", module, *words], **options
        )
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def server(
        self, module, server_id, *words, conf="job.yaml", ip_config="cluster.txt", **options
    ):
        flags = ["--server_id", server_id, "--conf", conf, "--ip_config", ip_config]
        return self.start(module, *flags, *words, **options)

    def worker(self, *words, conf="job.yaml", ip_config="cluster.txt", **options):
        return self.start("trainer", "--conf", conf, "--ip_config", ip_config, *words, **options)

    def cluster(self, graph_servers=1, param_servers=0, flags=(), **options):
        """Starts the servers of a new cluster.txt, graph servers first, and waits for them."""
        write_ip_list(graph_servers, param_servers)
        servers = [self.server("graph_server", i, *flags, **options) for i in range(graph_servers)]
        servers += [self.server("param_server", i, *flags, **options) for i in range(param_servers)]
        return [server.wait_for("is ready") for server in servers]


def child(run, module, number):
    def find():
        for process in psutil.Process(run.pid).children():
            try:
                if process.cmdline()[3:6:2] == [module, str(number)]:
                    return process
            except psutil.Error:
                continue
        return None

    return wait_until(find, f"{module} {number}")


def network(retry_seconds=20, **security):
    return ClusterConnector(Cluster.read(Path("cluster.txt")), Security(**security), retry_seconds)


def manifests():
    return [found.manifest for found in list_checkpoints(Path("checkpoints/job"))]
