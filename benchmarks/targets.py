"""The contestants, and the targets that compare them."""

import itertools
from dataclasses import dataclass, field, replace

PLAIN = ("sparse", "dnn")
ZOO = ("deepfm", "dcn", "dlrm", "masknet", "din", "transformer")
SERVED = ZOO[:3]
WORKLOADS = PLAIN + ZOO
SPEED = "samples/s"
# These need a GPU, 16 cores, or a CPU that multiplies bfloat16.
ONLY_IF_NAMED = ("gpu", "scaling", "zoo-bfloat16")


@dataclass(frozen=True)
class Contestant:
    """A script of contestants/. Of its settings, each a list of arguments, the best one counts."""

    script: str
    settings: dict[str, tuple[str, ...]]
    environment: str | None = None  # a file of environments/; None is Cleave's own
    launched: bool = False  # under `cleave launch`, with the process counts that the setting names
    unit: str = SPEED
    variables: dict[str, str] = field(default_factory=dict)
    binary: str | None = None  # the CMake target that native.py runs
    workloads: tuple[str, ...] = PLAIN  # those that it can run


def _only(*arguments):
    return {"": arguments}


def _threads(*arguments):
    return {"1 thread": (*arguments, "--threads", "1"), "all threads": arguments}


def _peer_sizes():
    return {f"{n}x{n}": ("--processes", str(n)) for n in (1, 2)}


def _peer_sizes_and_threads():
    sizes = _peer_sizes()
    return sizes | {f"{size}, 1 thread": (*sizes[size], "--threads", "1") for size in sizes}


def _distributed(*arguments, sizes=("1x1", "2x2")):
    return Contestant("cleave_train.py", dict.fromkeys(sizes, arguments), launched=True)


def _cost(unit, *arguments):
    return Contestant("cleave_costs.py", _only(*arguments), unit=unit)


def _native(binary: str, *arguments: str, unit: str = SPEED) -> Contestant:
    return Contestant("native.py", _only(*arguments), unit=unit, binary=binary)


CONTESTANTS = {
    "tensorflow": Contestant("tensorflow_ps.py", _peer_sizes_and_threads(), "latest"),
    "pytorch": Contestant("pytorch_local.py", _threads(), "latest"),
    "fbgemm": Contestant("pytorch_local.py", _threads("--table", "fbgemm"), "fbgemm"),
    "paddle": Contestant("paddle_ps.py", _peer_sizes_and_threads(), "paddle"),
    "floor": _native("floor", "alone"),
    "floor-grpc": _native("floor", "grpc"),
    "async": _distributed(),
    "overlap": _distributed("--overlap"),
    "sync": _distributed("--mode", "sync", sizes=["2x2"]),
    "text": _distributed("--from-text"),
    "replicas": Contestant(
        "cleave_train.py",
        {
            "2 pservers": ("--replicas", "2"),
            "1 pserver": ("--replicas", "2", "--pservers", "1"),
            "1 pserver, overlap": ("--replicas", "2", "--pservers", "1", "--overlap"),
        },
    ),
    "bfloat16": _distributed("--bfloat16-wire"),
    "kvstore": Contestant("cleave_kvstore.py", {"1x1": (), "2x2": ()}, launched=True),
    "mxnet": Contestant("mxnet_kvstore.py", _peer_sizes(), "mxnet"),
    "pytorch-cleave": Contestant(
        "pytorch_local.py", {"1x1": ("--table", "cleave")}, "latest", True
    ),
    "memory-10m": _cost("x payload", "memory", "--rows", "10000000"),
    "step-5m": _cost("ms", "uniform", "--rows", "5000000"),
    "step-50m": _cost("ms", "uniform", "--rows", "50000000"),
    "pause-50m": _cost("ms", "pause", "--rows", "50000000"),
    "small-rows": _cost("bytes/row", "small_rows", "--rows", "20000000"),
    "demo": Contestant("cleave_demo.py", _only("--trainers", "2", "--pservers", "2")),
    "demo-replicas": Contestant("cleave_demo.py", _only("--replicas", "2")),
    "demo-alone": Contestant("cleave_demo.py", _only()),
    "echo": _native("exchanges", "echo", unit="us"),
    "spilled": Contestant("cleave_spill.py", _only("--spill")),
    "unspilled": Contestant("cleave_spill.py", _only()),
    "spill-store": _native("row_stores", "--long", "spill"),
    "rocksdb": _native("row_stores", "--long", "rocksdb"),
    "rocksdb-batched": _native("row_stores", "--long", "rocksdb-batched"),
    "zoo-joined": Contestant(
        "cleave_zoo.py", _only("--batch", "2048", "--steps", "100"), workloads=ZOO
    ),
    "two-hosts": Contestant("two_hosts.py", _only("--steps", "100"), workloads=ZOO),
}
for _mode in ("sync", "async"):
    CONTESTANTS |= {
        f"wire-{_mode}": _cost("x payload", "wire", "--mode", _mode),
        f"row-{_mode}-2": _cost("ns/row", "row", "--mode", _mode, "--trainers", "2"),
        f"row-{_mode}-64": _cost("ns/row", "row", "--mode", _mode, "--trainers", "64"),
        f"exchange-{_mode}": _native("exchanges", _mode, unit="us"),
        f"updates-{_mode}-1": _native("row_updates", _mode, "1", unit="rows/s"),
        f"updates-{_mode}-2": _native("row_updates", _mode, "2", unit="rows/s"),
        f"transpile-{_mode}": _cost("s", "transpile", "--mode", _mode),
    }
