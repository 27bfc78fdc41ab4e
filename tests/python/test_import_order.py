"""What `import cleave` loads, and its gRPC and protobuf beside other packages' copies."""

import subprocess
import sys

import pytest

from support.command import cleave_command

# Each also uses the package, since mixed symbols may not crash before they are called.
USES = {
    "grpc": """
import concurrent.futures, grpc
server = grpc.server(concurrent.futures.ThreadPoolExecutor(1))
port = server.add_insecure_port("127.0.0.1:0")
server.start()
with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
    grpc.channel_ready_future(channel).result(30)
server.stop(0).wait()
""",
    "google.protobuf": """
from google.protobuf.duration_pb2 import Duration
assert Duration(seconds=5).SerializeToString() == bytes([8, 5])
""",
    "torch": "import torch\nassert (torch.ones(8, 8) @ torch.ones(8, 8)).sum() == 512\n",
    "tensorflow": "import tensorflow as tf\nassert tf.function(tf.square)(3.0) == 9\n",
    "pyarrow": "import pyarrow.flight\nassert pyarrow.array([1, 2]).sum().as_py() == 3\n",
}

STEP_OVER_GRPC = """
import numpy as np
with cleave.Program() as program:
    w = cleave.parameter("w", [1, 1], init=0.0)
    cleave.optim.SGD(0.5).minimize(cleave.nn.mean(cleave.input("x", [None, 1]) @ w))
with cleave.Trainer(program) as trainer:
    trainer.step({"x": np.float32([[1], [3]])})
    print("w =", trainer.read("w").item())
"""


@pytest.mark.parametrize("cleave_first", [True, False])
@pytest.mark.parametrize(
    "package",
    [
        pytest.param(name, marks=[pytest.mark.peers] * (name not in ("grpc", "google.protobuf")))
        for name in USES
    ],
)
def test_env_4_either_import_order_works(package, cleave_first):
    imports = ["import cleave\n", USES[package]]
    text = "".join(imports if cleave_first else reversed(imports)) + STEP_OVER_GRPC
    job = cleave_command("launch", "--pservers", 1, "--", sys.executable, "-c", text)
    assert job.stdout == "[trainer 0] w = -1.0\n"


def test_the_store_is_loaded_when_it_is_first_named():
    text = """
import sys, cleave
assert "cleave.kvstore" not in sys.modules and not hasattr(cleave, "KVStores")
from cleave import *
assert (KVStore, Handle) == (cleave.kvstore.KVStore, cleave.kvstore.Handle)
assert Trainer is cleave.Trainer
"""
    subprocess.run([sys.executable, "-c", text], check=True)
