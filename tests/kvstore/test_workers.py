"""Several workers on one store."""

import signal
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cleave
from cleave import optim
from support.command import wait_until
from support.jobs import ProcessJob, ThreadJob

SHAPE = (3001, 9)


def gradient(rank, step):
    return np.random.default_rng([rank, step]).normal(size=SHAPE).astype(np.float32)


def on_workers(work, kind="dist_sync", **sizes):
    def run(cluster):
        with cleave.KVStore(kind, cluster=cluster) as kv:
            return work(kv)

    return ThreadJob(**sizes).run(run)


def test_sync_pushes_of_any_form_are_summed_once_with_the_same_bits_on_any_pservers():
    ids = np.arange(0, SHAPE[0], 7)

    def form(rank, step):
        return ["whole", "rows", "nothing"][(rank * step) % 3]

    def work(kv):
        assert kv.num_workers == 3
        kv.init("w", gradient(kv.rank, 99))
        kv.set_optimizer(optim.Adagrad(0.1))
        for step in range(40):  # more than can wait in line
            own = gradient(kv.rank, step)
            match form(kv.rank + 1, step):
                case "whole":
                    kv.push("w", own)
                case "rows":
                    kv.push("w", own[ids], row_ids=ids)
                case "nothing":
                    kv.sit_out("w")
        return kv.pull("w"), kv.read_slot("w", "sum")

    weight, squares = gradient(0, 99).astype(float), 0
    masks = {"whole": 1, "rows": np.isin(np.arange(SHAPE[0]), ids)[:, None], "nothing": 0}
    for step in range(40):
        total = sum(gradient(r, step).astype(float) * masks[form(r + 1, step)] for r in range(3))
        squares += total**2
        weight -= 0.1 * total / (np.sqrt(squares) + 1e-10)
    results = [each for count in (1, 4) for each in on_workers(work, trainers=3, pservers=count)]
    assert_allclose(results[0], [weight, squares], rtol=1e-5, atol=1e-4)
    for result in results:
        assert_array_equal(result, results[0])


def test_sync_workers_can_push_keys_in_different_orders_and_on_both_sides_of_a_barrier():
    def work(kv):
        kv.init(["a", "b", "c"], [0, 0, 0])
        for key in ["a", "a", "b", "c"] if kv.rank == 0 else ["b", "a", "a"]:
            kv.push(key, kv.rank + 1)
        kv.barrier()
        if kv.rank == 1:
            kv.push("c", 10)
        return kv.pull(["a", "b", "c"])

    assert on_workers(work) == [[3, 3, 11]] * 2


def test_a_worker_that_closes_has_its_last_pushes_applied_and_holds_nobody_up():
    def work(kv):
        kv.init("w", 0)
        kv.set_optimizer(optim.SGD(1))
        if kv.rank == 0:
            return kv.push("w", 100)
        time.sleep(0.2)
        return [float(kv.pushpull("w", np.ones((), np.float32))) for _ in range(3)]

    assert on_workers(work)[1] == [-101, -102, -103]


def test_async_pushes_are_each_applied_once_and_all_by_the_barrier():
    def work(kv):
        kv.init("w", np.zeros(SHAPE, np.float32))
        with pytest.raises(cleave.Error, match="set_optimizer first"):  # match-4
            kv.push("w", np.ones(SHAPE, np.float32))
        kv.set_optimizer(optim.SGD(1))
        for step in range(1, 1 + 30 * (kv.rank + 1)):
            kv.push("w", np.ones(SHAPE, np.float32))
            assert kv.pull_rows("w", [0, 3000]).max() <= -step
        kv.barrier()
        return set(kv.pull("w").flat)

    assert on_workers(work, "dist_async", trainers=3) == [{-180}] * 3


@pytest.mark.parametrize("kind", ["dist_sync", "dist_async"])
def test_match_4_one_workers_mistakes_do_not_reach_the_other(kind):
    def work(kv):
        kv.init("w", [0, 0])
        kv.set_optimizer(optim.SGD(1))
        mistakes = [
            lambda: kv.pull("unknown"),
            lambda: kv.push("w", np.ones(3, np.float32)),
            lambda: kv.push("w", np.ones(2, np.int64)),
            lambda: kv.push("w", [1], row_ids=[2]),
        ]
        for mistake in mistakes if kv.rank == 1 else []:
            with pytest.raises(cleave.Error):
                mistake()
        kv.push("w", [1, 2])
        kv.barrier()
        return kv.pull("w").tolist()

    assert on_workers(work, kind) == [[-2, -4]] * 2


