"""Training on a GPU equals the local run on the CPU, weight by weight and slot by slot."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cleave
from cleave import nn, optim
from support.clicks import (
    SLICED,
    assert_equals_local,
    batches,
    click_model,
    joined,
    state_of,
    train_and_read,
)
from support.exactness import LocalRun, assert_identical, read_state
from support.gpus import why_no_gpu
from support.jobs import ThreadJob
from support.random_programs import RandomModel

GROUP = 20


@pytest.mark.parametrize("first", range(0, 200, GROUP))
def test_a_random_program_equals_its_run_on_the_cpu(gpu, first):
    for seed in range(first, first + GROUP):
        model = RandomModel(seed)
        program, expected = model.program, LocalRun(model.program, model.feeds)
        try:
            executor = cleave.Executor(device=gpu)
            for feed in model.feeds:
                executor.run(program, feed)
            read = lambda name, e=executor, p=program, **ids: e.read(p, name, **ids)  # noqa: E731
            expected.assert_equals(read_state(program, read, expected.ids))

            states = []
            for pservers in (1, 3):
                options = {"replicas": model.trainers, "pservers": pservers, "min_block_size": 4}
                with cleave.Trainer(program, device=gpu, **options) as trainer:
                    trainer.train(model.feeds)
                    states.append(expected.read(trainer))
            expected.assert_equals(states[0])
            assert_identical(*states)
        except Exception as error:
            error.add_note(f"RandomModel({seed}):\n{program}")
            raise


def test_two_trainers_over_grpc(gpu):
    program, data = click_model(), [batches(rank, 12) for rank in range(2)]
    states = ThreadJob().run(train_and_read(program, data, device=gpu))
    assert_equals_local(states[0], program, joined(*data))


def test_overlap_and_evaluation_give_what_they_give_on_the_cpu(gpu):
    program, feeds, results = click_model(), batches(0, 12, size=40), []
    for device in ("cpu", gpu):
        with cleave.Trainer(program, "async", device=device, overlap=True, **SLICED) as trainer:
            trainer.train(feeds, on_event=lambda event: None)
            results.append(state_of(program, trainer.read) | trainer.evaluate(feeds))
    for name, value in results[0].items():
        np.testing.assert_allclose(results[1][name], value, rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("padding_id", [None, 7])
def test_a_large_batch_has_its_ids_in_order_and_each_ones_whole_gradient(gpu, padding_id):
    random = np.random.default_rng(0)
    keys = np.array([-1, 0, 7, 2**63 - 1, -(2**63), *random.integers(-(2**63), 2**63, 900)])
    ids = keys[np.minimum(random.zipf(1.3, (3000, 2)) - 1, len(keys) - 1)]
    slopes = random.integers(-3, 4, (3000, 2, 5)).astype(np.float32)
    with cleave.Program() as program:
        table = cleave.table("t", 5, padding_id=padding_id)
        rows = nn.lookup(table, cleave.input("ids", [None, 2], "int64"))
        optim.SGD(1).minimize(nn.sum(rows * cleave.input("slopes", [None, 2, 5])))

    feed = {"ids": ids, "slopes": slopes}
    gradient = cleave.Executor(device=gpu).run(program, feed, "t@GRAD")["t@GRAD"]

    distinct = [key for key in dict.fromkeys(ids.ravel().tolist()) if key != padding_id]
    assert gradient.ids.tolist() == distinct
    np.testing.assert_array_equal(gradient.rows, [slopes[ids == key].sum(0) for key in distinct])


def test_the_number_of_pservers_changes_no_bit_of_a_common_ids_sum(gpu):
    random = np.random.default_rng(0)
    ids = random.zipf(1.2, (20_000, 3)) % 3000
    slopes = random.normal(size=(20_000, 3, 5)).astype(np.float32)
    with cleave.Program() as program:
        table = cleave.table("t", 5, init=0.0, padding_id=2)
        rows = nn.lookup(table, cleave.input("ids", [None, 3], "int64"))
        optim.SGD(1).minimize(nn.sum(rows * cleave.input("slopes", [None, 3, 5])))
    tables = []
    for pservers in (1, 2, 7):
        with cleave.Trainer(program, device=gpu, pservers=pservers) as trainer:
            trainer.step({"ids": ids, "slopes": slopes})
            tables.append(trainer.read("t", ids=np.arange(3000)))

    expected = np.zeros((3000, 5))
    np.subtract.at(expected, ids[ids != 2], slopes[ids != 2])
    np.testing.assert_allclose(tables[0], expected, atol=2e-3)
    assert tables[0].tobytes() == tables[1].tobytes() == tables[2].tobytes()


@pytest.mark.parametrize("bad", [0, 15, 16, 39])
def test_a_bad_gradient_is_found_among_many_parameters(gpu, bad):
    with cleave.Program() as program:
        weights = [cleave.parameter(f"w{i}", [3], init=float(i != bad)) for i in range(40)]
        optim.SGD(1).minimize(nn.sum(nn.concat([nn.sqrt(w) for w in weights], axis=0)))
    with cleave.Trainer(program, device=gpu) as trainer, pytest.raises(cleave.NotFinite):
        trainer.step({})


@pytest.mark.parametrize("axis", [None, 0, 1, 2, [0, 2]])
def test_long_sums(gpu, axis):
    x = np.random.default_rng(0).integers(-9, 9, (1100, 35, 3)).astype(np.float32)
    with cleave.Program() as program:
        nn.sum(cleave.input("x", [None, 35, 3]), axis=axis, name="y")

    y = cleave.Executor(device=gpu).run(program, {"x": x}, "y")["y"]

    np.testing.assert_array_equal(y, x.sum(tuple(axis) if isinstance(axis, list) else axis))


def test_dropout_draws_what_the_cpu_draws(gpu):
    with cleave.Program(seed=5) as program:
        nn.dropout(cleave.input("x", [None, 50]), 0.5, name="y")
    feed = {"x": np.ones((20, 50))}
    on_cpu, on_gpu = (cleave.Executor(device=d).run(program, feed, "y")["y"] for d in ("cpu", gpu))
    np.testing.assert_array_equal(on_gpu, on_cpu)


@pytest.mark.parametrize(
    ("precision", "error"), [("float32", 1e-5), ("tf32", 3e-3), ("bfloat16", 3e-2)]
)
def test_each_precision_is_as_close_as_its_bits_allow(gpu, precision, error):
    a, b = np.random.default_rng(0).uniform(1, 2, (2, 128, 128)).astype(np.float32)
    with cleave.Program() as program:
        nn.matmul(cleave.input("a", [None, 128]), cleave.parameter("b", [128, 128], b), name="y")

    y = cleave.Executor(device=gpu, precision=precision).run(program, {"a": a}, "y")["y"]

    assert error / 3000 < np.abs(y / (a.astype(float) @ b) - 1).max() < error


@pytest.mark.parametrize("spoil", ["nan", "id"])
def test_a_bad_batch_gets_the_cpus_words_and_changes_nothing(gpu, spoil):
    with cleave.Program() as program:
        rows = nn.lookup(cleave.table("t", 2, num_rows=5), cleave.input("ids", [None], "int64"))
        optim.SGD(1).minimize(nn.sum(nn.linear(rows * nn.log(cleave.input("x", [None, 1])), 1)))
    good = {"ids": [1, 2], "x": [[2], [3]]}
    bad = good | {"nan": {"x": [[2], [-3]]}, "id": {"ids": [1, 5]}}[spoil]
    outcomes = []
    for device in ("cpu", gpu):
        with cleave.Trainer(program, device=device) as trainer:
            with pytest.raises(cleave.Error) as caught:
                trainer.step(bad)
            trainer.step(good)
            outcomes.append((str(caught.value), trainer.read("t", ids=range(5))))
    assert outcomes[1][0] == outcomes[0][0]
    np.testing.assert_allclose(outcomes[1][1], outcomes[0][1], rtol=1e-5)


def test_running_out_of_memory_names_the_op_in_every_process(gpu):
    size, job = 2**20, ThreadJob()
    with cleave.Program() as program:
        products = cleave.input("x", [None, 1]) * cleave.parameter("w", [size])
        optim.SGD(1).minimize(nn.sum(products))
    complaint = rf"multiply\(x, w\): out of GPU memory: could not allocate {4 * size**2} bytes"

    def work(cluster):
        trainer = cleave.Trainer(program, cluster=cluster, device=gpu)
        with pytest.raises(cleave.Error, match=complaint):
            trainer.train([{"x": np.ones((size if cluster.rank == 0 else 1, 1))}])

    for trainer in [job.start(work, rank) for rank in range(2)]:
        trainer.result(60)


def test_the_command_trains_on_a_gpu(gpu, tmp_path):
    cleave.write_click_logs(tmp_path / "logs.tsv", rows=1500)
    command = [sys.executable, "-m", "cleave", "train", "--data", tmp_path / "logs.tsv", "--json"]
    command += ["--test-fraction", "0.2", "--trainers", "2", "--pservers", "1", "--device"]
    on_cpu, on_gpu = (json.loads(subprocess.check_output([*command, d])) for d in ("cpu", gpu))
    assert on_gpu["test_auc"] == pytest.approx(on_cpu["test_auc"], abs=2e-3)


def test_trainers_exit_cleanly_while_their_links_still_hold_gradients(gpu):
    script = """if True:
        import cleave
        from support.clicks import batches, click_model
        with cleave.Trainer(click_model(), device="cuda") as trainer:
            trainer.train(batches(trainer.rank, 3, size=4000))"""
    launch = [sys.executable, "-m", "cleave", "launch", "--trainers", "4", "--pservers", "1", "--"]
    subprocess.run(
        [*launch, sys.executable, "-c", script], cwd=Path(__file__).parents[1], check=True
    )


def test_without_a_gpu_one_sentence_says_so():
    if not why_no_gpu():
        pytest.skip("this machine has a GPU")
    with pytest.raises(cleave.Error, match=r"^device 'cuda' needs [^\n]*$"):
        cleave.Trainer(click_model(), device="cuda")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"device": "cuda:"}, "device must be 'cpu', 'cuda' or such as 'cuda:1', not 'cuda:'"),
        ({"device": "cuda:-1"}, "device must be"),
        ({"device": "cuda", "precision": "half"}, "precision must be 'float32', 'tf32' or"),
        ({"precision": "tf32"}, "precision 'tf32' needs a GPU"),
    ],
)
def test_a_wrong_option_is_explained(options, complaint):
    with pytest.raises(cleave.Error, match=complaint):
        cleave.Trainer(click_model(), **options)
