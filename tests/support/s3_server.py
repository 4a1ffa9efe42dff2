"""A real S3 server on loopback."""

import json
import os
import shutil
import socket
import subprocess

import fsspec
import pytest
from harness import ROOT, wait_until

from shardwalk.launch.local import free_ports

KEYS = {"accessKey": "dummy", "secretKey": "dummy-secret"}


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    weed = shutil.which("weed", path=f"{ROOT}/build/seaweedfs/bin:{os.environ['PATH']}")
    if not weed:
        pytest.skip("needs an S3 server: put SeaweedFS's `weed` on the PATH")
    folder = tmp_path_factory.mktemp("s3")
    identity = {
        "name": "test",
        "credentials": [KEYS],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    roles = ("s3", "master", "volume", "filer")
    names = [f"{role}.port{kind}" for role in roles for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    argv = [weed, "server", "-s3", "-ip=127.0.0.1", "-dir=.", "-s3.config=s3.json"]
    argv += ["-master.telemetry=false", "-s3.port.iceberg=0"]
    argv += ["-master.volumeSizeLimitMB=16", "-volume.max=32", "-volume.minFreeSpace=1MiB"]
    argv += ["-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"]
    argv += [f"-{name}={port}" for name, port in ports.items()]

    def listens():
        assert server.poll() is None, (folder / "log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", ports["s3.port"])) == 0

    with pytest.MonkeyPatch.context() as patch, (folder / "log").open("w") as log:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        server = subprocess.Popen(argv, cwd=folder, stdout=log, stderr=log)
        try:
            for name, value in {
                "AWS_EC2_METADATA_DISABLED": "true",
                "AWS_ACCESS_KEY_ID": KEYS["accessKey"],
                "AWS_SECRET_ACCESS_KEY": KEYS["secretKey"],
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
                "AWS_CONFIG_FILE": os.devnull,
                "no_proxy": "127.0.0.1",
            }.items():
                patch.setenv(name, value)
            # A cached client would still point at another test module's server.
            fsspec.get_filesystem_class("s3").clear_instance_cache()
            wait_until(listens, "the S3 server", seconds=120)
            system = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
            system.mkdir("shop")
            yield system
        finally:
            server.kill()
            server.wait()
