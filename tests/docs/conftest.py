import os
import shlex
import shutil
import sys

import pytest
from pages import ROOT

from support.command import CLEAVE, cleave_command


@pytest.fixture
def shell(tmp_path):
    """Runs lines in a checkout that is set up already, with this Python as its .venv."""
    programs = {".venv/bin/python": [sys.executable], ".venv/bin/cleave": CLEAVE}
    for name, command in (programs | {"scripts/setup": ["true"]}).items():
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        path.chmod(0o755)
    shutil.copy(ROOT / "scripts/demo", tmp_path / "scripts")
    env = {"PATH": f"{tmp_path}/.venv/bin:{os.environ['PATH']}"}

    def run(lines):
        return cleave_command(lines, program=["sh", "-ec"], cwd=tmp_path, env=env).stdout

    return run
