"""One worker's loop on a key-value store: pull a batch's rows, then push their gradient."""

import time

import numpy as np
import workload as w

SHAPE = (w.ROWS, w.DIM)


def measure(folder, rank, prepare, step, barrier):
    """`step` takes what `prepare` makes of ids and a gradient, and returns a reader of the rows."""

    def load(name):
        lists = map(np.unique, w.load(folder, f"{name}{rank}").ids)
        return [prepare(ids, np.full((len(ids), w.DIM), 0.1, np.float32)) for ids in lists]

    warm, timed = load("warm"), load("timed")
    for batch in warm:
        step(*batch)
    barrier()
    start = time.monotonic()
    for batch in timed:
        step(*batch)
    rows = step(*timed[0])  # which waits for the last push
    w.report(start=start, end=time.monotonic(), samples=len(timed) * w.BATCH)
    assert np.max(rows()) < 1, "some rows were not updated"
    barrier()
