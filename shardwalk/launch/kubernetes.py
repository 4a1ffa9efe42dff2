"""`shardwalk launch k8s`: applies the manifests with kubectl, and waits for the job."""

import contextlib
import dataclasses
import json
import re
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from shardwalk.command import OVERRIDES_VARIABLE
from shardwalk.errors import GateFailed, JobError, ShardwalkError, UserError
from shardwalk.events import log
from shardwalk.graph.connect import connect_graph
from shardwalk.launch.manifests import JOB_LABEL, Manifests, Object
from shardwalk.launch.resources import requests_for
from shardwalk.launch.spec import LaunchSpec
from shardwalk.launch.supervisor import MAX_RESTARTS
from shardwalk.params.checkpoint_client import CheckpointClient
from shardwalk.params.client import ParameterClient
from shardwalk.pipeline import Runner, finish_on_cluster
from shardwalk.result import RunResult
from shardwalk.rpc import params_pb2 as pb
from shardwalk.rpc.client import ClusterConnector
from shardwalk.rpc.common_pb2 import Empty
from shardwalk.units import duration_text

_POLL_SECONDS = 2.0
_RETRY_PAUSES = (1.0, 4.0)
# Memory grows with the threads, so a pod must not take their number from its node.
_DEFAULT_THREADS = 8
_KINDS = "jobs,statefulsets,services,secrets,configmaps"
_FINAL = {kind.exit_code: kind for kind in (UserError, GateFailed)}


def manifests_for(
    job: LaunchSpec, memory: int, image: str, claim: str, secret_names: tuple[str, ...]
) -> Manifests:
    """Size the job's pods. Nothing here depends on the launcher's own machine."""
    cores, threads = job.config.threads or 1, job.config.threads or _DEFAULT_THREADS
    job = dataclasses.replace(job, config=replace(job.config, threads=threads))
    if not secret_names and re.search(r"s3a?://", job.remote_config()[0]):
        log.warning("pods do not get this machine's S3 credentials. Pass them with --secret NAME.")
    requests = requests_for(job, threads, memory)
    return Manifests(job, requests, image, claim, secret_names, cores)


def show(manifests: Manifests) -> str:
    """Return the text of a dry run, and say which Secret the user must then create."""
    if urls := manifests.url_secret:
        log.info(
            "URLs are printed without their secrets. Before applying this, create the Secret %s "
            "with a key %s that holds KEY=URL for each URL with ***.",
            urls["metadata"]["name"],
            OVERRIDES_VARIABLE,
        )
    return str(manifests)


@dataclass(frozen=True)
class Kubectl:
    """Runs one job's manifests in a namespace."""

    manifests: Manifests
    namespace: str | None

    def run(self) -> None:
        """Create the objects, wait for the job, and delete them. What is on the volume stays."""
        ours = f"--selector={JOB_LABEL}={self.manifests.name}"
        if self._retrying("get", _KINDS, ours, "--output=name"):
            remedy = f"Wait for its end, or remove it: kubectl delete {_KINDS} {ours}"
            raise JobError(self.manifests.name, "another run of this task is there", remedy)
        try:
            if urls := self.manifests.url_secret:
                self._call("create", "--filename=-", text=json.dumps(urls))
            self._call("create", "--filename=-", text=str(self.manifests))
            log.info(
                "Started. To follow it: kubectl logs --follow job/%s-workers", self.manifests.name
            )
            self._wait(ours)
        finally:
            self._retrying("delete", _KINDS, ours, "--wait=false")

    def _wait(self, ours: str) -> None:
        retry_seconds = self.manifests.job.config.wait_seconds
        last_healthy = time.monotonic()
        while True:
            time.sleep(_POLL_SECONDS)
            try:
                items = json.loads(self._call("get", "jobs,pods", ours, "--output=json"))["items"]
                if _has_succeeded(items):
                    return
                trouble = next(_pending(items), None)
            except _CallFailed as error:
                trouble = error
            if trouble is None:
                last_healthy = time.monotonic()
            elif time.monotonic() - last_healthy > retry_seconds:
                raise trouble

    def _retrying(self, *arguments: str) -> str:
        for pause in _RETRY_PAUSES:
            with contextlib.suppress(_CallFailed):
                return self._call(*arguments)
            time.sleep(pause)
        return self._call(*arguments)

    def _call(self, *arguments: str, text: str = "") -> str:
        argv = ["kubectl", *[f"--namespace={self.namespace}"] * bool(self.namespace), *arguments]
        try:
            done = subprocess.run(argv, input=text, capture_output=True, text=True, check=False)
        except FileNotFoundError:
            remedy = "Install it, or print the manifests with --dry_run."
            raise UserError("kubectl", "there is no such program", remedy) from None
        if done.returncode:
            remedy = "Check kubectl's context, and your rights in the namespace."
            raise _CallFailed(
                f"kubectl {arguments[0]}", done.stderr.strip()[-1000:].rstrip("."), remedy
            )
        return done.stdout


