import contextlib
import os
import secrets
import signal
from pathlib import Path

import pytest

from support.gpus import device, dials, each_device, gpu  # noqa: F401
from support.hosts import TwoHosts
from support.object_store import faults, seaweed, store  # noqa: F401

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def pytest_configure():
    """Keeps the tests, and their processes, out of the user's jobs, keys and token file."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "CLEAVE_", "SLURM_"))]:
        del os.environ[name]
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    os.environ["CLEAVE_TOKEN"] = secrets.token_hex(16)
    # A run in the background or under nohup ignores these, and so would the tests' processes.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(scope="session")
def shared_data():
    """shared_data("criteo/train.tsv.gz") is that file's path; without the file, the test skips."""

    def find(name):
        path = SHARED_DATA / name
        if not path.exists():
            pytest.skip(f"needs the public data file ../shared/data/{name}")
        return path

    return find


@pytest.fixture
def hosts(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield TwoHosts(stack, tmp_path_factory.mktemp("hosts"))
