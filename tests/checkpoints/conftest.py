import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def faulty_system(tmp_path_factory):
    library = tmp_path_factory.mktemp("faulty_system") / "faulty_system.so"
    source = Path(__file__).with_name("faulty_system.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return library
