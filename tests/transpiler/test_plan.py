"""What a plan says without being run: names, slices, placement and passes."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cleave
from cleave import nn, optim


def model():
    with cleave.Program(seed=7) as program:
        rows = nn.flatten(
            nn.lookup(cleave.table("emb", 8), cleave.input("ids", [None, 4], "int64"))
        )
        hidden = nn.tanh(nn.linear(rows, 1024, name="fc"))
        optim.Adam(0.1).minimize(nn.mean(nn.linear(hidden, 1, name="out"), name="loss"))
    return program


def with_parameters(*shapes):
    with cleave.Program() as program:
        terms = [nn.sum(cleave.parameter(f"w{i}", shape)) for i, shape in enumerate(shapes)]
        optim.SGD(1).minimize(sum(terms[1:], terms[0]))
    return program


def ops_of(program, kind):
    return [op for block in program.blocks for op in block.ops if op.type == kind]


def owners(plan):
    """Each pserver's parameters, by name."""
    return [
        {var.name: var for var in plan.pserver_program(p).vars if var.role == "parameter"}
        for p in range(plan.pservers)
    ]


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("trainers", [1, 2])
def test_origin_5_the_two_sides_have_their_own_lists_of_table_gradients(mode, trainers):
    plan = cleave.transpile(model(), trainers=trainers, pservers=3, mode=mode)
    for t in range(trainers):
        stem = f"emb@GRAD.trainer_{t}" if mode == "sync" else "emb@GRAD"
        names = plan.trainer_side_table_grad_list("emb", t)
        assert names == [f"{stem}.pserver_{p}" for p in range(3)]
        for p, send in enumerate(ops_of(plan.trainer_program(t), "send")):
            assert set(send.attrs["names"]) & set(names) == {names[p]}
            assert plan.pserver_program(send.attrs["pserver"])[names[p]].role == "input"
    for p in range(3):
        names = plan.pserver_side_table_grad_list("emb", p)
        merges = ops_of(plan.pserver_program(p), "merge")
        if mode == "async":
            assert names == merges == []
        else:
            assert names == [f"emb@GRAD.trainer_{t}.pserver_{p}" for t in range(trainers)]
            assert [op.inputs[-trainers:] for op in merges if op.outputs == ["emb@GRAD"]] == [names]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_origin_5_the_order_of_asking_changes_nothing(mode):
    first, second = (cleave.transpile(model(), trainers=2, pservers=2, mode=mode) for _ in "12")
    pserver, trainer = first.pserver_program(1), first.trainer_program(1)
    assert (second.trainer_program(1), second.pserver_program(1)) == (trainer, pserver)


def test_match_2_every_process_makes_the_same_plan_and_leaves_the_program_alone():
    script = (
        "import cleave, test_plan\n"
        "for placement in ('balanced', 'round_robin', 'hash'):\n"
        "    print(test_plan.whole_text(test_plan.model(), placement))"
    )

    def text_with_hash_seed(seed):
        path = os.pathsep.join(sys.path)
        env = os.environ | {"PYTHONHASHSEED": str(seed), "PYTHONPATH": path}
        return subprocess.check_output([sys.executable, "-c", script], env=env, text=True)

    program = model()
    before = str(program)
    here = [
        "".join(whole_text(program, name) + "\n" for name in ("balanced", "round_robin", "hash"))
        for _ in range(2)
    ]
    with ThreadPoolExecutor(2) as pool:
        assert len({*here, *pool.map(text_with_hash_seed, range(5))}) == 1
    assert str(program) == before


def whole_text(program, placement):
    plan = cleave.transpile(program, trainers=2, pservers=3, placement=placement)
    roles = [plan.trainer_program(t) for t in range(2)]
    roles += [plan.pserver_program(p) for p in range(3)]
    return "".join(map(str, roles)) + plan.explain() + plan.dot()


def test_a_plan_keeps_the_program_as_it_was_then():
    program = model()
    plan = cleave.transpile(program, pservers=2)
    before = plan.pserver_program(0)
    with program:
        cleave.table("later", 3)
    assert plan.pserver_program(0) == before


def test_the_fingerprint_depends_on_the_program_and_every_option():
    changes = [
        {},
        {"trainers": 2},
        {"pservers": 2},
        {"mode": "async"},
        {"mode": "async", "max_lead": 2},
        {"placement": "hash"},
        {"min_block_size": 9000},
    ]
    plans = [cleave.transpile(model(), **change) for change in changes]
    plans.append(cleave.transpile(with_parameters([3])))
    assert len({plan.fingerprint for plan in plans}) == len(plans)


