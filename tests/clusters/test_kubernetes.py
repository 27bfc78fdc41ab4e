"""A real API server and job controller take the manifests. The test then plays the kubelet."""

import base64
import json
import math
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import dawdling, one_script
from support.command import CLEAVE, cleave_command, wait_until

PROGRAMS = Path(__file__).resolve().parents[2] / "build/kubernetes/bin"
NASTY = ["$(CLEAVE_TOKEN)", "$$", "$HOME; y", '"a": [1e3]\n---', "", "é"]
PROBE = """
import sys, grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
channel = grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)])
stub = health_pb2_grpc.HealthStub(channel)
print(stub.Check(health_pb2.HealthCheckRequest(), wait_for_ready=True, timeout=30).status)
"""


def launch(*arguments, **options):
    return cleave_command(
        "launch", "--kubernetes", "clicks", "--image", "clicks:1", *arguments, **options
    )


@pytest.fixture
def kubectl(hosts, tmp_path_factory):
    if not (PROGRAMS / "kube-apiserver").exists():
        pytest.skip("needs kube-apiserver, which scripts/setup installs if micromamba is there")
    folder = tmp_path_factory.mktemp("kubernetes")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True, capture_output=True)
    (folder / "tokens").write_text("secret,admin,1,system:masters\n")
    server = {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}
    configuration = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": "secret"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").write_text(json.dumps(configuration))

    def start(program, *arguments):
        env = {"HOME": str(folder), "no_proxy": "*", "NO_PROXY": "*"}
        return hosts.start(0, [PROGRAMS / program], *arguments, cwd=folder, env=env)

    def run(*arguments):
        return start("kubectl", "--kubeconfig=config", *arguments)

    start("etcd")
    api = start(
        "kube-apiserver",
        *("--etcd-servers=http://127.0.0.1:2379", "--advertise-address=10.0.0.1", "--cert-dir=."),
        *("--token-auth-file=tokens", "--service-cluster-ip-range=10.96.0.0/24"),
        *("--service-account-key-file=key", "--service-account-signing-key-file=key"),
        "--service-account-issuer=test",
    )
    api.running_until(lambda: run("get", "namespace", "default").process.wait() == 0)
    start(
        "kube-controller-manager",
        *("--kubeconfig=config", "--leader-elect=false", "--secure-port=0"),
        "--controllers=job,serviceaccount",
    )
    wait_until(lambda: run("get", "serviceaccount", "default").process.wait() == 0)
    return lambda *arguments: run(*arguments).finish().stdout


def expand(text, variables):
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", text)


def start_pod(hosts, host, pod, secret):
    (container,) = pod["spec"]["containers"]
    variables = {}
    for variable in container["env"]:
        source = variable.get("valueFrom", {})
        if "secretKeyRef" in source:
            assert source["secretKeyRef"]["name"] == secret["metadata"]["name"]
            value = base64.b64decode(secret["data"][source["secretKeyRef"]["key"]]).decode()
        elif "fieldRef" in source:
            path = re.fullmatch(r"metadata\.(\w+)\['(.*)'\]", source["fieldRef"]["fieldPath"])
            value = pod["metadata"][path[1]][path[2]]
        elif "resourceFieldRef" in source:
            # The API server writes an unset divisor as 0, which means whole cores.
            assert source["resourceFieldRef"] == {"resource": "requests.cpu", "divisor": "0"}
            cpus = container["resources"]["requests"]["cpu"].replace("m", "e-3")
            value = str(math.ceil(float(cpus)))  # Kubernetes rounds up to whole cores
        else:
            value = expand(variable["value"], variables)
        variables[variable["name"]] = value
    command = [expand(word, variables) for word in container["command"]]
    variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return hosts.start(host, command, env=variables)


