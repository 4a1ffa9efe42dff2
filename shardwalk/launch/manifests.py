"""Writes a job as Kubernetes objects."""

import re
import secrets
from dataclasses import dataclass
from typing import Any

import yaml

from shardwalk.cluster.ip_list import Role
from shardwalk.command import OVERRIDES_VARIABLE
from shardwalk.config.settings import PATH_KEYS
from shardwalk.errors import GateFailed, UserError
from shardwalk.formats.summary import digest
from shardwalk.launch.resources import ResourceRequests
from shardwalk.launch.spec import LaunchSpec, list_text
from shardwalk.launch.supervisor import MAX_RESTARTS
from shardwalk.rpc.security import TOKEN_VARIABLE
from shardwalk.signals import LAST_SAVE_SECONDS

Object = dict[str, Any]
JOB_LABEL = "app.kubernetes.io/instance"
_PART_LABEL = "app.kubernetes.io/component"
_SERVERS = (Role.GRAPH, Role.PARAMETERS)
_FILES, _VOLUME = "/etc/shardwalk", "/data"
# deploy/Dockerfile makes this user.
_USER = 10001
# A StatefulSet's name may have 52 characters. With more, it is accepted but gets no pods.
_MAX_NAME = 52 - len("-graph")
_MAX_UNHASHED = 30


class _Dumper(yaml.SafeDumper):
    """Writes YAML for people to read, with no aliases, and with files as blocks."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)


_Dumper.add_representer(str, _Dumper.represent_str)


@dataclass(frozen=True)
class Manifests:
    """The objects for one job. Its text holds no secret of the user's, only references to them."""

    job: LaunchSpec
    requests: ResourceRequests
    image: str
    claim: str
    secret_names: tuple[str, ...] = ()
    """The user's Secrets, whose keys become variables in every pod."""
    cores: int = 1
    """What each pod requests."""

    @property
    def name(self) -> str:
        """The DNS label that starts every object's name. Two tasks never get the same one."""
        task = self.job.config.task_name
        plain = re.sub(r"[^a-z0-9]+", "-", task.lower()).strip("-")
        if plain == task and len(task) <= _MAX_UNHASHED:
            return f"shardwalk-{task}"
        suffix = f"-{digest(task)[:6]}"
        return f"shardwalk-{plain}"[: _MAX_NAME - len(suffix)].rstrip("-") + suffix

    @property
    def url_secret(self) -> Object | None:
        """The Secret for URLs that hold a password or a signature. It is never printed."""
        hidden = self.job.remote_config(PATH_KEYS)[1]
        return self._object("v1", "Secret", "urls", stringData=hidden) if hidden else None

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
        addresses = {}
        for task in self.job.servers:
            service = f"{self.name}-{task.role.word}"
            addresses[task] = f"{service}-{task.number}.{service}:{task.role.port}"
        files = {
            "job.yaml": self.job.remote_config(PATH_KEYS)[0],
            "ip_list.txt": list_text(addresses),
        }
        return self._object("v1", "ConfigMap", "files", data=files)

    def _secret(self) -> Object:
        return self._object("v1", "Secret", "token", stringData={"token": secrets.token_hex(32)})

    def _service(self, role: Role) -> Object:
        part, port = role.word, role.port
        spec = {
            "clusterIP": "None",
            # Servers call each other, and workers wait on them, before they are ready.
            "publishNotReadyAddresses": True,
            "selector": self._labels(part),
            "ports": [{"name": "grpc", "port": port}],
        }
        return self._object("v1", "Service", part, spec=spec)

    def _servers(self, role: Role) -> Object:
        part, port = role.word, role.port
        argv = [*self.job.argv(role, "$(POD_INDEX)"), "--bind", f"[$(POD_IP)]:{port}"]
        fields = {
            "POD_INDEX": "metadata.labels['apps.kubernetes.io/pod-index']",
            "POD_IP": "status.podIP",
        }
        disk = self.requests.spill_disk if role is Role.GRAPH else 0
        pod = self._pod(part, argv, self.requests.memory[role], "Always", fields, disk)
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
        argv = self.job.argv(Role.WORKER, "$(POD_INDEX)")
        index = {"POD_INDEX": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
        pod = self._pod("workers", argv, self.requests.memory[Role.WORKER], "Never", index)
        return self._batch("workers", pod, count, completionMode="Indexed")

    def _infer(self) -> Object:
        argv = ["-P", "-m", "shardwalk", "launch", "finish", "--run_id", self.job.run_id]
        # Kubernetes would expand $(NAME) in the user's text.
        argv += ["--command", self.job.command.replace("$", "$$")]
        memory, disk = self.requests.infer_memory, self.requests.infer_disk
        return self._batch("infer", self._pod("infer", argv, memory, "Never", {}, disk), 1)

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
        self,
        part: str,
        argv: list[str],
        memory: int,
        restart: str,
        fields: dict[str, str],
        disk: int = 0,
    ) -> Object:
        token = {"secretKeyRef": {"name": f"{self.name}-token", "key": "token"}}
        sources = {name: {"fieldRef": {"fieldPath": path}} for name, path in fields.items()}
        sources[TOKEN_VARIABLE] = token
        if urls := self.url_secret:
            reference = {"name": urls["metadata"]["name"], "key": OVERRIDES_VARIABLE}
            sources[OVERRIDES_VARIABLE] = {"secretKeyRef": reference}
        requests = {"cpu": str(self.cores), "memory": f"{memory}Mi"}
        requests |= {"ephemeral-storage": f"{disk}Mi"} if disk else {}
        files = ["--conf", f"{_FILES}/job.yaml", "--ip_config", f"{_FILES}/ip_list.txt"]
        container: Object = {
            "name": part,
            "image": self.image,
            "command": ["python", *argv, *files],
            "workingDir": _VOLUME,
            "env": [{"name": name, "valueFrom": source} for name, source in sources.items()],
            # A process sizes its work by its limit. With none, it would take the node's memory.
            "resources": {"requests": requests, "limits": {"memory": f"{memory}Mi"}},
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
        if self.secret_names:
            container["envFrom"] = [{"secretRef": {"name": name}} for name in self.secret_names]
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
