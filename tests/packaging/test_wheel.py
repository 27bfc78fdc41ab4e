"""Installs Cleave as users do, and runs the main job outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import cleave

ROOT = Path(__file__).resolve().parents[2]
# What every Linux system has, and a wheel may count on.
SYSTEM = r"(ld-linux.*|lib(c|m|dl|rt|z|util|pthread|gcc_s|stdc\+\+))\.so"


def run(*command, cwd=None, **variables):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=cwd, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(python, folder, what):
    run(python, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "--no-compile", what)
    return next(folder.glob("lib/*/site-packages/cleave"))


def run_the_main_job(folder):
    def command(*arguments):
        return run(folder / "bin/cleave", *arguments, cwd=folder)

    cleave.write_click_logs(folder / "logs.tsv", rows=30_000)
    job = ["--trainers", 2, "--pservers", 2, "--test-fraction", 0.1, "--out", "run", "--json"]
    assert json.loads(command("train", "--data", "logs.tsv", *job))["test_auc"] > 0.65
    assert len(command("predict", "run", "--data", "logs.tsv").split()) == 30_000
    assert command("export", "run", "model.onnx") == "model.onnx\n"


def test_importing_loads_no_other_package():
    listing = "import sys; print(*{name.partition('.')[0] for name in sys.modules})"
    before, after = (
        set(run(sys.executable, "-c", first + listing).split()) for first in ("", "import cleave;")
    )
    assert after - before - sys.stdlib_module_names == {"cleave"}


@pytest.mark.large
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("version", ["3.11", "3.12", "3.13"])
def test_the_wheel_carries_all_that_it_needs(version, tmp_path):
    python = shutil.which(f"python{version}")
    if not python or subprocess.run([python, "-V"], capture_output=True).returncode:
        pytest.skip(f"needs python{version} on PATH")
    run(ROOT / "scripts/wheel", tmp_path / "dist", PYTHON=python)
    (wheel,) = (tmp_path / "dist").glob("cleave-*-manylinux*.whl")
    package = install(python, tmp_path / "env", wheel)

    assert "class Predictor" in (package / "_core.pyi").read_text()
    assert (package / "py.typed").exists()
    assert list(package.parent.glob("cleave-*.dist-info/licenses/third-party/libssl*"))
    for path in re.findall(r"=> (\S+)", run("ldd", next(package.glob("_core.*.so")))):
        assert path.startswith(str(package)) or re.match(SYSTEM, Path(path).name), path
    run_the_main_job(tmp_path / "env")


@pytest.mark.large
@pytest.mark.timeout(1800)
def test_pip_installs_from_the_repository(tmp_path):
    install(sys.executable, tmp_path, f"git+file://{ROOT}")
    run_the_main_job(tmp_path)