class _CallFailed(JobError):
    """kubectl failed, which may pass."""


def _has_succeeded(items: list[Object]) -> bool:
    """Whether infer has finished. If the job has failed, raise the first cause."""
    states = {
        (job["metadata"]["name"].rpartition("-")[2], condition["type"])
        for job in items
        for condition in job["status"].get("conditions", [])
        if job["kind"] == "Job" and condition["status"] == "True"
    }
    if ("infer", "Complete") in states:
        return True
    has_failed = any(state == "Failed" for _, state in states)
    for pod, container in _containers(items):
        ended = (container.get("lastState", {}) | container["state"]).get("terminated")
        is_final = has_failed or container["restartCount"] > MAX_RESTARTS
        if ended and ended["exitCode"] and (is_final or ended["exitCode"] in _FINAL):
            said = " ".join((ended.get("message") or "").strip().splitlines()[-1:]).rstrip(".")
            cause = f"it exited with {ended['exitCode']} ({ended.get('reason')}): {said}"
            raise _FINAL.get(ended["exitCode"], JobError)(pod, cause, "Its log is on the volume.")
    if has_failed:
        raise JobError("Kubernetes", "the job has failed", "See `kubectl get events`.")
    return False


def _containers(items: list[Object]) -> Iterator[tuple[str, Any]]:
    """Yield the servers first, because a worker's error is likely to follow from theirs."""
    for pod in sorted(items, key=lambda item: item["spec"].get("restartPolicy") != "Always"):
        for container in pod["status"].get("containerStatuses", []):
            yield pod["metadata"]["name"], container


def _pending(items: list[Object]) -> Iterator[ShardwalkError]:
    remedy = "Check --image and --volume, and that the nodes have room."
    pods = [item for item in items if item["kind"] == "Pod"]
    if not pods:
        yield JobError("Kubernetes", "no pod has been made", "See `kubectl get events`.")
    for pod in (pod for pod in pods if pod["status"].get("phase") == "Pending"):
        waits = [container["state"].get("waiting", {}) for _, container in _containers([pod])]
        reasons = [
            one["message"]
            for one in waits + pod["status"].get("conditions", [])
            if "message" in one
        ]
        yield JobError(
            pod["metadata"]["name"], f"it has not started: {' '.join(reasons[:1])}", remedy
        )


def finish_after(run_id: str, network: ClusterConnector, runner: Runner) -> RunResult:
    """Wait for the workers' result, and publish it. The infer pod runs this."""
    config = runner.config
    with ParameterClient.connect(network) as parameters, network.coordinator() as coordinator:
        files, last_busy = CheckpointClient(parameters.servers), time.monotonic()
        while True:
            status = coordinator.status(Empty())
            # The run may have adopted an earlier run's checkpoint that was never published.
            is_done = (status.run, status.state) == (run_id, pb.JobStatus.FINISHED)
            with connect_graph(config, network, refresh=False) as graph:
                for found in files.checkpoints(config.task_name)[:1]:
                    # The same manifests may have been applied before, to other edges.
                    newest = found.manifest
                    has_our_edges = newest.job.graph.fingerprint == graph.fingerprint
                    is_done |= newest.run == run_id and has_our_edges and newest.finished
            if is_done:
                return finish_on_cluster(runner, network)
            if network.is_in_use():
                last_busy = time.monotonic()
            elif time.monotonic() - last_busy > config.wait_seconds:
                cause = f"no worker has trained for {duration_text(config.wait_seconds)}"
                raise JobError("infer", cause, "See the workers' logs.")
            time.sleep(_POLL_SECONDS)
