"""What cannot be distributed exactly is refused when transpiling, with the op and the reason."""

import re

import pytest

import cleave
from cleave import nn, optim


def mixing(*, trained=True, **options):
    """Centres each sample's scores with the others, whose number no trainer knows beforehand."""
    with cleave.Program(**options) as program:
        y = cleave.input("x", [None, 4]) * cleave.parameter("w", [4])
        scores = nn.matmul(y, y, transpose_b=True)
        mixed = nn.mean(nn.square(scores - nn.sum(scores, axis=0)))
        optim.SGD(0.1).minimize(mixed if trained else nn.mean(y))
    return program


def test_mixing_that_cannot_be_joined_is_refused_with_the_option_that_allows_it():
    with pytest.raises(
        cleave.Error, match=r'= subtract\(.*mixes the samples.*batch_scope="trainer"'
    ):
        cleave.transpile(mixing(), trainers=2)


def test_such_mixing_is_accepted_where_it_changes_no_step():
    plans = [
        cleave.transpile(mixing(), trainers=1, pservers=2),
        cleave.transpile(mixing(), trainers=2, mode="async"),
        cleave.transpile(mixing(batch_scope="trainer"), trainers=2),
        cleave.transpile(mixing(trained=False), trainers=2),
    ]
    for plan in plans:
        assert "subtract" in str(plan.trainer_program(0))


def plain_text():
    with cleave.Program() as program:
        rows = nn.lookup(cleave.table("emb", 4), cleave.input("ids", [None], "int64"))
        a, b = cleave.parameter("a", [4]), cleave.parameter("b", [4])
        cleave.parameter("frozen", [4], trainable=False)
        optim.Adagrad(0.1).minimize(nn.mean(rows * a + b, name="loss"))
    return str(program)


def with_op(block, line):
    """The plain program, with one more op at the end of a block."""
    text = plain_text() + "\nblock end:"
    text = re.sub(rf"(block {block}:\n.*?\n)(\nblock)", rf"\1  {line}\n\2", text, flags=re.DOTALL)
    return cleave.Program.parse(text.removesuffix("block end:"))


@pytest.mark.parametrize(
    ("block", "line", "reason"),
    [
        ("forward", "check_finite(loss)", "the forward block can have no effects"),
        ("forward", "@STEP = increment(@STEP)", "it changes '@STEP', which only an update may do"),
        ("forward", "c: float32[4] = tanh(a.sum)", "'a.sum' is an optimizer's"),
        ("backward", "c: float32[4] = tanh(a@GRAD)", "the backward block must be the one that"),
        ("update", "c: float32[] = tanh(loss)", "a pserver, which does not have 'loss'"),
        ("update", "c: float32[4] = sum(a, b)", "'a' and 'b' may be on different pservers"),
        ("update", "c: float32[4] = softmax(a@GRAD)", "depends on other rows"),
        ("update", "c: int64[21] = sum_squares(a)", "it can only sum gradients as they come"),
        ("update", "frozen = sgd(frozen, a@GRAD, learning_rate)", "'frozen' has no gradient"),
    ],
)
def test_an_op_in_the_wrong_place_is_refused(block, line, reason):
    program = with_op(block, line)
    call = line.rpartition(" = ")[2]
    with pytest.raises(cleave.Error, match=f"{re.escape(call)}: .*{re.escape(reason)}"):
        cleave.transpile(program, trainers=2, pservers=2)


def test_a_gradient_that_was_edited_is_refused():
    program = cleave.Program.parse(plain_text().replace("value = 1.0", "value = 2.0"))
    with pytest.raises(cleave.Error, match=r"= fill\(\): the backward block must be the one"):
        cleave.transpile(program)


def test_an_unknown_block_is_refused():
    with pytest.raises(cleave.Error, match="forward, backward and update, not 'more'"):
        cleave.transpile(cleave.Program.parse(plain_text() + "\nblock more:\n"))


@pytest.mark.parametrize("trainers", [2, 1000])
@pytest.mark.parametrize("name", ["w.block1", "w.block1.sum"])
def test_a_name_that_a_slice_needs_is_refused(name, trainers):
    with cleave.Program() as program:
        cleave.table(name, 1)
        optim.Adagrad(0.1).minimize(nn.sum(cleave.parameter("w", [20000])))
    with pytest.raises(cleave.Error, match=f"the name '{name}' is (already )?taken"):
        cleave.transpile(program, trainers=trainers, pservers=2)


@pytest.mark.parametrize("use", [nn.square, nn.sum, nn.identity, lambda table: table * 2])
def test_table_7_an_op_on_a_whole_table_is_refused(use):
    with cleave.Program() as program, pytest.raises(cleave.Error, match="lookup"):
        use(cleave.table("emb", 16, num_rows=10**9))
        cleave.transpile(program)
