"""Cleave's one log, and Python's logging as its sink."""

import logging
import subprocess
import sys
import time

import pytest

import cleave
from support.jobs import free_addresses


def wait_for_a_missing_pserver():
    cluster = cleave.Cluster(pservers=free_addresses(1), stall_seconds=0.2, timeout_seconds=0.6)
    with pytest.raises(cleave.Error, match="never came"):
        cleave.KVStore("dist_sync", cluster=cluster)


def test_lines_go_to_the_logger_and_then_to_stderr_again(caplog, capfd):
    cleave.set_logger(logging.getLogger("training"))
    try:
        wait_for_a_missing_pserver()
    finally:
        cleave.set_logger(None)
    assert {(record.name, record.levelname) for record in caplog.records} == {
        ("training", "WARNING")
    }
    assert caplog.messages[0].startswith("trainer 0 has waited")
    assert "\n  pserver 0" in caplog.messages[0]
    assert capfd.readouterr().err == ""

    caplog.clear()
    wait_for_a_missing_pserver()
    assert capfd.readouterr().err.startswith("cleave: trainer 0 has waited")
    assert caplog.messages == []


def test_a_line_arrives_while_the_logger_is_set(caplog):
    cleave.set_logger(logging.getLogger("training"))
    try:
        cleave._core.warn("100% of naïve")
        while not caplog.messages:
            time.sleep(0.01)
    finally:
        cleave.set_logger(None)
    assert caplog.messages == ["100% of naïve"]


def test_no_line_is_lost_at_exit_or_from_a_fork():
    script = """
import logging, os, cleave
logging.basicConfig(format="%(levelname)s %(message)s")
cleave.set_logger(logging.getLogger("cleave"))
if os.fork() == 0:
    cleave._core.warn("child")
    raise SystemExit
os.wait()
for number in range(5000):
    cleave._core.warn(f"line {number}")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    lines = [line for line in done.stderr.splitlines() if line.startswith("WARNING")]
    assert lines == ["WARNING child"] + [f"WARNING line {number}" for number in range(5000)]


def test_a_warm_start_is_told_from_a_folder_whose_name_is_not_utf8(tmp_path, capfd):
    with cleave.Program() as program:
        cleave.optim.SGD(0.1).minimize(cleave.nn.sum(cleave.parameter("w", [2])))
    with cleave.Trainer(program) as trainer:
        trainer.save(tmp_path / "caf\udce9")
        assert "w" in trainer.warm_start(tmp_path / "caf\udce9").loaded
    assert "caf\\udce9: loaded w" in capfd.readouterr().err


def test_a_loggers_name_is_refused():
    with pytest.raises(TypeError, match="not 'training'"):
        cleave.set_logger("training")


def test_lines_that_a_logger_fails_on_go_to_stderr(capfd):
    logger = logging.Logger("broken")
    logger.addFilter(lambda record: 1 / 0)
    cleave.set_logger(logger)
    try:
        wait_for_a_missing_pserver()
        wait_for_a_missing_pserver()
    finally:
        cleave.set_logger(None)
    assert capfd.readouterr().err.count("trainer 0 has waited") >= 2