@pytest.mark.peers
@pytest.mark.timeout(300)
@pytest.mark.parametrize(("placement", "pservers"), [(["--pservers", 2], 2), (["--colocate"], 0)])
def test_the_pods_that_kubernetes_makes_train_the_model(
    kubectl, hosts, tmp_path, placement, pservers
):
    options = ["--trainers", 2, *placement, "--restarts", 2, "--volume-path", tmp_path]
    options += ["--trainer-resources", "cpu=500m,nvidia.com/gpu=1"]
    manifests = launch(*options, "--", *one_script.command(tmp_path), *NASTY).stdout
    (tmp_path / "job.json").write_text(manifests)
    kubectl("apply", "--validate=strict", "--warnings-as-errors", "-f", tmp_path / "job.json")

    def get(*what):
        return json.loads(kubectl("get", *what, "-o", "json"))

    selector = ",".join(map("=".join, get("service", "clicks")["spec"]["selector"].items()))
    wait_until(lambda: len(get("pods", "-l", selector)["items"]) == 2 + pservers)
    pods = {pod["spec"]["hostname"]: pod for pod in get("pods")["items"]}
    secret = get("secret", "clicks")
    assert {job["spec"]["podReplacementPolicy"] for job in get("jobs")["items"]} == {"Failed"}
    for pod in pods.values():
        assert pod["status"]["qosClass"] == "Burstable"
        get("pvc", pod["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"])

    # The pod at which all meet comes last, and no name exists before its pod does.
    running = []
    for name in sorted(pods, key=lambda name: ("pserver" not in name, name), reverse=True):
        spec, host = pods[name]["spec"], int(name[-1])
        running.append(start_pod(hosts, host, pods[name], secret))
        if name == "clicks-pserver-1":
            for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
                address = f"10.0.0.2:{spec['containers'][0][probe]['grpc']['port']}"
                assert (
                    hosts.start(0, [sys.executable], "-c", PROBE, address).finish().stdout == "1\n"
                )
        elif name == "clicks-trainer-0" and not pservers:
            running[-1].running_until(lambda: "for the rendezvous" in running[-1].stderr)
        hosts.add_name(f"{name}.{spec['subdomain']}", host)
    for process in running:
        process.finish()
    one_script.assert_equals_local(tmp_path, trainers=2, pservers=2)
    assert json.loads((tmp_path / "trainer-1.json").read_text())["arguments"] == NASTY


class Kubelet:
    """Runs the pods of a job of two trainers and two pservers, until it is let go."""

    def __init__(self, kubectl, hosts, folder, *options):
        self.kubectl, self.hosts = kubectl, hosts
        options = ["--trainers", 2, "--pservers", 2, *options, "--volume-path", folder]
        (folder / "job.json").write_text(launch(*options, "--", *dawdling.command(folder)).stdout)
        kubectl("apply", "--validate=strict", "--warnings-as-errors", "-f", folder / "job.json")
        self.secret = json.loads(kubectl("get", "secret", "clicks", "-o", "json"))
        self.pods, self.running = {}, {}
        dawdling.hold(folder)
        for name in ("pserver-0", "pserver-1", "trainer-0", "trainer-1"):
            hosts.add_name(f"clicks-{name}.clicks", int(name[-1]))
            self.start(name)
        dawdling.await_steps(self.running["trainer-1"], folder)

    def find(self, name):
        items = json.loads(self.kubectl("get", "pods", "-o", "json"))["items"]
        new = (pod for pod in items if pod["status"]["phase"] == "Pending")
        return next((pod for pod in new if pod["spec"]["hostname"] == f"clicks-{name}"), None)

    def start(self, name):
        pod = self.pods[name] = wait_until(lambda: self.find(name))
        host = int(name[-1])
        if host > 1:  # it shares a host, and so cannot have the usual port
            command = pod["spec"]["containers"][0]["command"]
            command[command.index("--listen") + 1] = "0.0.0.0:7002"
        self.running[name] = start_pod(self.hosts, host % 2, pod, self.secret)

    def end(self, name, number, status):
        self.running[name].process.send_signal(number)
        self.running.pop(name).finish(status)

    def replace(self, name, number, status):
        self.end(name, number, status)
        end = {"terminated": {"exitCode": status if status > 0 else 128 - status}}
        container = {"name": name.split("-")[0], "state": end}
        patch = json.dumps({"status": {"phase": "Failed", "containerStatuses": [container]}})
        pod = self.pods[name]["metadata"]["name"]
        self.kubectl("patch", "pod", pod, "--subresource=status", "-p", patch)
        self.start(name)

    def scale(self, role, count):
        patch = json.dumps({"spec": {"completions": count, "parallelism": count}})
        self.kubectl("patch", "job", f"clicks-{role}", "-p", patch)

    def await_deletion(self, name, status):
        wait_until(lambda: not self.find(name))
        self.end(name, signal.SIGTERM, status)

    def status(self):
        token = {"CLEAVE_TOKEN": base64.b64decode(self.secret["data"]["token"]).decode()}
        call = self.hosts.start(0, CLEAVE, "status", "clicks-pserver-0.clicks:7001", env=token)
        return call.finish().stdout

    def finish(self, folder):
        dawdling.let_go(folder)
        for process in self.running.values():
            process.finish()
        dawdling.assert_undisturbed(folder)