@pytest.mark.parametrize(
    ("shape", "min_block_size", "elements"),
    [
        ([3, 5], 8192, [15]),
        ([3, 5], 1024, [15]),
        ([1024], 8192, [1024]),
        ([1024], 1024, [1024]),
        ([28, 784], 8192, [10976] * 2),
        ([28, 784], 1024, [2352] * 9 + [784]),
        ([8, 1020], 8192, [8160]),
        ([8, 1020], 1024, [2040] * 4),
        ([800, 10], 8192, [8000]),
        ([800, 10], 1024, [1150] * 6 + [1100]),
        ([6, 33, 33, 33], 8192, [35937] * 6),
    ],
)
def test_a_parameter_is_sliced_as_fluid_slices_it(shape, min_block_size, elements):
    plan = cleave.transpile(with_parameters(shape), pservers=10, min_block_size=min_block_size)
    held = {name: var for pserver in owners(plan) for name, var in pserver.items()}
    names = [f"w0.block{i}" for i in range(len(elements))] if len(elements) > 1 else ["w0"]
    assert held.keys() == set(names)
    assert [np.prod(held[name].shape) for name in names] == elements


def test_balanced_placement_evens_out_bytes_where_round_robin_takes_turns():
    program = with_parameters([8000], [10], [7000], [10], [1000], [10])

    def loads(placement):
        plan = cleave.transpile(program, pservers=2, placement=placement)
        return [sum(var.shape[0] for var in held.values()) for held in owners(plan)]

    assert loads("round_robin") == [16000, 30]
    assert loads("balanced") == [8020, 8010]


def test_placement_by_hash_depends_only_on_the_name():
    few, many = (
        owners(cleave.transpile(with_parameters(*shapes), pservers=3, placement="hash"))
        for shapes in ([[2]] * 10, [[5]] * 30)
    )
    assert all(few[p].keys() <= many[p].keys() for p in range(3))
    assert all(many)


def test_every_role_is_a_program_that_prints_and_parses():
    plan = cleave.transpile(model(), trainers=2, pservers=2)
    for program in (plan.trainer_program(1), plan.pserver_program(1)):
        assert cleave.Program.parse(str(program)) == program


def test_dump_sees_the_program_after_each_pass():
    seen = {}
    plan = cleave.transpile(model(), trainers=2, pservers=2, dump=seen.__setitem__)
    assert "= lookup(" in seen["trainer 0: drop_updates"]
    assert "= lookup(" not in seen["trainer 0: prefetch_rows"]
    assert seen["trainer 0: defer_reports"] == str(plan.trainer_program(0))
    assert seen["pserver 0: listen_and_serve"] == str(plan.pserver_program(0))


def test_an_exception_in_dump_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        cleave.transpile(model(), dump=lambda name, text: 1 / 0)


def test_a_large_plan_makes_any_role_on_request():
    plan = cleave.transpile(model(), trainers=1024, pservers=256)
    assert len(ops_of(plan.trainer_program(1023), "send")) == 256
    assert len(ops_of(plan.pserver_program(255), "merge")[-1].inputs) == 1 + 1024


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda p: cleave.transpile(p, trainers=0), "trainers must be from 1"),
        (lambda p: cleave.transpile(p, pservers=10**6), "pservers must be from 1 to 4096"),
        (lambda p: cleave.transpile(p, pservers="a:1"), "pservers: int"),
        (lambda p: cleave.transpile(p, mode="geo"), "mode must be one of sync, async, not 'geo'"),
        (lambda p: cleave.transpile(p, placement="x"), "balanced, round_robin, hash"),
        (lambda p: cleave.transpile(p, min_block_size=0), "min_block_size must be 1 or more"),
        (lambda p: cleave.transpile(p, max_lead=2), "max_lead needs async mode"),
        (lambda p: cleave.transpile(p, mode="async", max_lead=0), "max_lead must be 1 or more"),
        (lambda p: cleave.transpile(p, 2).trainer_program(2), "from 0 to 1, not 2"),
        (lambda p: cleave.transpile(p).pserver_program(-1), "from 0 to 0, not -1"),
        (lambda p: cleave.transpile(p).trainer_side_table_grad_list("loss", 0), "no table 'loss'"),
        (lambda p: cleave.transpile(cleave.transpile(p).trainer_program(0)), "already transpiled"),
    ],
)
def test_a_wrong_call_is_refused(mistake, complaint):
    with pytest.raises(cleave.Error, match=complaint):
        mistake(model())
