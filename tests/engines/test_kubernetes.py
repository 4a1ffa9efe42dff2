"""`shardwalk launch k8s`, against a real API server. The test stands in for the kubelet."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import CLUSTER_2_2_2, ODD_NAME, TOY, community_hit_rate, wait_until, write_config
from lan import DESK, need


@pytest.fixture
def kubectl(lan, tmp_path, monkeypatch):
    etcd, server = (
        need("etcd", "conda-forge's etcd"),
        need("kube-apiserver", "conda-forge's kubernetes-server"),
    )
    client = [*lan.at(DESK), need("kubectl", "conda-forge's kubernetes-client")]
    subprocess.run(["openssl", "genrsa", "-out", "key.pem"], check=True)
    Path("tokens.csv").write_text("dummy,test,1,system:masters\n")
    lan.start(DESK, etcd, "--data-dir=etcd", "--unsafe-no-fsync")
    options = ["etcd-servers=http://127.0.0.1:2379", f"advertise-address={DESK}", "cert-dir=certs"]
    options += [
        "token-auth-file=tokens.csv",
        "service-cluster-ip-range=10.1.0.0/24",
        "service-account-issuer=test",
    ]
    options += ["service-account-key-file=key.pem", "service-account-signing-key-file=key.pem"]
    lan.start(DESK, server, *(f"--{option}" for option in options))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    monkeypatch.setenv("KUBECACHEDIR", str(tmp_path / "kubecache"))

    def call(*words, check=True):
        done = subprocess.run([*client, *words], capture_output=True, text=True)
        assert not (check and (done.returncode or "Warning" in done.stderr)), done.stderr
        return done.stdout

    call(
        "config",
        "set-cluster",
        "test",
        "--server=https://127.0.0.1:6443",
        "--insecure-skip-tls-verify",
    )
    call("config", "set-credentials", "test", "--token=dummy")
    call("config", "set-context", "test", "--cluster=test", "--user=test", "--namespace=default")
    call("config", "use-context", "test")
    wait_until(lambda: call("get", "namespace", "default", check=False), "the API server", 120)
    call("label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted")
    return call


def pods_of(objects):
    for owner in (one for one in objects if one["kind"] in ("StatefulSet", "Job")):
        for index in range(owner["spec"].get("replicas") or owner["spec"]["parallelism"]):
            yield owner, index


def start_pod(lan, objects, owner, index, address):
    """Its own command and environment, with its volumes and the cluster's names in place."""
    (container,) = owner["spec"]["template"]["spec"]["containers"]
    named = {(one["kind"], one["metadata"]["name"]): one for one in objects}
    environment = {}
    for variable in container["env"]:
        if secret := variable["valueFrom"].get("secretKeyRef"):
            value = base64.b64decode(
                named["Secret", secret["name"]]["data"][secret["key"]]
            ).decode()
        else:
            value = (
                address
                if variable["valueFrom"]["fieldRef"]["fieldPath"] == "status.podIP"
                else str(index)
            )
        environment[variable["name"]] = value
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    assert container["workingDir"] == mounts["data"]
    words = [
        re.sub(r"\$\((\w+)\)", lambda name: environment[name[1]], word)
        for word in container["command"]
    ]
    words = [word.replace(mounts["files"], os.path.abspath("files")) for word in words]
    # `ip netns exec` has given this process mounts of its own.
    return lan.start(
        address,
        "sh",
        "-c",
        'mount --bind ../hosts /etc/hosts && exec "$@"',
        "-",
        *words,
        env=environment,
        cwd="volume",
    )


def test_the_manifests_are_accepted_and_their_pods_train(lan, kubectl):
    for folder in (".", "volume"):
        shutil.copytree(TOY, Path(folder, ODD_NAME))
    serve = [sys.executable, "-u", "-m", "http.server", "--bind", DESK, "--directory", TOY]
    lan.start(DESK, *serve).wait_for("Serving")
    signed = f"http://{DESK}:8000/buys.tsv?sig=s3cret"
    files = {"user2click2item": f"{ODD_NAME}/clicks.tsv", "user2buy2item": signed}
    launch = [
        "shardwalk",
        "launch",
        "k8s",
        "--conf",
        write_config(task_name=ODD_NAME, etype2files=files, threads=2),
        *CLUSTER_2_2_2,
    ]
    job = lan.start(DESK, *launch).wait_for("Started")
    assert "another run of this task" in lan.run(DESK, *launch, code=1)
    Path("printed.yaml").write_text(
        lan.run(
            DESK,
            "sh",
            "-c",
            '"$@" 2>/dev/null',
            "-",
            *launch,
            "--dry_run",
            "--set",
            f"task_name={'long-' * 12}name",
            "--secret",
            "s3",
        )
    )
    kubectl("create", "--dry-run=server", "--validate=strict", "--filename=printed.yaml")

    objects = json.loads(kubectl("get", "statefulsets,jobs,secrets,configmaps", "--output=json"))[
        "items"
    ]
    Path("files").mkdir()
    for name, text in next(one for one in objects if one["kind"] == "ConfigMap")["data"].items():
        Path("files", name).write_text(text)
    pods = {f"10.0.0.{20 + number}": pod for number, pod in enumerate(pods_of(objects))}
    names = (
        f"{at} {owner['metadata']['name']}-{index}.{owner['spec'].get('serviceName')}\n"
        for at, (owner, index) in pods.items()
    )
    Path("hosts").write_text("".join(names))
    for address in pods:
        lan.add(address)
    started = {address: start_pod(lan, objects, *pod, address) for address, pod in pods.items()}
    assert len(started) == 7
    for address, (owner, _) in pods.items():
        if owner["kind"] == "Job":
            started[address].ends_with(0)
    assert community_hit_rate(ODD_NAME, "volume/embeddings") > 0.9

    left = [Path("printed.yaml"), *Path("files").iterdir(), *Path("volume").rglob("*")]
    assert not [path for path in left if path.is_file() and b"s3cret" in path.read_bytes()]

    assert job.poll() is None
    when = "2024-01-01T00:00:00Z"
    conditions = [{"type": kind, "status": "True"} for kind in ("SuccessCriteriaMet", "Complete")]
    status = {
        "status": {
            "conditions": conditions,
            "succeeded": 1,
            "startTime": when,
            "completionTime": when,
        }
    }
    (infer,) = (
        name for name in kubectl("get", "jobs", "--output=name").split() if name.endswith("-infer")
    )
    kubectl("patch", infer, "--subresource=status", "--type=merge", "--patch", json.dumps(status))
    job.ends_with(0)
    assert not kubectl("get", "statefulsets,jobs,secrets", "--output=name")