@pytest.mark.peers
@pytest.mark.timeout(300)
def test_with_copies_a_pod_is_replaced_while_the_others_go_on(kubectl, hosts, tmp_path):
    kubelet = Kubelet(kubectl, hosts, tmp_path, "--copies", 2)
    kubelet.replace("pserver-0", signal.SIGTERM, 75)
    kubelet.replace("trainer-0", signal.SIGKILL, -9)
    dawdling.await_steps(kubelet.running["trainer-1"], tmp_path)
    kubelet.finish(tmp_path)


@pytest.mark.peers
@pytest.mark.timeout(300)
def test_the_job_follows_the_replica_counts(kubectl, hosts, tmp_path):
    kubelet = Kubelet(kubectl, hosts, tmp_path, "--max-pservers", 6)
    kubelet.scale("pserver", 3)
    kubelet.start("pserver-2")
    wait_until(lambda: len(re.findall(r"is at \S+:7002,", kubelet.status())) == 2)
    kubelet.scale("trainer", 1)
    kubelet.await_deletion("trainer-1", 128 + signal.SIGTERM)
    kubelet.scale("pserver", 1)
    for name in ("pserver-2", "pserver-1"):
        kubelet.await_deletion(name, 75)
    assert "has 1 pserver processes, after 0 failovers" in kubelet.status()
    kubelet.scale("trainer", 2)
    kubelet.start("trainer-1")
    dawdling.await_steps(kubelet.running["trainer-0"], tmp_path, rank=1)
    kubelet.finish(tmp_path)


def test_the_manifests_of_a_job_with_copies():
    items = launch("--copies", 2, "--store", "s3://bucket/team/", "--", "true").json["items"]
    pservers, trainers = (item["spec"] for item in items[2:])
    assert pservers["completions"] == 2 and "maxFailedIndexes" not in pservers
    assert pservers["backoffLimitPerIndex"] == trainers["backoffLimitPerIndex"] == 10
    command = pservers["template"]["spec"]["containers"][0]["command"]
    drained = pservers["podFailurePolicy"]["rules"][-1]["onExitCodes"]["values"]
    assert command[-2:] == ["--drained-status", *map(str, drained)]
    variables = trainers["template"]["spec"]["containers"][0]["env"]
    assert {"name": "CLEAVE_COPIES", "value": "2"} in variables
    assert {"name": "CLEAVE_VIEWS", "value": "s3://bucket/team/views"} in variables


def test_each_printing_draws_a_token_that_only_the_secret_holds():
    first, second = (launch("--", "true") for _ in range(2))
    tokens = [job.json["items"][0]["stringData"]["token"] for job in (first, second)]
    assert len({*tokens, os.environ["CLEAVE_TOKEN"]}) == 3
    assert first.stdout.count(tokens[0]) == 1


