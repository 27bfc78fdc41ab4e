"""Runs a contestant that is a C++ program, on a workload's ids."""

import os
import subprocess

import workload as w

if __name__ == "__main__":
    parser = w.argument_parser(__doc__)
    parser.add_argument("--long", action="store_true", help="with ids for a table that spills")
    parser.add_argument("arguments", nargs="*")
    parser.add_argument("binary")
    args = parser.parse_intermixed_args()
    ids = args.folder / "ids"
    if args.long:
        w.long_run(args.folder).ids.tofile(ids)
        warm_steps = w.LONG_WARM_STEPS
    else:
        w.load_joined(args.folder, ["warm0", "timed0"]).ids.tofile(ids)
        warm_steps = len(w.load(args.folder, "warm0").ids)
    command = [args.binary, ids, warm_steps, *args.arguments, *w.widths(args.workload)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    w.report(value=float(subprocess.check_output(list(map(str, command)), env=environment)))
