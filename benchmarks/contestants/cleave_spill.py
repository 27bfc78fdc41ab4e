"""A job whose table has all its rows, on a pserver with or without memory for them."""

import os
import time

import cleave_model
import numpy as np
import workload as w
from pserver_process import peak_bytes, started

import cleave

BYTES_IN_MEMORY = w.ROWS * (2 * 4 * w.DIM + 22)  # rows, Adagrad's slots and the index
WRITTEN_AT_ONCE = 20_000
SLACK_BYTES = 48 << 20  # for messages, and the buffers of the disk


def main() -> None:
    parser = w.argument_parser(__doc__)
    parser.add_argument("--spill", action="store_true", help="with a tenth of the memory")
    args = parser.parse_args()
    limit = BYTES_IN_MEMORY // 10
    options = (
        ["--spill", os.fspath(args.folder), "--memory-limit", str(limit)] if args.spill else []
    )
    feeds = cleave_model.feeds(w.long_run(args.folder))
    rows = np.random.default_rng(0).normal(0, w.ROW_DEVIATION, (WRITTEN_AT_ONCE, w.DIM))
    program = cleave_model.program(args.workload)
    with (
        started(options=options) as (addresses, (pid,)),
        cleave.Trainer(program, cluster=cleave.Cluster(addresses)) as trainer,
    ):
        idle = peak_bytes(pid)
        for first in range(0, w.ROWS, WRITTEN_AT_ONCE):
            trainer.write("table", rows, ids=np.arange(first, first + WRITTEN_AT_ONCE))
        trainer.train(feeds[: w.LONG_WARM_STEPS])
        start = time.monotonic()
        samples = trainer.train(feeds[w.LONG_WARM_STEPS :]).samples
        w.report(start=start, end=time.monotonic(), samples=samples)
        if args.spill and (grown := peak_bytes(pid) - idle) > limit + SLACK_BYTES:
            raise SystemExit(f"the pserver grew by {grown} bytes, with a limit of {limit}")


if __name__ == "__main__":
    main()
