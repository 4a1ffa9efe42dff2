"""A job as Kubernetes objects."""

import re
import secrets
from dataclasses import dataclass
from typing import Any

import yaml

from shardwalk.cluster.ip_list import Role
from shardwalk.config.settings import PATH_KEYS
from shardwalk.coordinator.service import LAST_SAVE_SECONDS
from shardwalk.errors import GateFailed, UserError
from shardwalk.formats.summary import digest
from shardwalk.launch.resources import ResourceRequests
from shardwalk.launch.spec import LaunchSpec, Task, list_text
from shardwalk.launch.supervisor import MAX_RESTARTS
from shardwalk.rpc.security import TOKEN_VARIABLE

Object = dict[str, Any]
JOB_LABEL = "app.kubernetes.io/instance"
_PART_LABEL = "app.kubernetes.io/component"
_SERVERS = {Role.GRAPH: ("graph", Role.GRAPH.port), Role.PARAMETERS: ("ps", Role.PARAMETERS.port)}
_FILES, _VOLUME = "/etc/shardwalk", "/data"
# As in deploy/Dockerfile.
_USER = 10001
_LONGEST_NAME = 30


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)


_Dumper.add_representer(str, _Dumper.represent_str)


@dataclass(frozen=True)
class Manifests:
    job: LaunchSpec
    needs: ResourceRequests
    image: str
    claim: str

    @property
    def name(self) -> str:
        """A DNS label. Two tasks never get the same one."""
        task = self.job.config.task_name
        plain = re.sub(r"[^a-z0-9]+", "-", task.lower())[:_LONGEST_NAME].strip("-")
        return "-".join(filter(None, ["shardwalk", plain, digest(task)[:6] * (plain != task)]))

    def __str__(self) -> str:
        objects = [self._files(), self._secret()]
        for role in _SERVERS:
            objects += [self._service(role), self._servers(role)]
        objects += [self._workers(), self._infer()]
        return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, allow_unicode=True).rstrip()

    def _labels(self, part: str) -> dict[str, str]:
        return {JOB_LABEL: self.name, _PART_LABEL: part}

    def _object(self, version: str, kind: str, part: str, **content: Any) -> Object:
        metadata = {"name": f"{self.name}-{part}", "labels": self._labels(part)}
        return {"apiVersion": version, "kind": kind, "metadata": metadata, **content}

    def _files(self) -> Object:
        addresses = {
            Task(role, number): f"{self.name}-{part}-{number}.{self.name}-{part}:{port}"
            for role, (part, port) in _SERVERS.items()
            for number in range(self.job.counts[role])
        }
        files = {"job.yaml": self.job.config_text(PATH_KEYS), "ip_list.txt": list_text(addresses)}
        return self._object("v1", "ConfigMap", "files", data=files)

    def _secret(self) -> Object:
        return self._object("v1", "Secret", "token", stringData={"token": secrets.token_hex(32)})

    def _service(self, role: Role) -> Object:
        part, port = _SERVERS[role]
        spec = {
            "clusterIP": "None",
            # Servers call each other, and workers wait on them, before they are ready.
            "publishNotReadyAddresses": True,
            "selector": self._labels(part),
            "ports": [{"name": "grpc", "port": port}],
        }
        return self._object("v1", "Service", part, spec=spec)

    def _servers(self, role: Role) -> Object:
        part, port = _SERVERS[role]
        words = [*self.job.words(role, "$(POD_INDEX)"), "--bind", f"[$(POD_IP)]:{port}"]
        fields = {
            "POD_INDEX": "metadata.labels['apps.kubernetes.io/pod-index']",
            "POD_IP": "status.podIP",
        }
        pod = self._pod(part, words, self.needs.by_role[role], "Always", fields)
        pod["spec"]["containers"][0] |= {
            "ports": [{"name": "grpc", "containerPort": port}],
            "readinessProbe": {"grpc": {"port": port}, "periodSeconds": 5},
            # Health says NOT_SERVING all through a load, which may take hours.
            "livenessProbe": {"tcpSocket": {"port": port}, "failureThreshold": 6},
        }
        spec = {
            "serviceName": f"{self.name}-{part}",
            "replicas": self.job.counts[role],
            "podManagementPolicy": "Parallel",
            "selector": {"matchLabels": self._labels(part)},
            "template": pod,
        }
        return self._object("apps/v1", "StatefulSet", part, spec=spec)

    def _workers(self) -> Object:
        count = self.job.counts[Role.WORKER]
        words = self.job.words(Role.WORKER, "$(POD_INDEX)")
        index = {"POD_INDEX": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
        pod = self._pod("workers", words, self.needs.by_role[Role.WORKER], "Never", index)
        return self._batch("workers", pod, count, completionMode="Indexed")

    def _infer(self) -> Object:
        words = ["-P", "-m", "shardwalk", "launch", "finish", "--run_id", self.job.run_id]
        return self._batch("infer", self._pod("infer", words, self.needs.infer, "Never", {}), 1)

    def _batch(self, part: str, pod: Object, count: int, **more: str) -> Object:
        final = {"operator": "In", "values": [UserError.exit_code, GateFailed.exit_code]}
        rules = [
            {"action": "FailJob", "onExitCodes": final},
            {
                "action": "Ignore",
                "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}],
            },
        ]
        spec = {
            **more,
            "completions": count,
            "parallelism": count,
            "backoffLimit": MAX_RESTARTS * count,
            "podFailurePolicy": {"rules": rules},
            "template": pod,
        }
        return self._object("batch/v1", "Job", part, spec=spec)

    def _pod(
        self, part: str, words: list[str], memory: int, restart: str, fields: dict[str, str]
    ) -> Object:
        token = {"secretKeyRef": {"name": f"{self.name}-token", "key": "token"}}
        sources = {name: {"fieldRef": {"fieldPath": path}} for name, path in fields.items()}
        files = ["--conf", f"{_FILES}/job.yaml", "--ip_config", f"{_FILES}/ip_list.txt"]
        container = {
            "name": part,
            "image": self.image,
            "command": ["python", *words, *files],
            "workingDir": _VOLUME,
            "env": [
                {"name": name, "valueFrom": source}
                for name, source in (sources | {TOKEN_VARIABLE: token}).items()
            ],
            "resources": {
                "requests": {"cpu": str(self.job.config.threads or 1), "memory": f"{memory}Mi"}
            },
            "volumeMounts": [
                {"name": "files", "mountPath": _FILES, "readOnly": True},
                {"name": "data", "mountPath": _VOLUME},
                {"name": "scratch", "mountPath": "/tmp"},
            ],
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                "capabilities": {"drop": ["ALL"]},
            },
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }
        spec = {
            "restartPolicy": restart,
            "enableServiceLinks": False,
            "automountServiceAccountToken": False,
            "terminationGracePeriodSeconds": round(LAST_SAVE_SECONDS) + 5,
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": _USER,
                "fsGroup": _USER,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "containers": [container],
            "volumes": [
                {"name": "files", "configMap": {"name": f"{self.name}-files"}},
                {"name": "data", "persistentVolumeClaim": {"claimName": self.claim}},
                {"name": "scratch", "emptyDir": {}},
            ],
        }
        return {"metadata": {"labels": self._labels(part)}, "spec": spec}
