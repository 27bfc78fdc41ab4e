"""A worker of Cleave's dist_async store, under `cleave launch`."""

import numpy as np
import push_and_pull
import workload as w

import cleave


def main():
    args = w.argument_parser(__doc__).parse_args()
    with cleave.KVStore("dist_async") as kv:
        kv.set_optimizer(cleave.optim.Adagrad(w.RATE))
        kv.init("table", np.ones(push_and_pull.SHAPE, np.float32))

        def step(ids, gradient):
            rows = kv.pull_rows("table", ids)
            kv.push("table", gradient, row_ids=ids)
            return lambda: rows

        push_and_pull.measure(args.folder, kv.rank, lambda *batch: batch, step, kv.barrier)


if __name__ == "__main__":
    main()
