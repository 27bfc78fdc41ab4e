"""Holds the transpiler to the texts in this folder. Running this file rewrites them.

A case's folder has program.txt and a plan for each mode: the options, then each role's program.
Of a later trainer, only the lines that differ from trainer 0's are kept.
For some cases, optimized.txt has what trainer 0 of the first plan runs if the loss is fetched.
tests/engine/golden_test.cc holds the C++ interface to the same files.
"""

import difflib
import shutil
from pathlib import Path

import pytest
from golden_cases import CASES

import cleave

FOLDER = Path(__file__).parent
OPTIMIZED = {"factored_layer", "narrow_rows", "three_tables", "ids_from_a_parameter", "metrics"}


def options_line(options):
    return " ".join(f"{name}={value}" for name, value in options.items()) + "\n"


def plan_text(program, options):
    plan = cleave.transpile(program, **options)
    parts = [options_line(options)]
    first = str(plan.trainer_program(0))
    parts.append(f"==== trainer 0\n{first}")
    for t in range(1, options["trainers"]):
        lines = zip(str(plan.trainer_program(t)).splitlines(), first.splitlines(), strict=True)
        own = "".join(f"{line}\n" for line, usual in lines if line != usual)
        parts.append(f"==== trainer {t}, where it differs\n{own}")
    parts += [f"==== pserver {p}\n{plan.pserver_program(p)}" for p in range(options["pservers"])]
    return "\n".join(parts)


def files_of(name):
    build, plans = CASES[name]
    program = build()
    files = {f"{options['mode']}.txt": plan_text(program, options) for options in plans}
    if name in OPTIMIZED:
        optimized = cleave.transpile(program, **plans[0]).optimized_program(0, "loss")
        files["optimized.txt"] = options_line(plans[0]) + str(optimized)
    return {"program.txt": str(program)} | files


def kept_folders():
    return {path.parent for path in FOLDER.glob("*/program.txt")}


@pytest.mark.parametrize("name", CASES)
def test_the_transpiler_gives_the_kept_text(name):
    files = files_of(name)
    assert {path.name for path in (FOLDER / name).iterdir()} == files.keys()
    for file, text in files.items():
        kept = (FOLDER / name / file).read_text()
        lines = difflib.unified_diff(
            kept.splitlines(True), text.splitlines(True), f"{name}/{file}", "now"
        )
        if text != kept:
            advice = "If that is meant, run: python tests/golden/test_golden.py"
            pytest.fail("".join(lines) + advice, pytrace=False)


def test_every_kept_folder_has_a_case():
    assert {folder.name for folder in kept_folders()} == CASES.keys()


def rewrite():
    cases = {name: files_of(name) for name in CASES}
    for folder in kept_folders():
        shutil.rmtree(folder)
    for name, files in cases.items():
        (FOLDER / name).mkdir()
        for file, text in files.items():
            (FOLDER / name / file).write_text(text)


if __name__ == "__main__":
    rewrite()