def test_options_and_settings_reach_the_manifests():
    options = ["--trainers", 3, "--keep-going", "--memory-limit", "1G", "--volume-claim", "mine"]
    items = launch(*options, "--", "true", env={"CLEAVE_METRICS": "0.0.0.0:9400"}).json["items"]
    assert [item["kind"] for item in items] == ["Secret", "Service", "Job", "Job"]
    pservers, trainers = (item["spec"] for item in items[2:])
    assert (pservers["maxFailedIndexes"], trainers["maxFailedIndexes"]) == (0, 2)
    pod = pservers["template"]["spec"]
    assert pod["volumes"][0]["persistentVolumeClaim"] == {"claimName": "mine"}
    assert f"--memory-limit {2**30}" in " ".join(pod["containers"][0]["command"])
    assert {"name": "CLEAVE_METRICS", "value": "0.0.0.0:9400"} in pod["containers"][0]["env"]
    assert pod["containers"][0]["resources"] == {"requests": {"cpu": "1", "memory": str(3 * 2**30)}}


def test_a_trainers_pod_is_a_host_with_the_resources_that_it_asks_for():
    options = ["--trainers", 2, "--trainer-resources", "memory=8Gi,nvidia.com/gpu=1"]
    job = launch(*options, "--", "true", env={"CLEAVE_ENCRYPT": "0"}).json["items"][-1]
    (container,) = job["spec"]["template"]["spec"]["containers"]
    assert container["resources"] == {
        "requests": {"cpu": "1", "memory": "8Gi", "nvidia.com/gpu": "1"},
        "limits": {"nvidia.com/gpu": "1"},
    }
    assert {"name": "CLEAVE_LOCAL_RANK", "value": "0"} in container["env"]
    assert {"name": "CLEAVE_ENCRYPT", "value": "0"} in container["env"]
    request = {"resourceFieldRef": {"resource": "requests.cpu"}}
    assert {"name": "CLEAVE_THREADS", "valueFrom": request} in container["env"]


@pytest.mark.parametrize(
    ("options", "env", "message"),
    [
        (["--kubernetes", "clicks"], {}, "--kubernetes needs --image"),
        (["--image", "x"], {}, "--image needs --kubernetes"),
        (["--image", "x", "--kubernetes", "My_Job"], {}, "lower-case letters"),
        (["--image", "x", "--kubernetes", "a" * 54], {}, "at most 53"),
        (["--image", "x", "--kubernetes", "a", "--volume-path", "data"], {}, "must start with /"),
        (["--image", "x", "--kubernetes", "a", "--trainer-resources", "cpu"], {}, "such as cpu=4"),
        (
            ["--image", "x", "--kubernetes", "a", "--colocate", "--pserver-resources", "cpu=2"],
            {},
            "colocated pservers are in the trainers' pods",
        ),
        (["--image", "x", "--kubernetes", "a"], {"CLEAVE_TLS_CA": "ca"}, "CLEAVE_TLS_CA is set"),
        (["--image", "x", "--kubernetes", "a"], {"CLEAVE_METRICS": "9400"}, "CLEAVE_METRICS"),
    ],
)
def test_a_wrong_call_prints_no_manifest(options, env, message):
    job = cleave_command("launch", *options, "--", "true", env=env, status=2)
    assert message in job.stderr
    assert job.stdout == ""


def test_a_job_with_an_object_store_has_no_volume():
    options = ("--store", "s3://bucket/team", "--store-secret", "keys", "--pservers", 2)
    items = launch(*options, "--", "true").json["items"]
    assert [item["kind"] for item in items] == ["Secret", "Service", "Job", "Job"]
    pods = [job["spec"]["template"]["spec"] for job in items[2:]]
    assert pods[0]["containers"][0]["command"][-2:] == ["--storage", "s3://bucket/team"]
    for pod in pods:
        assert pod["volumes"] == pod["containers"][0]["volumeMounts"] == []
        assert pod["containers"][0]["envFrom"] == [{"secretRef": {"name": "keys"}}]
    assert "must start with s3://" in launch("--store", "/x", "--", "true", status=2).stderr
