"""The job of scripts/demo, with other options for its processes."""

import json
import subprocess
import sys

import workload as w

import cleave

if __name__ == "__main__":
    args, options = w.argument_parser(__doc__).parse_known_args()
    logs = args.folder / "demo.tsv"
    if not logs.exists():
        cleave.write_click_logs(logs, rows=500_000, seed=1)
    command = [sys.executable, "-m", "cleave", "train", "--format", "criteo", "--data", str(logs)]
    result = json.loads(subprocess.check_output([*command, *options, "--json"]))
    w.report(value=result["samples_per_second"])
