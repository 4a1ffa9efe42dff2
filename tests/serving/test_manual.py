"""The examples of docs/serving.md, with a real PostgreSQL server."""

import os
import re
import shutil
import subprocess

import pytest
from harness import ROOT, TOY, wait_until

from shardwalk.launch.local import free_ports


@pytest.fixture
def postgres(tmp_path, monkeypatch):
    path = f"{ROOT}/build/postgres/bin:{os.environ['PATH']}"
    if not (initdb := shutil.which("initdb", path=path)):
        pytest.skip("needs PostgreSQL with pgvector: put `initdb` on the PATH")
    # PostgreSQL refuses to run as root.
    as_user = ["unshare", "--map-user=1000", "--map-group=1000"] * (os.geteuid() == 0)
    data, (port,), programs = tmp_path / "postgres", free_ports(1), os.path.dirname(initdb)
    subprocess.run(
        [*as_user, initdb, "--no-sync", "-U", "shop", data], check=True, capture_output=True
    )
    argv = [f"{programs}/postgres", "-D", data, "-p", str(port), "-h", "127.0.0.1", "-k", ""]
    settings = {"HOST": "127.0.0.1", "PORT": port, "USER": "shop", "DATABASE": "postgres"}
    for name, value in settings.items():
        monkeypatch.setenv(f"PG{name}", str(value))
    with subprocess.Popen([*as_user, *argv], stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: not subprocess.call([f"{programs}/pg_isready", "-q"]), "PostgreSQL")
            yield
        finally:
            server.terminate()


def test_the_examples_agree_with_each_other(postgres):
    shutil.copytree(TOY, "toy_data")
    names = {"__name__": "example"}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.S):
        exec(example, names)

    ours = [one.id for one in names["vectors"].recommend("user", "u3", keep_seen=True)]
    assert ours == names["from_faiss"] == names["from_postgres"]
    assert {one.id for one in names["reasons"]} == {"1017", "1041"}
    client = names["app"].test_client()
    session = [one.id for one in names["session"]]
    reply = client.get("/recommendations?item=1017&item=1041").json
    assert reply == {"items": session, "popular": False}
    assert client.get("/recommendations").json["popular"]
    assert client.post("/reload").json == {"changed": False}
