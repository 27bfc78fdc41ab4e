import re
import sys
from pathlib import Path

from support.command import cleave_command

SCRIPT = Path(__file__).resolve().parents[2] / "examples/failover.py"


def test_the_checksums_are_equal():
    example = cleave_command(SCRIPT, program=[sys.executable])
    undisturbed, disturbed = re.findall(r"^checksum .*: +(\w+)$", example.stdout, re.M)
    assert undisturbed == disturbed
    assert example.stdout.count("kill -9") == 2
    assert example.stderr.count("starting the job") == 2
