"""SeaweedFS on loopback, with boto3 as a second client, and a proxy that makes requests fail."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
from pathlib import Path

import pytest

from support.command import Command
from support.jobs import free_addresses

WEED = Path(__file__).resolve().parents[2] / "build/seaweedfs/bin/weed"
BUCKET = "cleave-tests"


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    """A boto3 client, and the variables that lead Cleave to the same store."""
    if not WEED.exists():
        pytest.skip("needs SeaweedFS, which scripts/setup installs if micromamba is there")
    import boto3
    import botocore.config
    import botocore.exceptions

    folder = tmp_path_factory.mktemp("seaweed")
    key = {"accessKey": secrets.token_hex(8), "secretKey": secrets.token_hex(16)}
    users = [
        {"name": "writer", "credentials": [key], "actions": ["Admin", "Read", "List", "Write"]},
        {
            "name": "reader",
            "credentials": [key | {"accessKey": "reader"}],
            "actions": ["Read", "List"],
        },
    ]
    (folder / "users.json").write_text(json.dumps({"identities": users}))
    # Writes would wait 15 s for a second volume.
    (folder / "master.toml").write_text("[master.volume_growth]\ncopy_1 = 1\n")
    flags = [
        f"-{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = [address.partition(":")[2] for address in free_addresses(len(flags))]
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports[0]}",
        "AWS_ACCESS_KEY_ID": key["accessKey"],
        "AWS_SECRET_ACCESS_KEY": key["secretKey"],
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "*",
        "NO_PROXY": "*",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        client, impatient = (
            boto3.Session().client(
                "s3",
                endpoint_url=variables["AWS_ENDPOINT_URL"],
                config=botocore.config.Config(
                    proxies={},
                    read_timeout=seconds,
                    retries={"total_max_attempts": 1},
                    s3={"addressing_style": "path"},
                ),
            )
            for seconds in (60, 0.5)
        )

    def takes_objects():
        errors = botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError
        with contextlib.suppress(*errors):
            impatient.create_bucket(Bucket=BUCKET)
        # After its first object, SeaweedFS 4.18 takes none until it has run for 15 s.
        with contextlib.suppress(*errors):
            return [impatient.put_object(Bucket=BUCKET, Key=key, Body=b"ready") for key in "ab"]

    with Command(
        *(
            "server",
            "-s3",
            "-dir=.",
            "-s3.config=users.json",
            "-master.telemetry=false",
            "-master.peers=none",
        ),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"),
        *("-volume.max=100", "-master.volumeSizeLimitMB=8000", "-volume.minFreeSpace=0"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock", "-s3.iam=false"),
        *(f"{flag}={port}" for flag, port in zip(flags, ports, strict=True)),
        program=[WEED],
        cwd=folder,
        env={"HOME": str(folder), "AWS_EC2_METADATA_DISABLED": "true", "no_proxy": "*"},
    ) as server:
        server.running_until(takes_objects)
        yield client, variables
    for port in ports:  # no flag moves these
        for socket in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
            socket.unlink()


class Store:
    """One test's own folder, as boto3 sees it. Names are relative to `url`."""

    def __init__(self, client):
        self.client = client
        self._prefix = f"{secrets.token_hex(6)}/"
        self.url = f"s3://{BUCKET}/{self._prefix[:-1]}"

    def _at(self, name):
        return {"Bucket": BUCKET, "Key": self._prefix + name}

    def put(self, name, content):
        self.client.put_object(**self._at(name), Body=content)
        return f"{self.url}/{name}"

    def get(self, name):
        return self.client.get_object(**self._at(name))["Body"].read()

    def remove(self, name):
        self.client.delete_object(**self._at(name))

    def sizes(self, folder=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=BUCKET, Prefix=self._prefix + folder
        )
        return {
            each["Key"].removeprefix(self._prefix): each["Size"]
            for page in pages
            for each in page.get("Contents", [])
            if not each["Key"].endswith("/")
        }

    def unfinished_uploads(self):
        listed = self.client.list_multipart_uploads(Bucket=BUCKET, Prefix=self._prefix)
        return [each["Key"] for each in listed.get("Uploads", [])]

    def upload(self, local, folder):
        for path in local.rglob("*"):
            if path.is_file():
                self.put(f"{folder}/{path.relative_to(local)}", path.read_bytes())
        return f"{self.url}/{folder}"

    def download(self, folder, local):
        for name in self.sizes(f"{folder}/"):
            path = local / name.removeprefix(f"{folder}/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.get(name))
        return local

    def end_leases(self):
        """As if their time had run out."""
        for name in self.sizes():
            if ".lease-" in name:
                self.remove(name)


@pytest.fixture
def store(seaweed, monkeypatch, tmp_path):
    client, variables = seaweed
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    yield Store(client)
    assert not (tmp_path / "s3:").exists(), "an s3:// path was taken for a relative one"


class Faults:
    """Drives faulty_proxy.py, which is a process of its own so that it needs no GIL."""

    def __init__(self, process):
        self._process = process
        self.port = self._ask("port")

    def _ask(self, *order):
        print(json.dumps(order), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def add(self, fault, pattern="", skip=0, times=None, every=1):
        """Of the requests whose "METHOD /path?query" has the pattern, it spares `skip`."""
        self._ask("add", fault, pattern, skip, times, every)

    def clear(self):
        """Lets the requests that are held go on, and waits for their replies."""
        self._ask("clear")

    def requests(self, fault=None):
        """All so far, or those that got this fault."""
        return [line for line, given in self._ask("log") if fault in (None, given)]


@contextlib.contextmanager
def faulty_proxy(*tls_files):
    script = Path(__file__).with_name("faulty_proxy.py")
    command = [sys.executable, "-I", script, os.environ["AWS_ENDPOINT_URL"], *tls_files]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            yield Faults(child)
        finally:
            child.kill()


@pytest.fixture
def faults(store, monkeypatch):
    """Puts the proxy between Cleave and the store. boto3 still goes straight there."""
    with faulty_proxy() as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.port}")
        yield proxy
