"""The licences that a wheel gets, for a small one laid out as auditwheel leaves it."""

import email
import importlib.util
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "scripts/add-licences"
INFO = "cleave-1.dist-info"

pytestmark = pytest.mark.skipif(
    not (shutil.which("dpkg-query") and importlib.util.find_spec("nanobind")),
    reason="wheels are built on Debian, with nanobind",
)


def add_licences(folder, *files):
    contents = dict.fromkeys(files, "") | {
        f"{INFO}/METADATA": "Metadata-Version: 2.4\nName: cleave\nVersion: 1\n\nAbout it.\n",
        f"{INFO}/WHEEL": "Wheel-Version: 1.0\nTag: cp311-cp311-linux_x86_64\n",
    }
    for name, text in contents.items():
        (path := folder / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    subprocess.run([sys.executable, "-m", "wheel", "pack", "tree"], cwd=folder, check=True)
    (wheel,) = folder.glob("*.whl")
    return wheel, subprocess.run([sys.executable, SCRIPT, wheel], capture_output=True, text=True)


def test_each_library_inside_has_its_licence(tmp_path, monkeypatch):
    if nvcc := shutil.which("nvcc"):  # as a distribution may install it
        (tmp_path / "nvcc").write_text(f'#!/bin/sh\nexec {nvcc} "$@"\n')
        (tmp_path / "nvcc").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    (name,) = {path.resolve().name for path in Path("/usr/lib").glob("*/libcivetweb.so*")}
    bundled = "cleave.libs/" + name.replace(".", "-0123abcd.", 1)
    backend = ["cleave/libcleave_cuda.so"] * bool(nvcc)
    path, done = add_licences(tmp_path, bundled, *backend)
    assert done.returncode == 0, done.stderr

    with zipfile.ZipFile(path) as wheel:
        metadata = email.message_from_bytes(wheel.read(f"{INFO}/METADATA"))
        record = wheel.read(f"{INFO}/RECORD").decode()
        texts = {
            name.removeprefix("third-party/"): wheel.read(f"{INFO}/licenses/{name}").decode()
            for name in metadata.get_all("License-File")
        }
    assert metadata.get_payload() == "About it.\n"
    assert all(f"third-party/{name},sha256=" in record for name in texts)
    expected = {
        "libcivetweb1": "CivetWeb",
        "libgrpc-dev": "third_party/upb",
        "nlohmann-json3-dev": "Niels Lohmann",
        "common-licenses/Apache-2.0": "TERMS AND CONDITIONS",
        "nanobind": "Wenzel Jakob",
        "robin-map": "Permission is hereby granted",
    } | ({"cuda": "NVIDIA", "cub": "Duane Merrill"} if backend else {})
    assert [name for name, words in expected.items() if words not in texts[name]] == []


def test_a_library_of_unknown_origin_stops_the_build(tmp_path):
    _, done = add_licences(tmp_path, "cleave.libs/libhomemade-0123abcd.so.1")
    assert done.returncode == 1
    assert "no Debian package has libhomemade.so.1" in done.stderr
