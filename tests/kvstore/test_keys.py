"""One worker's calls, against NumPy and hand calculations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cleave
from cleave import optim
from support.jobs import ThreadJob, in_thread


def floats(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


class Foreign:
    """An array of some other library, which offers nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__


@pytest.fixture(params=["local", "three pservers"])
def kv(request):
    if request.param == "local":
        with cleave.KVStore("local") as store:
            yield store
        return
    job = ThreadJob(trainers=1, pservers=3)
    with cleave.KVStore("dist_sync", cluster=job.cluster(0)) as store:
        yield store
    cleave.disconnect(job.cluster(0))
    job.wait()


@pytest.mark.parametrize("shape", [(), (1,), (4, 2), (40_000,), (3001, 9), (700, 6, 7)])
def test_without_an_optimizer_the_summed_push_replaces_the_value(kv, shape):
    first, a, b = (floats(*shape, seed=seed) for seed in range(3))
    kv.init("w", first)
    assert_array_equal(kv.pull("w"), first, strict=True)
    kv.push("w", [a, b])
    assert_array_equal(kv.pull("w"), a + b, strict=True)


@pytest.mark.parametrize("shape", [(9,), (40_000,), (3001, 9), (700, 6, 7)])
def test_rows_are_summed_by_id_and_no_other_row_or_slot_changes(kv, shape):
    weight, velocity = floats(*shape), np.zeros(shape, np.float32)
    kv.init("w", weight)
    kv.set_optimizer(optim.Momentum(0.1, momentum=0.5, weight_decay=0.01))
    random = np.random.default_rng(1)
    for step in range(6):
        ids = np.repeat(random.integers(shape[0], size=4), 2)
        rows = floats(len(ids), *shape[1:], seed=step)
        gradient = np.zeros(shape, np.float32)
        np.add.at(gradient, ids, rows)
        whole = step == 2
        kv.push("w", gradient) if whole else kv.push("w", rows, row_ids=ids)
        at = slice(None) if whole else np.unique(ids)
        velocity[at] = 0.5 * velocity[at] + gradient[at] + 0.01 * weight[at]
        weight[at] -= 0.1 * velocity[at]
        assert_allclose(kv.pull_rows("w", ids), weight[ids], atol=1e-6)
    assert_allclose(kv.pull("w"), weight, atol=1e-6)
    assert_allclose(kv.read_slot("w", "momentum_buffer"), velocity, atol=1e-6)


def test_each_key_counts_its_own_steps_and_has_its_own_rate(kv):
    kv.set_optimizer(optim.SGD(1, schedule=optim.piecewise([2], [0.5])))
    kv.init(["a", "b"], [0, 0])
    for _ in range(3):
        kv.push("a", 1)
    kv.sit_out("b")
    kv.sit_out("b")
    kv.set_rate("b", 10)
    kv.push("b", 1)
    assert kv.pull(["a", "b"]) == [-2.5, -10]


def test_a_second_optimizer_keeps_the_values_and_starts_its_slots_afresh(kv):
    kv.init(3, np.zeros(30_000, np.float32))
    for rate in (1, 2):
        kv.set_optimizer(optim.Adagrad(rate))
        kv.push(3, np.full(30_000, 3, np.float32))
    assert set(kv.pull("3")) == {-3}
    assert set(kv.read_slot(3, "sum")) == {9}


def test_lists_of_keys_values_and_outs(kv):
    kv.init([5, "x"], [floats(2, 3), floats(4)])
    a, b, c = floats(2, 3, seed=1), floats(2, 3, seed=2), floats(4, seed=3)
    kv.push([5, "x"], [[a, b], c])
    outs = [[np.empty_like(a), np.empty_like(a, order="F")], np.empty_like(c)]
    kv.pull([5, "x"], out=outs)
    for out, expected in zip([*outs[0], outs[1]], [a + b, a + b, c], strict=True):
        assert_array_equal(out, expected)
    first, second = kv.row_sparse_pull([5, "x"], row_ids=np.array([1]))
    assert_array_equal(first, (a + b) * [[0], [1]])
    assert_array_equal(second, c * [0, 1, 0, 0])
    kv.row_sparse_pull(5, out=outs[0], row_ids=[np.array([0]), np.array([], int)])
    assert_array_equal(outs[0], [(a + b) * [[1], [0]], a * 0])


