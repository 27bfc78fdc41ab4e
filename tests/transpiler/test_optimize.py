"""The optimized program that a plan prints is the one that a trainer runs."""

import json

import numpy as np
import pytest

import cleave
from cleave import nn, optim
from support.command import Command
from support.jobs import free_addresses, in_thread

IDS = np.arange(12).reshape(6, 2) % 5
SLOTS = ("", ".momentum_buffer")


def model():
    with cleave.Program(seed=2) as program:
        rows = nn.lookup(cleave.table("emb", 8), cleave.input("ids", [None, 2], "int64"))
        hidden = nn.relu(nn.linear(nn.flatten(rows), 16, name="fc1"), name="hidden")
        optim.Momentum(0.1).minimize(nn.mean(nn.square(nn.linear(hidden, 1) - 1), name="loss"))
    return program


def types_in(program):
    return [op.type for block in program.blocks for op in block.ops]


def run(choose_program, fetch=("loss",)):
    """Three steps on two pservers. Gives the last fetch, and the bytes of weights and slots."""
    plan = cleave.transpile(model(), pservers=2)
    cluster = cleave.Cluster(pservers=free_addresses(2), timeout_seconds=30)
    serving = [in_thread(cleave.Executor(cluster).run, plan.pserver_program(p)) for p in range(2)]
    program = choose_program(plan)
    try:
        with cleave.Executor(cluster) as executor:
            fetched = [executor.run(program, {"ids": IDS}, fetch) for _ in range(3)][-1]
            state = [executor.read(program, "fc1.weight" + slot) for slot in SLOTS]
            state += [executor.read(program, "emb" + slot, range(5)) for slot in SLOTS]
            return fetched, [value.tobytes() for value in state]
    finally:
        for pserver in serving:
            pserver.exception(30)


def printed(plan, edit=str):
    return cleave.Program.parse(edit(str(plan.optimized_program(0, ["loss"]))))


def test_the_printed_program_gives_the_bits_of_a_trainer():
    fetched, state = run(printed)
    assert (fetched, state) == run(lambda plan: plan.trainer_program(0))
    with cleave.Trainer(model()) as trainer:
        losses = [trainer.step({"ids": IDS}, "loss")["loss"] for _ in range(3)]
        assert trainer.read("fc1.weight").tobytes() == state[0]
    assert fetched["loss"] == losses[2] < losses[0]


def test_a_step_runs_just_the_blocks_that_the_program_lists():
    without_push = run(lambda plan: printed(plan, lambda text: text.replace(', "push"]', "]")))
    with cleave.Trainer(model()) as untrained:
        assert without_push[1][0] == untrained.read("fc1.weight").tobytes() != run(printed)[1][0]


def test_the_ops_depend_on_the_device_and_on_what_is_fetched():
    plan = cleave.transpile(model(), pservers=2)
    assert {"gather_linear", "gather_matmul_grad"} <= set(types_in(plan.optimized_program(0)))
    assert "relu" not in types_in(plan.optimized_program(0, "hidden"))
    assert "relu" in types_in(plan.optimized_program(0, "fc1"))
    assert "linear" in types_in(plan.optimized_program(0, device="cuda"))
    assert "gather_linear" not in types_in(plan.optimized_program(0, device="cuda"))
    assert "report" not in plan.optimized_program(0).attrs["runs_in_step"]
    assert "report" in plan.optimized_program(0, "loss").attrs["runs_in_step"]


def test_a_trainer_hashes_ids_only_to_find_the_distinct_ones():
    program = cleave.transpile(model(), pservers=3).optimized_program(0)
    ops = [op for block in program.blocks for op in block.ops]
    (owners,) = [op.outputs[-1] for op in ops if op.type == "deduplicate"]
    routers = [op for op in ops if op.type in ("split_ids", "merge_ids")]
    assert [owners in op.inputs for op in routers] == [True] * 3


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda plan: plan.optimized_program(0, "nothing"), "cannot fetch 'nothing'"),
        (lambda plan: plan.optimized_program(0, device="tpu"), "cpu or cuda, not 'tpu'"),
        (lambda plan: run(lambda p: p.optimized_program(0, "loss", "cuda")), "for cuda, not cpu"),
        (lambda plan: run(lambda p: p.optimized_program(0)), "cannot fetch 'loss'"),
    ],
)
def test_a_mistake_is_named(mistake, complaint):
    with pytest.raises(cleave.Error, match=complaint):
        mistake(cleave.transpile(model()))


def test_the_command_prints_the_program_before_and_after(tmp_path):
    model().save(tmp_path / "model.cleave")

    def sections(*options):
        with Command("transpile", tmp_path / "model.cleave", "--json", *options) as command:
            programs = json.loads(command.finish().stdout)["programs"]
        return {program["name"]: program["text"] for program in programs}

    plan = cleave.transpile(model())
    assert sections()["trainer 0"] == str(plan.trainer_program(0))
    after = sections("--optimized", "--fetch", "loss")
    assert after["trainer 0"] == str(plan.optimized_program(0, "loss"))
    passes = sections("--dump-passes")
    assert "gather_matmul(" not in passes["after trainer 0: defer_reports"]
    assert "gather_matmul(" in passes["after trainer 0: factor"]
    assert "gather_linear(" in passes["after trainer 0: fuse"]


@pytest.mark.parametrize(
    "options", [("--device", "cuda"), ("--fetch", "loss"), ("--explain", "--optimized")]
)
def test_the_command_ignores_no_option(tmp_path, options):
    model().save(tmp_path / "model.cleave")
    with Command("transpile", *options, tmp_path / "model.cleave") as command:
        assert "--optimized" in command.finish(2).stderr.splitlines()[-1]
