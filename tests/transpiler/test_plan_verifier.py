"""The plan verifier finds each way in which the texts of a sound plan are broken here."""

import re

import pytest

import cleave
from cleave import nn, optim


@pytest.fixture(scope="module")
def source():
    with cleave.Program() as program:
        rows = nn.lookup(cleave.table("emb", 4), cleave.input("ids", [None], "int64"))
        w, b = cleave.parameter("w", [4, 2], init=0), cleave.parameter("b", [2])
        frozen = cleave.parameter("frozen", [2], trainable=False)
        optim.Adagrad(0.1).minimize(nn.mean(rows @ w + b + frozen))
    return program


def roles(source, **options):
    options = {"min_block_size": 4, "placement": "round_robin"} | options
    plan = cleave.transpile(source, trainers=2, pservers=2, **options)
    return [plan.trainer_program(t) for t in (0, 1)], [plan.pserver_program(p) for p in (0, 1)]


def edited(program, pattern, replacement):
    text, count = re.subn(pattern, replacement, str(program), flags=re.MULTILINE)
    assert count > 0
    return cleave.Program.parse(text)


TRAINER_BREAKS = [
    ('"b@GRAD.trainer_1"', '"c"', "sends 'c' to pserver 0, but that has no such input"),
    ('"b@GRAD.trainer_1"', '"b"', "sends 'b' to pserver 0, but that has no such input"),
    ('"b@GRAD.trainer_1"', '"w@GRAD.block0.trainer_0"', "float32[2] here and float32[2, 2] there"),
    ('"b@GRAD.trainer_1"', '"b@GRAD.trainer_0"', "'b@GRAD.trainer_0' must come from trainer 0 and"),
    ("^  send.*pserver = 1}\n", "", "pserver 1: '@WEIGHT.trainer_1' must come from trainer 1"),
    ("^  send.*pserver = 1}\n", r"\g<0>\g<0>", "it is sent twice"),
    ('"step", pserver = 1', '"step", pserver = 2', "there is no such pserver"),
    ('"step"', '"measure"', "that has no phase 'measure'"),
    ("true, pserver = 1", "true, pserver = 0", "'frozen' from pserver 0, but that neither holds"),
    (r"recv\(\) {pserver = 1", "recv() {frozen = true, pserver = 1", "frozen, but it changes"),
    ('1, table = "emb"', '1, table = "other"', "that has no block which reads the table"),
    ('1, table = "emb"', '0, table = "emb"', "it never asks pserver 1 for its rows of 'emb'"),
    ("trainer = 1", "trainer = 0", "trainer 1: this is another role's program"),
]


@pytest.mark.parametrize(("pattern", "replacement", "complaint"), TRAINER_BREAKS)
def test_a_broken_trainer_is_found(source, pattern, replacement, complaint):
    trainers, pservers = roles(source)
    cleave.verify_plan(source, trainers, pservers)
    trainers[1] = edited(trainers[1], pattern, replacement)
    with pytest.raises(cleave.Error, match=re.escape(complaint)):
        cleave.verify_plan(source, trainers, pservers)


CONSTANT = '{init = "constant", init_args = [0.0]}'
PSERVER_BREAKS = [
    ("first_row = 2", "first_row = 1", "row 1 of 'w' has two owners"),
    ("first_row = 2", "first_row = 3", "row 2 of 'w' has no owner"),
    (r"\[2, 2\]", "[3, 2]", "the slices of 'w' have 5 rows, not 4"),
    (r"\[2, 2\]", "[2, 3]", "'w.block1' on pserver 1 is float32[2, 3], which is no slice of"),
    ("^parameter frozen.*\n", "", "no pserver holds 'frozen'"),
    ("^parameter frozen", f"parameter b: float32[2] {CONSTANT}\n\\g<0>", "'b' has two owners"),
    ("^parameter frozen", f"parameter c: float32[2] {CONSTANT}\n\\g<0>", "no part of the source"),
    (r"\[\?, 4\]", "[?, 5]", "pserver 1 must hold 'emb' as table float32[?, 4]"),
    ("^  emb, .*adagrad.*\n", "", "pserver 1: 0 blocks update 'emb', not 1"),
    (r"(?s)(^  w.block1, .*?\n).*", r"\g<0>\nblock again:\n\1", "2 blocks update 'w.block1'"),
    ("^  @STEP = .*\n", "", "0 blocks update '@STEP', not 1"),
    ('"w@GRAD.block1:2", ', "", "grad_to_block must lead from one gradient to the block"),
    ('"w@GRAD.block1:2"', '"w@GRAD.block1:9"', "'w@GRAD.block1:9' names no block"),
    (r"(emb@GRAD.trainer_0.\w+), (emb@GRAD.trainer_1.\w+)", r"\2, \1", "come from trainer 0"),
    (r"@SHARES, (emb.*0.\w+), .*", r"\1)", "'emb@GRAD' merges 1 parts, but there are 2 trainers"),
    ("^input emb@IDS", "input extra: float32[]\n\\g<0>", "0 of the 2 trainers send 'extra'"),
    ("^  listen_and_serve.*\n", "", "the block 'serve' must be one listen_and_serve"),
]


@pytest.mark.parametrize(("pattern", "replacement", "complaint"), PSERVER_BREAKS)
def test_a_broken_pserver_is_found(source, pattern, replacement, complaint):
    trainers, pservers = roles(source)
    pservers[1] = edited(pservers[1], pattern, replacement)
    with pytest.raises(cleave.Error, match=re.escape(complaint)):
        cleave.verify_plan(source, trainers, pservers)


def test_a_slot_must_be_beside_its_slice(source):
    trainers, pservers = roles(source)
    for p, (old, new) in enumerate([(0, 2), (2, 0)]):
        pservers[p] = edited(pservers[p], f"^(state w.*first_row = ){old}", rf"\g<1>{new}")
    with pytest.raises(cleave.Error, match=r"the slot 'w\.sum' is not where the slices"):
        cleave.verify_plan(source, trainers, pservers)


def test_the_roles_must_be_those_of_one_plan(source):
    trainers, pservers = roles(source)
    with pytest.raises(cleave.Error, match="pserver 0: it is of another plan"):
        cleave.verify_plan(source, trainers, roles(source, mode="async")[1])
    with pytest.raises(cleave.Error, match="its plan has 2 pservers, not 1"):
        cleave.verify_plan(source, trainers, pservers[:1])


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_plan_too_large_to_be_verified_at_once_passes_on_request(source, mode):
    assert cleave.transpile(source, 33, 9, mode, min_block_size=2).verify() is None
