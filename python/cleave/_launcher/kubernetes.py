"""The manifests of a job on Kubernetes."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cleave._core import Error
from cleave._launcher import roles
from cleave.cluster import Cluster

Manifest = dict[str, Any]

# Each pod has an address of its own, so one port serves them all.
_PORT = 7001
_LONGEST_HOST_NAME = 63
# What a process needs beside its tables. A pod that asks for nothing is the first to be evicted.
_MEMORY = 2 * 2**30
_REPLACEMENTS = 10  # of each pod of a job with views, unless it asks for another number
# With 0, a drained pserver's index would count as complete, and get no new pod.
_DRAINED_STATUS = 75
_INDEX = {
    "fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
}


@dataclass(frozen=True)
class KubernetesJob:
    name: str
    image: str
    command: Sequence[str]
    trainers: int
    pservers: int  # with none, each trainer holds one
    copies: int = 1
    max_pservers: int | None = None
    restarts: int = 0
    keep_going: bool = False
    memory: roles.Memory = field(default_factory=roles.Memory)
    volume_path: str = "/checkpoints"
    volume_claim: str | None = None  # one that exists
    volume_size: int = 10 * 2**30
    store: str | None = None  # an s3:// folder, in the place of a volume
    store_secret: str | None = None  # one that exists, with the AWS_ variables
    trainer_resources: Mapping[str, str] = field(default_factory=dict)
    pserver_resources: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        most = _LONGEST_HOST_NAME - len(
            f"-trainer-{max(self.trainers, self.pservers, self.max_pservers or 0) - 1}"
        )
        if not re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", self.name) or len(self.name) > most:
            raise Error(
                f"a job's name has at most {most} lower-case letters, digits and dashes, starts "
                f"with a letter and does not end in a dash, unlike {self.name!r}"
            )
        if not self.volume_path.startswith("/"):
            raise Error(f"the volume's path must start with /, unlike {self.volume_path!r}")
        if self.store is not None and not self.store.startswith("s3://"):
            raise Error(f"--store must start with s3://, unlike {self.store!r}")
        if tls := roles.own_variables(*roles.TLS_SETTINGS):
            raise Error(
                f"{min(tls)} is set, but the manifests carry no certificates, and their pods "
                "encrypt without any: unset it"
            )
        if self.pserver_resources and not self.pservers:
            raise Error("colocated pservers are in the trainers' pods, and have their resources")
        if self.memory.spill and not self.memory.limit:
            raise Error("a pod sees all its node's memory, so --spill needs --memory-limit here")
        Cluster()  # a wrong setting is better refused here than in every pod

    def manifests(self) -> list[Manifest]:
        service = {
            "clusterIP": "None",
            # The processes find one another before any is ready.
            "publishNotReadyAddresses": True,
            "selector": self._labels(),
            "ports": [{"name": "grpc", "port": _PORT}],
        }
        claim = {
            "accessModes": ["ReadWriteMany"],
            "resources": {"requests": {"storage": str(self.volume_size)}},
        }
        found = [
            self._object("v1", "Secret", self.name, stringData={"token": secrets.token_hex(16)}),
            self._object("v1", "Service", self.name, spec=service),
        ]
        if not self.volume_claim and not self.store:
            found.append(self._object("v1", "PersistentVolumeClaim", self.name, spec=claim))
        if self.pservers:
            found.append(self._job("pserver", self.pservers, self._pserver()))
        return [*found, self._job("trainer", self.trainers, self._trainer())]

    @property
    def _has_views(self) -> bool:
        return self.copies > 1 or self.max_pservers is not None

    @property
    def _rendezvous(self) -> str:
        return f"{self.name}-{'pserver' if self.pservers else 'trainer'}-0.{self.name}:{_PORT}"

    def _labels(self) -> dict[str, str]:
        return {"app.kubernetes.io/name": "cleave", "app.kubernetes.io/instance": self.name}

    def _object(self, version: str, kind: str, name: str, **rest: Any) -> Manifest:
        metadata = {"name": name, "labels": self._labels()}
        return {"apiVersion": version, "kind": kind, "metadata": metadata, **rest}

    def _variables(self, index_name: str, plain: dict[str, str]) -> list[Manifest]:
        token = {"secretKeyRef": {"name": self.name, "key": "token"}}
        plain = {"PYTHONUNBUFFERED": "1"} | roles.own_variables(*roles.SETTINGS) | plain
        found = {index_name: _INDEX, "CLEAVE_TOKEN": token}
        if "CLEAVE_THREADS" not in plain:  # a pod without a limit sees all its node's cores
            found["CLEAVE_THREADS"] = {"resourceFieldRef": {"resource": "requests.cpu"}}
        return [
            *({"name": name, "valueFrom": source} for name, source in found.items()),
            *({"name": name, "value": _literal(value)} for name, value in plain.items()),
        ]

    def _pserver(self) -> Manifest:
        def probe(**timing: int) -> Manifest:
            # These have no TLS, which a pserver's health check does not ask for.
            return {"grpc": {"port": _PORT}, "timeoutSeconds": 5, **timing}

        memory = self.memory._replace(spill=self.memory.spill and _literal(self.memory.spill))
        place = roles.pserver_arguments(self._rendezvous, "$(PSERVER_INDEX)", self.pservers, memory)
        own = [
            "--listen",
            f"0.0.0.0:{_PORT}",
            "--storage",
            _literal(self.store or self.volume_path),
        ]
        if self._has_views:
            own += ["--drained-status", str(_DRAINED_STATUS)]
        return {
            "command": ["cleave", *place, *own],
            "env": self._variables("PSERVER_INDEX", {}),
            "resources": _resources(self.pserver_resources, _MEMORY + (self.memory.limit or 0)),
            "ports": [{"name": "grpc", "containerPort": _PORT}],
            "startupProbe": probe(periodSeconds=2, failureThreshold=60),
            "readinessProbe": probe(periodSeconds=10),
            "livenessProbe": probe(periodSeconds=10, failureThreshold=6),
        }

    def _trainer(self) -> Manifest:
        variables = roles.trainer_variables(
            self._rendezvous, self.trainers, self.pservers, self.copies
        )
        variables["CLEAVE_LOCAL_RANK"] = "0"  # a pod is a host, with devices of its own
        if self._has_views:
            variables["CLEAVE_VIEWS"] = f"{(self.store or self.volume_path).rstrip('/')}/views"
        if self.max_pservers:
            variables["CLEAVE_MAX_PSERVERS"] = str(self.max_pservers)
        return {
            "command": [_literal(word) for word in self.command],
            "env": self._variables("CLEAVE_RANK", variables),
            "resources": _resources(self.trainer_resources, _MEMORY),
        }

    def _job(self, role: str, count: int, container: Manifest) -> Manifest:
        mounts = [{"name": "checkpoints", "mountPath": self.volume_path}]
        claim = {"claimName": self.volume_claim or self.name}
        volumes: list[Manifest] = [{"name": "checkpoints", "persistentVolumeClaim": claim}]
        if self.store:
            mounts, volumes = [], []
        if self.store_secret:
            container = container | {"envFrom": [{"secretRef": {"name": self.store_secret}}]}
        if role == "pserver" and self.memory.spill:
            mounts.append({"name": "spill", "mountPath": self.memory.spill})
            volumes.append({"name": "spill", "emptyDir": {}})
        pod: Manifest = {
            "subdomain": self.name,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": roles.GRACE_SECONDS,
            "shareProcessNamespace": True,  # process 1 would ignore SIGTERM
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "containers": [
                {"name": role, "image": self.image, **container, "volumeMounts": mounts}
            ],
            "volumes": volumes,
        }
        labels = self._labels() | {"app.kubernetes.io/component": role}
        if self.copies > 1 and role == "pserver":
            pod["affinity"] = _on_different_nodes(labels)
        spec = {
            "completionMode": "Indexed",
            "completions": count,
            "parallelism": count,
            # By default a pod's successor starts while that pod still saves, and holds its rank.
            "podReplacementPolicy": "Failed",
            "backoffLimitPerIndex": self.restarts,
            "template": {"metadata": {"labels": labels}, "spec": pod},
        }
        if self._has_views:
            spec |= self._outliving_pods(role)
        else:
            spec["maxFailedIndexes"] = count - 1 if self.keep_going and role == "trainer" else 0
        return self._object("batch/v1", "Job", f"{self.name}-{role}", spec=spec)

    def _outliving_pods(self, role: str) -> Manifest:
        """What a Job needs to replace a pod while the others go on.

        With a maxFailedIndexes, the Job could not be scaled to fewer pods than that.
        """
        evicted = {"onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}
        drained = {"onExitCodes": {"operator": "In", "values": [_DRAINED_STATUS]}}
        blameless: list[Manifest] = [evicted, drained] if role == "pserver" else [evicted]
        spec = {
            "backoffLimitPerIndex": self.restarts or _REPLACEMENTS,
            "podFailurePolicy": {"rules": [{"action": "Ignore", **rule} for rule in blameless]},
        }
        if role == "pserver":  # one ends well only with the job, and a late one would wait for it
            spec["successPolicy"] = {"rules": [{"succeededCount": 1}]}
        return spec


def _on_different_nodes(labels: Mapping[str, str]) -> Manifest:
    """To Cleave each pod is a host, so it cannot itself keep two copies off one node."""
    term = {"labelSelector": {"matchLabels": labels}, "topologyKey": "kubernetes.io/hostname"}
    wishes = [{"weight": 100, "podAffinityTerm": term}]
    return {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": wishes}}


def _resources(given: Mapping[str, str], memory: int) -> Manifest:
    requests = {"cpu": "1", "memory": str(memory), **given}
    # Kubernetes takes a request for devices or huge pages only with an equal limit.
    limits = {
        name: amount
        for name, amount in requests.items()
        if name not in ("cpu", "memory", "ephemeral-storage")
    }
    return {"requests": requests} | ({"limits": limits} if limits else {})


def _literal(text: str) -> str:
    """Kubernetes expands $(NAME) in commands and variables, and turns $$ into $."""
    return text.replace("$", "$$")