for _system, _size in itertools.product(("cleave", "gloo"), ("large", "small", "bucket")):
    CONTESTANTS[f"{_system}-{_size}"] = Contestant(
        "allreduce.py", {"2 colocated": (_system, _size)}, "latest", launched=True, unit="ms"
    )
for _name, _like, _variables in (
    ("overlap-grpc", "overlap", {"CLEAVE_SHARED_MEMORY": "0"}),
    ("overlap-tls", "overlap", {"CLEAVE_ENCRYPT": "1"}),
    ("two-hosts-plain", "two-hosts", {"CLEAVE_ENCRYPT": "0"}),
):
    CONTESTANTS[_name] = replace(CONTESTANTS[_like], variables=_variables)
for _batch in (1024, 16384):
    _on_gpu = ("--device", "cuda", "--joined", str(_batch // 1024))
    CONTESTANTS[f"cuda-{_batch}"] = _distributed("--overlap", *_on_gpu, sizes=("1x4", "4x8"))
    CONTESTANTS[f"pytorch-cuda-{_batch}"] = Contestant("pytorch_local.py", _only(*_on_gpu))
_SCALES = ("1x1", "2x2", "4x1", "4x4", "8x4", "8x8", "12x4")
for _size in _SCALES:
    CONTESTANTS[f"scale-{_size}"] = _distributed("--overlap", sizes=[_size])
for _name in ("write", "save", "load"):
    CONTESTANTS[_name] = Contestant("cleave_storage.py", _only(_name), unit="s")
for _name in ("save", "load"):
    CONTESTANTS[f"{_name}-memory"] = Contestant(
        "cleave_storage.py", _only(f"{_name}_memory"), unit="x held"
    )
# Each variant of the zoo: its arguments, its bound, and that of DCN.
_ZOO_VARIANTS = {
    "zoo": ((), 2, 1.6),
    "zoo-uniform": (("--uniform",), 2, 1.4),
    "zoo-batch-64": (("--batch", "64"), 2, 1.4),
    "zoo-dim-64": (("--dim", "64"), 2, 1.4),
    "zoo-bfloat16": (("--bfloat16",), None, None),
}
for _name, (_arguments, *_) in _ZOO_VARIANTS.items():
    CONTESTANTS[_name] = Contestant("cleave_zoo.py", _only(*_arguments), workloads=ZOO)
    CONTESTANTS[f"pytorch-{_name}"] = Contestant(
        "pytorch_zoo.py",
        {"eager": _arguments, "compiled": (*_arguments, "--compiled")},
        "latest",
        workloads=ZOO,
    )
_SERVING_BOUNDS = {1: 2, 32: 1.8, 1024: 1.8}  # by batch size
for _batch, _system in itertools.product(_SERVING_BOUNDS, ("predictor", "onnxruntime")):
    CONTESTANTS[f"{_system}-{_batch}"] = Contestant(
        "serving.py", _only(_system, str(_batch)), workloads=SERVED
    )


@dataclass(frozen=True)
class Target:
    """`ours` over `theirs` is at least `bound` for a speed, and at most `bound` for a cost."""

    group: str
    workload: str
    ours: str
    theirs: str | None
    bound: float | None  # None for a ratio that is only reported


def _targets():
    for workload, tensorflow, pytorch in (("sparse", 7, 5.5), ("dnn", 1.7, 1.3)):
        bounds = {"tensorflow": tensorflow, "pytorch": pytorch, "fbgemm": 1, "paddle": 1}
        for peer, bound in (bounds | {"floor-grpc": None}).items():
            for ours in ("async", "overlap"):
                yield Target(peer, workload, ours, peer, bound)
        yield Target("sync", workload, "sync", "async", 0.8)
        yield Target("sync", workload, "sync", "overlap", None)
        yield Target("tls", workload, "overlap-tls", "overlap-grpc", None)
        yield Target("tls", workload, "overlap-grpc", "overlap", None)
        yield Target("spill", workload, "spilled", "unspilled", 0.5)
        yield Target("replicas", workload, "replicas", "floor", 0.85)
        for batch in (1024, 16384):
            yield Target("gpu", workload, f"cuda-{batch}", f"pytorch-cuda-{batch}", 1.5)
        for size in _SCALES[1:]:
            yield Target("scaling", workload, f"scale-{size}", "scale-1x1", None)
    yield Target("text", "sparse", "text", "async", 0.75)
    yield Target("bfloat16", "sparse", "bfloat16", "async", None)
    yield Target("kvstore", "sparse", "kvstore", "mxnet", 3)
    yield Target("torch", "sparse", "pytorch-cleave", "pytorch", 1)
    for size, bound in (("large", 0.5), ("small", 1), ("bucket", None)):
        yield Target("allreduce", "sparse", f"cleave-{size}", f"gloo-{size}", bound)
    yield Target("size", "sparse", "memory-10m", None, 1.25)
    yield Target("size", "sparse", "step-50m", "step-5m", 1.5)
    yield Target("size", "sparse", "pause-50m", None, 50)
    yield Target("small-rows", "sparse", "small-rows", None, 160)
    yield Target("demo", "sparse", "demo", "demo-replicas", 0.85)
    yield Target("demo", "sparse", "demo", "demo-alone", None)
    yield Target("rocksdb", "sparse", "spill-store", "rocksdb", 2)
    yield Target("rocksdb", "sparse", "spill-store", "rocksdb-batched", None)
    for model, ours in itertools.product(ZOO, ("two-hosts", "two-hosts-plain")):
        yield Target(ours, model, ours, "zoo-joined", 0.75)
    for mode in ("sync", "async"):
        yield Target("threads", "sparse", f"updates-{mode}-2", f"updates-{mode}-1", 1.7)
        yield Target("exchange", "sparse", f"exchange-{mode}", "echo", 1.3)
        for workload in PLAIN:
            yield Target("wire", workload, f"wire-{mode}", None, 1.05)
        yield Target("row", "sparse", f"row-{mode}-64", f"row-{mode}-2", 1.3)
        yield Target("transpile", "sparse", f"transpile-{mode}", None, 1)
    for call in ("save", "load"):
        yield Target("checkpoint", "sparse", call, "write", 2)
        yield Target("checkpoint", "sparse", f"{call}-memory", None, 1.1)
    for name, (_, bound, of_dcn) in _ZOO_VARIANTS.items():
        for model in ZOO:
            yield Target(name, model, name, f"pytorch-{name}", of_dcn if model == "dcn" else bound)
    for model, (batch, bound) in itertools.product(SERVED, _SERVING_BOUNDS.items()):
        ours, theirs = f"predictor-{batch}", f"onnxruntime-{batch}"
        yield Target("serving", model, ours, theirs, 1.1 if model == "dcn" else bound)


TARGETS = list(_targets())
# The least geometric mean of all the ratios of a group; None if it is only reported.
MEANS = dict.fromkeys(_ZOO_VARIANTS) | {"zoo": 2.5, "two-hosts": 0.75, "two-hosts-plain": 0.75}
