"""Checks the model of the change of views with spin, and plants bugs that spin must find."""

import re
import subprocess
from pathlib import Path

import pytest

MODEL = Path(__file__).with_name("views.pml")

pytestmark = pytest.mark.timeout(120)

# All the bounds at once would take too long, so each search goes far in one direction.
BOUNDS = [
    "VIEWS=4 PUSHES=1 ANY_TRAINER",
    "VIEWS=3 PUSHES=2 ANY_TRAINER",
    "VIEWS=2 PUSHES=3 ANY_TRAINER",
    "VIEWS=3 PUSHES=1 CRASHES=1",
    "VIEWS=2 PUSHES=2 CRASHES=1",
]
LARGE_BOUNDS = [
    "VIEWS=4 PUSHES=2 ANY_TRAINER",
    "VIEWS=2 PUSHES=4 ANY_TRAINER",
    "VIEWS=3 PUSHES=2 CRASHES=1",
]

# For each bug: the property that it breaks, and bounds within which the correct model keeps it.
BUGS = {
    "NO_FENCING": ("nothing_is_lost", "VIEWS=1 PUSHES=1 SAFETY_ONLY"),
    "EARLY_REPLY": ("nothing_is_lost", "VIEWS=1 PUSHES=1"),
    "REPEAT_APPLIED": ("nothing_is_applied_twice", "VIEWS=1 PUSHES=1"),
    "NO_ATOMIC_CREATE": ("nothing_is_lost", "VIEWS=1 PUSHES=1 SAFETY_ONLY"),
    "EARLY_BACKUP": ("nothing_is_lost", "VIEWS=2 PUSHES=1"),
    "EARLY_HANDOVER": ("there_is_one_history", "VIEWS=1 PUSHES=2"),
    "ACK_OF_OLD_STREAM": ("nothing_is_lost", "VIEWS=3 PUSHES=1"),
    "REPEAT_NOT_ANSWERED": ("every_push_is_answered", "VIEWS=1 PUSHES=1"),
}

GOALS = {
    "a failover": "VIEWS=1 GOAL=FAILOVER",
    "a backup is remade and promoted": "VIEWS=3 GOAL=16*FAILOVER+4*NEW_BACKUP+FAILOVER",
    "a handover": "VIEWS=1 GOAL=HANDOVER",
}


def search(defines, scratch, flags=("-O0",), options=()):
    """Returns the report of a search, which stops at the first error."""
    spin = ["spin", *(f"-D{define}" for define in defines.split()), "-a", MODEL]
    subprocess.run(spin, cwd=scratch, check=True)
    compiler = ["gcc", *flags, "-w", "-DSAFETY", "-DNOREDUCE", "-DMEMLIM=4096"]
    subprocess.run([*compiler, "-o", "pan", "pan.c"], cwd=scratch, check=True)
    return subprocess.check_output(["./pan", "-n", "-w22", *options], cwd=scratch, text=True)


def assert_proved(report):
    assert "errors: 0\n" in report, report
    # A search that runs out of memory or depth also reports no errors.
    assert not re.search("Search not completed|too small|MEMLIM|out of memory", report), report


@pytest.mark.parametrize("bounds", BOUNDS)
def test_every_run_keeps_the_properties(bounds, tmp_path):
    report = search(bounds, tmp_path, ["-O1"])
    print(report)
    assert_proved(report)


@pytest.mark.large
@pytest.mark.timeout(900)
@pytest.mark.parametrize("bounds", LARGE_BOUNDS)
def test_every_longer_run_keeps_the_properties(bounds, tmp_path):
    report = search(bounds, tmp_path, ["-O2", "-DCOLLAPSE"], ["-w25"])
    print(report)
    assert_proved(report)


@pytest.mark.parametrize("goal", GOALS)
def test_some_run_answers_every_push_after(goal, tmp_path):
    report = search(f"PUSHES=2 {GOALS[goal]}", tmp_path)
    assert "assertion violated the_goal_is_not_reached " in report, report


@pytest.mark.parametrize("bug", BUGS)
def test_spin_finds_the_bug(bug, tmp_path):
    broken, bounds = BUGS[bug]
    report = search(f"BUG_{bug} {bounds}", tmp_path)
    assert f"assertion violated {broken} " in report, report
