"""What `cmake --install` gives, used from outside the checkout."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cleave
from support import one_script
from support.command import Command
from support.jobs import free_addresses

ROOT = Path(__file__).resolve().parents[2]


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", ROOT / "build/release", "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved here")


@pytest.fixture
def pserver(prefix):
    return lambda *arguments: Command(*arguments, program=[prefix / "bin/cleave-pserver"])


def test_the_package_keeps_to_its_own_names(prefix):
    assert {path.name for path in prefix.iterdir()} <= {"bin", "include", "lib", "lib64"}
    assert [path.name for path in (prefix / "include").iterdir()] == ["cleave"]
    texts = [path.read_text() for path in (*prefix.rglob("*.h"), *prefix.rglob("*.cmake"))]
    assert not [text for text in texts if str(ROOT) in text]
    included = {name for text in texts for name in re.findall(r'#include [<"](\w+)/', text)}
    assert included == {"cleave", "fmt"}


def test_the_loose_headers_of_the_engine_are_installed_and_no_inner_part(prefix):
    headers = prefix / "include/cleave"
    loose = {path.name for path in (ROOT / "engine").iterdir() if path.is_file()}
    assert loose - {path.name for path in (headers / "engine").iterdir()} == {"CMakeLists.txt"}
    inner = ["rpc", "operators", "engine/job", "engine/train", "transpiler/analysis"]
    inner += ["framework/tables", "framework/checkpoints", "transpiler/pass.h"]
    assert [name for name in inner if (headers / name).exists()] == []


@pytest.mark.parametrize(
    ("uses", "include", "complaint"),
    [
        ("", "low/low.h", None),
        ("", "high/high.h", "is of a part that low does not use"),
        ("USES high", "high/high.h", "low cannot use high, which is not declared before it"),
    ],
)
def test_the_build_forbids_a_cycle_between_parts(tmp_path, uses, include, complaint):
    for part, included in (("low", include), ("high", "low/low.h")):
        (tmp_path / part).mkdir()
        (tmp_path / part / f"{part}.h").touch()
        (tmp_path / part / f"{part}.cc").write_text(f'#include "{included}"\n')
    (tmp_path / "CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.25)\nproject(Parts CXX)\n"
        f'include("{ROOT}/cmake/part.cmake")\n'
        f"cleave_part(low low {uses})\ncleave_part(high high USES low)\n"
    )
    command = "cmake -B build -G Ninja && cmake --build build"
    done = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode == 0) == (complaint is None)
    assert (complaint or "") in " ".join((done.stdout + done.stderr).split())


@pytest.mark.timeout(300)
def test_the_example_project_trains_and_serves_as_python_does(prefix, tmp_path):
    example, build, data = ROOT / "examples/embed", tmp_path / "build", tmp_path / "data"
    run("cmake", "-S", example, "-B", build, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", build)
    run(sys.executable, example / "save_model.py", data)
    served = np.float32(run(build / "embed", data).split())

    schema = cleave.Schema.from_json((data / "schema.json").read_text())
    (feed,) = schema.dataset(data / "test.tsv", batch_size=1000)
    with cleave.Trainer(cleave.Program.load(data / "model.cleave"), replicas=2) as trainer:
        untrained = trainer.predict(feed, "prediction")["prediction"].ravel()
        trainer.load(data / "checkpoint")
        assert (trainer.steps, trainer.samples) == (20, 5000)
        trained = trainer.predict(feed, "prediction")["prediction"].ravel()
    np.testing.assert_allclose(served, trained, rtol=0, atol=1e-6)
    assert np.abs(trained - untrained).mean() > 0.05


def test_the_pserver_needs_no_python_and_serves_python_trainers(prefix, pserver, tmp_path):
    assert "python" not in run("ldd", prefix / "bin/cleave-pserver")
    (rendezvous,) = free_addresses(1)
    job = ["--rendezvous", rendezvous, "--pservers", 2, "--storage", tmp_path]
    with pserver(*job, "--index", 1) as second, pserver(*job, "--memory-limit", "1G") as first:
        env = os.environ | {"CLEAVE_RENDEZVOUS": rendezvous}
        subprocess.run(one_script.command(tmp_path), env=env, check=True)
        assert first.finish().stdout == f"{rendezvous}\n"
        second.finish()
    one_script.assert_equals_local(tmp_path, trainers=1, pservers=2)


def test_the_pserver_ends_on_sigterm(pserver):
    with pserver() as server:
        address = server.running_until(lambda: server.stdout).strip()
        assert "awaits its first trainer" in cleave.status(address)
        server.process.send_signal(signal.SIGTERM)
        assert server.finish(status=1, seconds=5).stderr == "cleave-pserver: interrupted\n"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--index", 1], 2, "below --pservers"),
        (["--index", 1, "--pservers", 2], 2, "--rendezvous is required"),
        (["--memory-limit", "much"], 2, "--memory-limit"),
        (["--listen", "7001"], 2, "an address is host:port"),
    ],
)
def test_the_pserver_refuses_a_wrong_call(pserver, arguments, status, message):
    with pserver(*arguments) as server:
        assert message in server.finish(status).stderr


def test_a_build_names_every_package_that_is_missing(tmp_path):
    hidden = [f"-DCMAKE_FIND_ROOT_PATH={tmp_path}", "-DCMAKE_DISABLE_FIND_PACKAGE_Protobuf=ON"]
    hidden += [
        f"-DCMAKE_FIND_ROOT_PATH_MODE_{kind}=ONLY" for kind in ("LIBRARY", "INCLUDE", "PACKAGE")
    ]
    done = subprocess.run(
        ["cmake", "-S", ROOT, "-B", tmp_path, "-G", "Ninja", *hidden],
        capture_output=True,
        text=True,
    )
    assert done.returncode != 0
    listed = (ROOT / "scripts/debian/build.txt").read_text().split()
    libraries = {name for name in listed if name.endswith("-dev")} - {"python3-dev"}
    assert set(done.stderr.partition("apt-get install")[2].splitlines()[0].split()) == libraries
