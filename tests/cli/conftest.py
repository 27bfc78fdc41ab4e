import json
import types

import pytest

import cleave
from cleave.cli import main


@pytest.fixture(scope="session")
def clicks(tmp_path_factory):
    """Generated click logs: `train` and `next_day` of 3,000 rows each, and `test` of 1,000."""
    folder = tmp_path_factory.mktemp("clicks")
    paths = {}
    for seed, (name, rows) in enumerate({"train": 3000, "next_day": 3000, "test": 1000}.items()):
        paths[name] = folder / f"{name}.tsv"
        cleave.write_click_logs(paths[name], rows=rows, seed=seed)
    return types.SimpleNamespace(**paths)


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Runs a command in this process and in an empty folder, which saves starting Python."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        try:
            ended_with = main(list(map(str, arguments)))
        except SystemExit as exit:
            ended_with = exit.code
        stdout, stderr = capfd.readouterr()
        assert ended_with == status, stderr
        parsed = json.loads(stdout) if "--json" in arguments and status == 0 else None
        return types.SimpleNamespace(stdout=stdout, stderr=stderr, json=parsed)

    return run
