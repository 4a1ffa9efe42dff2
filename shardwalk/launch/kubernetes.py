"""`shardwalk launch k8s`: applies the manifests with kubectl, and waits for the job."""

import json
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shardwalk.config.settings import Config
from shardwalk.errors import GateFailed, JobError, ShardwalkError, UserError
from shardwalk.events import log
from shardwalk.graph.client import GraphClient
from shardwalk.launch.manifests import JOB_LABEL, Manifests, Object
from shardwalk.launch.supervisor import MAX_RESTARTS
from shardwalk.params.client import ParameterClient
from shardwalk.pipeline import finish_on_cluster
from shardwalk.result import RunResult
from shardwalk.rpc.client import ClusterConnector
from shardwalk.training.worker import job_is_running
from shardwalk.units import duration_text

_POLL_SECONDS = 2.0
_KINDS = "jobs,statefulsets,services,secrets,configmaps"
_FINAL = {kind.exit_code: kind for kind in (UserError, GateFailed)}


@dataclass(frozen=True)
class Kubectl:
    manifests: Manifests
    namespace: str | None

    def run(self) -> None:
        """Leaves nothing behind but what is on the volume."""
        ours = f"--selector={JOB_LABEL}={self.manifests.name}"
        if self._call("get", _KINDS, ours, "--output=name"):
            remedy = f"Wait for its end, or remove it: kubectl delete {_KINDS} {ours}"
            raise JobError(self.manifests.name, "another run of this task is there", remedy)
        try:
            self._call("create", "--filename=-", text=str(self.manifests))
            log.info(
                "Started. To follow it: kubectl logs --follow job/%s-workers", self.manifests.name
            )
            self._wait(ours)
        finally:
            self._call("delete", _KINDS, ours, "--wait=false")

    def _wait(self, ours: str) -> None:
        retry_seconds = self.manifests.job.config.wait_seconds
        last_well = time.monotonic()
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
                last_well = time.monotonic()
            elif time.monotonic() - last_well > retry_seconds:
                raise trouble

    def _call(self, *words: str, text: str = "") -> str:
        argv = ["kubectl", *([f"--namespace={self.namespace}"] if self.namespace else []), *words]
        try:
            done = subprocess.run(argv, input=text, capture_output=True, text=True, check=False)
        except FileNotFoundError:
            remedy = "Install it, or print the manifests with --dry_run."
            raise UserError("kubectl", "there is no such program", remedy) from None
        if done.returncode:
            remedy = "Check kubectl's context, and your rights in the namespace."
            raise _CallFailed(
                f"kubectl {words[0]}", done.stderr.strip()[-1000:].rstrip("."), remedy
            )
        return done.stdout


class _CallFailed(JobError):
    pass


def _has_succeeded(items: list[Object]) -> bool:
    """Raises the first cause of a job that has failed."""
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
        ended = container["state"].get("terminated") or container.get("lastState", {}).get(
            "terminated"
        )
        hopeless = has_failed or container["restartCount"] > MAX_RESTARTS
        if ended and ended["exitCode"] and (hopeless or ended["exitCode"] in _FINAL):
            said = (ended.get("message") or "").rpartition("error: ")[2].strip().rstrip(".")
            cause = f"it exited with {ended['exitCode']} ({ended.get('reason')}): {said}"
            raise _FINAL.get(ended["exitCode"], JobError)(pod, cause, "Its log is on the volume.")
    if has_failed:
        raise JobError("Kubernetes", "the job has failed", "See `kubectl get events`.")
    return False


def _containers(items: list[Object]) -> Iterator[tuple[str, Any]]:
    """Servers come first: their trouble is a cause, and a worker's more likely its effect."""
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


def finish_after(run_id: str, config: Config, network: ClusterConnector) -> RunResult:
    """The infer pod, which starts with the others and waits for their result."""
    with ParameterClient.connect(network) as servers:
        last_busy = time.monotonic()
        while True:
            with GraphClient.connect(config, network, refresh=False) as graph:
                # The same manifests may have been applied before, to other edges.
                newest = [found.manifest for found in servers.checkpoints(config.task_name)[:1]]
                ours = (run_id, True, graph.fingerprint)
                if any(
                    (one.run, one.finished, one.job.graph.fingerprint) == ours for one in newest
                ):
                    return finish_on_cluster(config, network)
            if job_is_running(network):
                last_busy = time.monotonic()
            elif time.monotonic() - last_busy > config.wait_seconds:
                cause = f"no worker has trained for {duration_text(config.wait_seconds)}"
                raise JobError("infer", cause, "See the workers' logs.")
            time.sleep(_POLL_SECONDS)