def test_joint_calls_that_differ_are_an_error_on_all_and_the_store_goes_on():
    def work(kv):
        with pytest.raises(cleave.Error, match=r"0 is in init\('w', float32\[1\].*1 .*\[2\]"):
            kv.init("w", np.zeros(kv.rank + 1, np.float32))
        kv.init("w", 5)
        with pytest.raises(cleave.Error, match="1 is in set_optimizer"):
            kv.set_optimizer(optim.SGD(kv.rank + 1))
        kv.push("w", 1)
        return kv.pull("w")

    assert on_workers(work) == [2, 2]


def fill(kv):
    kv.init(["w", "small", "one"], [gradient(0, 0), [1, 2], 3])
    kv.init_table("emb", 9, optim.Adagrad(0.1))
    kv.set_optimizer(optim.Adam(0.1, schedule=optim.warmup(5)))


def advance(kv, steps):
    for step in steps:
        kv.push(["w", "one"], [gradient(kv.rank, step), step])
        kv.push("emb", gradient(kv.rank, step)[:50], row_ids=np.arange(50) * (step + 1) << 40)


def state(kv):
    ids = np.arange(400) << 40
    slots = [kv.read_slot("w", "exp_avg_sq"), kv.read_slot("emb", "sum", ids)]
    return [*kv.pull(["w", "small", "one"]), kv.pull_rows("emb", ids), *slots]


def test_a_save_resumes_bit_for_bit_on_other_pservers_and_is_an_ordinary_checkpoint(tmp_path):
    def first(kv):
        fill(kv)
        advance(kv, range(3))
        if kv.rank == 1:
            kv.push("small", [1, 1])  # which worker 0 sits out
        kv.save(tmp_path)
        saved = state(kv)
        advance(kv, range(3, 7))
        return saved, state(kv)

    def second(kv):
        fill(kv)
        kv.load(tmp_path)
        advance(kv, range(3, 7))
        return state(kv)

    saved, final = on_workers(first, pservers=3)[0]
    for resumed, expected in zip(on_workers(second, pservers=2)[1], final, strict=True):
        assert_array_equal(resumed, expected)
    assert_allclose(saved[1], [0.98, 1.98], rtol=1e-6)
    checkpoint = cleave.Checkpoint(tmp_path)
    assert_array_equal(checkpoint.read("w"), saved[0])
    assert_array_equal(checkpoint.read("emb", np.arange(400) << 40), saved[3])
    with cleave.KVStore() as kv:
        kv.init("w", gradient(0, 0))
        with pytest.raises(cleave.Error, match="init the same keys"):
            kv.load(tmp_path)
        assert_array_equal(kv.pull("w"), gradient(0, 0))


def test_a_store_and_a_trainer_share_the_pservers():
    def work(cluster):
        with cleave.Program() as program:
            w = cleave.parameter("w", [1], init=0.0)
            optim.SGD(1).minimize(cleave.nn.sum(w * cleave.input("x", [None, 1])))
        with (
            cleave.Trainer(program, cluster=cluster) as trainer,
            cleave.KVStore("dist_sync", cluster=cluster) as kv,
        ):
            kv.init("w", [7])
            trainer.step({"x": [[1]]})
            return trainer.read("w").tolist(), kv.pull("w").tolist()

    assert ThreadJob().run(work) == [([-2], [7])] * 2


def push_unless_last():
    with cleave.KVStore("dist_sync") as kv:
        kv.init("weights", 0)
        if kv.rank == kv.num_workers - 1:
            time.sleep(60)
        kv.pushpull("weights", np.ones((), np.float32))


def test_a_missing_push_is_reported_and_a_dead_worker_is_named(tmp_path):
    with ProcessJob(tmp_path, CLEAVE_STALL_SECONDS=0.5, CLEAVE_DEAD_SECONDS=2) as job:
        job.all_pservers()
        waiter, sleeper = (job.trainer(rank, push_unless_last) for rank in range(2))
        wait_until(lambda: "weights@GRAD.trainer_1 from trainer 1" in waiter.stderr)
        assert "in pull('weights')" in waiter.stderr
        sleeper.signal(signal.SIGKILL)
        assert "trainer 1" in waiter.fails().splitlines()[-1]


_OPEN = []


def push_and_exit():
    kv = cleave.KVStore("dist_sync")
    kv.init("w", 0)
    time.sleep(kv.rank)
    kv.push("w", 10**kv.rank)
    _OPEN.append(kv)
    last_word = kv.broadcast_async(kv.rank + 5)
    return kv.pull("w") + last_word.wait() if kv.rank == 1 else None


def test_the_calls_of_a_process_that_exits_at_once_still_count(tmp_path):
    with ProcessJob(tmp_path) as job:
        pservers = job.all_pservers()
        workers = [job.trainer(rank, push_and_exit) for rank in range(2)]
        assert [each.succeeds() for each in workers + pservers] == [None, 16, None, None]