def test_pushpull_writes_to_out_or_else_to_the_value(kv):
    kv.init("w", [1, 2])
    kv.set_optimizer(optim.SGD(1))
    gradient, out = np.ones(2, np.float32), np.empty(2, np.float32)
    assert kv.pushpull("w", gradient, out=out) is out
    assert (out.tolist(), gradient.tolist()) == ([0, 1], [1, 1])
    kv.pushpull("w", gradient)
    assert gradient.tolist() == [-1, 0]


@pytest.mark.parametrize("kind", ["local", "device", "dist_sync", "dist_async"])
def test_origin_4_a_row_sparse_pull_into_the_array_that_was_just_pushed(kind):
    with cleave.KVStore(kind) as kv:
        stored = floats(4, 2)
        kv.init("w", stored)
        kv.set_optimizer(optim.SGD(0.5))
        for step in range(100):
            array = floats(4, 2, seed=step)
            stored -= 0.5 * array
            kv.push("w", array)
            kv.row_sparse_pull("w", row_ids=[1, 3], out=array)
            assert_array_equal(array, kv.row_sparse_pull("w", row_ids=[1, 3]))
            assert_array_equal(array, stored * [[0], [1], [0], [1]])
        assert_array_equal(kv.pull("w"), stored)


def test_arguments_are_read_at_once_and_out_is_written_only_by_wait(kv):
    array, ids = np.ones((4, 2), np.float32), np.array([1])
    kv.init("w", array)
    array[:] = 2
    before = kv.pull_async("w")
    pushed = kv.push_async("w", array)
    array[:] = 7
    after = kv.row_sparse_pull_async("w", out=array, row_ids=ids)
    ids[:] = 3
    assert pushed.wait() is None
    kv.barrier()
    assert (array == 7).all()
    assert after.wait() is array
    assert array[:, 0].tolist() == [0, 2, 0, 0]
    array[:] = 9
    assert (after.wait() == 9).all()
    assert (before.wait() == 1).all()
    kv.pull("w")[:] = 5
    assert (kv.pull("w") == 2).all()


def test_ids_that_share_memory_with_out(kv):
    value = floats(4, 2)
    kv.init("w", value)
    out = np.zeros((4, 2), np.float32)
    ids = out.view(np.int64)[:2, 0]
    ids[:] = 3, 1
    kv.row_sparse_pull("w", out=out, row_ids=ids)
    assert_array_equal(out, value * [[0], [1], [0], [1]])


def test_any_dlpack_array_of_any_layout(kv):
    value = floats(6, 4)
    frozen = value.copy()
    frozen.flags.writeable = False
    kv.init("w", Foreign(frozen))
    kv.push("w", Foreign(value[::3, ::-1].copy()), row_ids=Foreign(np.array([0, 3], np.int32)))
    value[::3] = value[::3, ::-1].copy()
    memory = np.zeros((4, 12), np.float32)
    kv.pull("w", out=Foreign(memory.T[::2]))
    assert_array_equal(memory.T[::2], value)
    assert not memory.T[1::2].any()


def test_a_table_takes_any_id_and_equals_a_programs_table(kv):
    ids = np.array([-(2**63), 2**63 - 1, 0, 5, 5, 7])
    with cleave.Program(seed=3) as program:
        table = cleave.table("emb", dim=4, padding_id=7)
        rows = cleave.nn.lookup(table, cleave.input("ids", [None], "int64"))
        optim.Adam(0.1).minimize(cleave.nn.sum(rows * cleave.input("gradient", [None, 4])))
    kv.init_table("emb", 4, optim.Adam(0.1), padding_id=7, seed=3)
    kv.set_optimizer(optim.SGD(100))
    assert not kv.pull_rows("emb", ids, inference=True).any()
    with cleave.Trainer(program) as trainer:
        for step in range(3):
            trainer.step({"ids": ids[step:], "gradient": floats(6 - step, 4, seed=step)})
            kv.push("emb", floats(6 - step, 4, seed=step), row_ids=ids[step:])
        wanted = np.append(ids, [8, 9]).reshape(2, 4)
        assert_array_equal(kv.pull_rows("emb", wanted), trainer.read("emb", ids=wanted))
        assert_array_equal(kv.read_slot("emb", "exp_avg", ids), trainer.read("emb.exp_avg", ids))
    assert kv.row_count("emb") == 4
    kv.write_rows("emb", np.ones((2, 4), np.float32), [9, 7])
    assert kv.pull_rows("emb", [9, 7]).tolist() == [[1] * 4, [0] * 4]


