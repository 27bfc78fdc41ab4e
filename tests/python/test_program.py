import pickle
import re
import threading

import numpy as np
import pytest

import cleave
from cleave import init, nn


def declarations():
    with cleave.Program(seed=7) as program:
        cleave.input("ids", [None, None], np.int64)
        cleave.parameter("größe 1", [2, 2], init=np.array([[0.1, -2], [3e-20, 4]]))
        cleave.table("emb", dim=4, num_rows=10, padding_id=-1, trainable=False)
    return program


def test_a_program_survives_every_form(tmp_path):
    program = declarations()
    for name in ["model.cleave", "model.txt"]:
        program.save(tmp_path / name)
        assert cleave.Program.load(tmp_path / name) == program
    assert (tmp_path / "model.txt").read_text() == str(program)
    assert cleave.Program.parse(str(program)) == program
    assert pickle.loads(pickle.dumps(program)) == program


def test_a_copy_grows_on_its_own():
    program = declarations()
    with program.copy() as copy:
        cleave.input("more", [None])
    assert "more" in copy
    assert program == declarations() != copy


def test_variables_describe_themselves():
    ids, weight, table = declarations().vars
    assert (ids.kind, ids.role, ids.dtype, ids.shape) == ("ragged", "input", "int64", (None, None))
    assert (weight.name, weight.shape, weight.trainable) == ("größe 1", (2, 2), True)
    assert (table.kind, table.shape, table.trainable) == ("table", (10, 4), False)


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda: cleave.input("emb", [None]), "emb"),
        (lambda: cleave.input("x", [-1, 3]), "None stands for the batch"),
        (lambda: cleave.input("x", [3, None]), "axis 1"),
        (lambda: cleave.input("x", [None], "float64"), "float32 or int64, got float64"),
        (lambda: cleave.input("x", [None], "text"), "float32 or int64, got 'text'"),
        (lambda: cleave.input("x", 3), "input: expected"),
        (lambda: cleave.input("x@GRAD", [None]), "reserved"),
        (lambda: cleave.input("a\nb", [None]), "control character"),
        (lambda: cleave.input("", [None]), "empty"),
        (lambda: cleave.input("x", [1] * 9), "at most 8 axes"),
        (lambda: cleave.parameter("w", [None, 3]), "known length"),
        (lambda: cleave.parameter("w", [2**21, 2**21]), "elements"),
        (lambda: cleave.parameter("w", [3], init=[1, 2]), "shape [3], got [2]"),
        (lambda: cleave.parameter("w", [3], init=float("nan")), "finite"),
        (lambda: cleave.parameter("w", [3], init="ones"), "init of 'w'"),
        (lambda: cleave.parameter("w", [3], init=init.he_normal()), "two or more axes"),
        (lambda: cleave.parameter("w", [3], rate_multiplier=-1), "rate_multiplier"),
        (lambda: cleave.table("t", dim=0), "dim must be at least 1"),
        (lambda: cleave.table("t", dim=2**21), "width"),
        (lambda: cleave.table("t", dim=2, num_rows=0), "num_rows must be at least 1"),
        (lambda: cleave.table("t", dim=2, init=np.ones((3, 2))), "Trainer.write"),
        (lambda: init.normal(0, -1), "deviation cannot be negative"),
    ],
)
def test_a_mistake_raises_at_its_line_and_changes_nothing(mistake, complaint):
    with declarations() as program, pytest.raises(cleave.Error, match=re.escape(complaint)):
        mistake()
    assert program == declarations()


def test_each_thread_and_each_with_has_its_own_program():
    errors = []

    def declare():
        try:
            cleave.input("stray", [None])
        except cleave.Error as error:
            errors.append(str(error))

    with cleave.Program() as outer:
        with cleave.Program() as inner:
            cleave.input("a", [None])
        thread = threading.Thread(target=declare)
        thread.start()
        thread.join()
        cleave.input("b", [None])
    assert [[var.name for var in program.vars] for program in (inner, outer)] == [["a"], ["b"]]
    assert errors == ["this belongs inside `with cleave.Program():`"]


def test_a_clone_comes_without_its_optimizer():
    with cleave.Program():
        weight = cleave.parameter("w", [], init=3)
        cleave.optim.SGD(0.1).minimize(weight)
    clone = cleave.Program().clone_variable(weight, "v")
    assert (clone.name, clone.attrs) == ("v", {"init": "constant", "init_args": [3]})


@pytest.mark.parametrize(
    ("initializer", "kind", "arguments"),
    [
        (None, "uniform", [-0.2, 0.2]),
        (init.xavier_normal(gain=3), "normal", [0, 3 * (2 / 150) ** 0.5]),
        (init.he_normal(), "normal", [0, 0.02**0.5]),
        (init.he_uniform(), "uniform", [-(0.06**0.5), 0.06**0.5]),
    ],
)
def test_initializers_scale_with_the_fans(initializer, kind, arguments):
    with cleave.Program():
        attrs = cleave.parameter("w", [100, 50], init=initializer).attrs
    assert attrs["init"] == kind
    assert attrs["init_args"] == pytest.approx(arguments)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x, ids: x * (ids != 0),
        lambda x, ids: x * (1 - (ids == np.int64(3))),
        lambda x, ids: x * (x == 0.5),
        lambda x, ids: (ids == ids + 1) * x,
    ],
)
def test_pythons_equality_is_not_taken_for_a_mask(mistake):
    with cleave.Program():
        x, ids = cleave.input("x", [None]), cleave.input("ids", [None], "int64")
        with pytest.raises(cleave.Error, match=r"nn\.equal"):
            mistake(x, ids)
        assert {x: 1, ids: 2}[x] == 1
        assert x in [None, "x", ids, x]


@pytest.mark.parametrize(
    ("old", "new", "at", "complaint"),
    [
        ("= tanh(", "= tan(", "tan(", "there is no op 'tan'"),
        ("(x, w)", "(x, v)", "matmul(", "no variable 'v'"),
        ("w: float32[3, 2]", "w: float32[4, 2]", "matmul(", "the inner lengths differ"),
        ('"constant"', '"random"', "w: ", "variable 'w'"),
        ("= increment(", "= decrement(", "decrement(", "there is no op 'decrement'"),
    ],
)
def test_text_that_the_verifier_refuses_gives_line_and_column(old, new, at, complaint, tmp_path):
    with cleave.Program() as program:
        y = cleave.input("x", [None, 3]) @ cleave.parameter("w", [3, 2], init=0)
        cleave.optim.SGD(0.1).minimize(nn.mean(nn.tanh(y)))
    text = "# A comment.\n\n" + str(program).replace(old, new, 1)
    before = text[: text.index(at)].split("\n")
    expected = f"line {len(before)}, column {len(before[-1]) + 1}: .*{complaint}"
    with pytest.raises(cleave.Error, match=f"^{expected}"):
        cleave.Program.parse(text)
    (tmp_path / "model.txt").write_text(text)
    with pytest.raises(cleave.Error, match=f"model.txt: {expected}"):
        cleave.Program.load(tmp_path / "model.txt")


@pytest.mark.parametrize(
    ("name", "block"), [("w@GRAD", "backward"), ("learning_rate@NOW", "update")]
)
def test_the_forward_pass_cannot_read_what_comes_after_it(name, block):
    with cleave.Program() as program:
        loss = nn.square(cleave.parameter("w", []))
        cleave.optim.SGD(0.1, schedule=cleave.optim.warmup(2)).minimize(loss)
        before = program.copy()
        with pytest.raises(cleave.Error, match=f"'{name}' belongs to the {block} block"):
            nn.square(program[name])
    assert program == before