def test_threads_share_a_store(kv):
    kv.init(["shared", *range(4)], [np.zeros(20_000, np.float32)] * 5)
    kv.set_optimizer(optim.SGD(1))

    def work(key):
        for step in range(1, 51):
            kv.push(["shared", key], [np.ones(20_000, np.float32)] * 2)
            assert set(kv.pull(key)) == {-step}
            assert kv.allreduce(step, name=f"thread {key}") == step

    for thread in [in_thread(work, key) for key in range(4)]:
        thread.result(60)
    assert set(kv.pull("shared")) == {-200}


GOOD = np.ones((4, 2), np.float32)
READ_ONLY = np.broadcast_to(np.float32(0), (4, 2))
MISTAKES = {
    "no key 'v'.*the keys are 'emb', 'w'": lambda kv: kv.pull("v"),
    "no key 'u'": lambda kv: kv.push(["w", "u"], [GOOD, GOOD]),
    r"shape \[2, 4\] to 'w': its shape is \[4, 2\]": lambda kv: kv.push("w", GOOD.T),
    r"shape \[2\] to 'w'": lambda kv: kv.push("w", [GOOD, GOOD[0]]),
    "float32, not float64": lambda kv: kv.push("w", GOOD.astype(float)),
    "float32, not int32": lambda kv: kv.push("w", GOOD.astype(np.int32)),
    "array of numbers": lambda kv: kv.push("w", "text"),
    "NaN or infinity": lambda kv: kv.push("w", GOOD * np.nan),
    "'w' holds NaN": lambda kv: kv.push(["w", "w"], [GOOD, GOOD * np.inf]),
    "id 4 is outside .w., which has 4 rows": lambda kv: kv.push("w", GOOD, row_ids=[0, 1, 2, 4]),
    "id -1 is outside": lambda kv: kv.row_sparse_pull("w", row_ids=[-1]),
    "id 9 .* has 4 rows": lambda kv: kv.push(["w", "w"], [GOOD, GOOD[:1]], row_ids=[None, [9]]),
    r"a row for each id makes \[1, 2\]": lambda kv: kv.push("w", GOOD, row_ids=[0]),
    "must be integers": lambda kv: kv.pull_rows("w", [0.5]),
    r"must be float32\[4, 2\], not float64": lambda kv: kv.pull("w", out=np.ones((4, 2))),
    "read-only": lambda kv: kv.pushpull("w", GOOD, out=READ_ONLY),
    "must be an array, not a list": lambda kv: kv.pull("w", out=[0]),
    "initialized before": lambda kv: kv.init("w", GOOD * 2),
    "'w' has been initialized": lambda kv: kv.init(["new", "w"], [GOOD, GOOD]),
    "no key 'x'": lambda kv: kv.set_rate(["w", "x"], 5),
    "both a key and an optimizer's slot": lambda kv: kv.init("w.sum", GOOD),
    "a str or an int": lambda kv: kv.pull(1.5),
    "2 keys need value": lambda kv: kv.push(["w", "w"], [GOOD]),
    "is a table": lambda kv: kv.pull("emb"),
    "no whole shape": lambda kv: kv.row_sparse_pull("emb", row_ids=[1]),
    "clip_norm": lambda kv: kv.set_optimizer(optim.SGD(1, clip_norm=1)),
    "expected.*Optimizer": lambda kv: kv.set_optimizer("sgd"),
    "no slot 'exp_avg'": lambda kv: kv.read_slot("w", "exp_avg"),
    "0 or more": lambda kv: kv.set_rate("w", -1),
    "no checkpoint": lambda kv: kv.load("nowhere"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_match_4_a_mistake_changes_nothing_and_the_store_goes_on(kv, message):
    kv.init("w", GOOD)
    kv.init_table("emb", 2)
    kv.set_optimizer(optim.Adagrad(1))
    with pytest.raises(cleave.Error, match=message):
        MISTAKES[message](kv)
    assert_array_equal(kv.pull("w"), GOOD)
    assert "new" not in kv
    kv.push("w", GOOD)
    assert_array_equal(kv.pull("w"), GOOD * 0)


def test_a_closed_store_and_an_unknown_kind_are_errors():
    with cleave.KVStore() as kv:
        kv.init("w", 1)
        pulled = kv.pull_async("w")
    assert pulled.wait() == 1
    with pytest.raises(cleave.Error, match="closed"):
        kv.pull("w")
    with pytest.raises(cleave.Error, match="dist_async, not 'nccl'"):
        cleave.KVStore("nccl")
