"""Makes one seeded sequence of calls on MXNet's store or on Cleave's, and saves what was pulled.

usage: call_sequence.py mxnet|cleave KIND OPTIMIZER FOLDER
"""

import os
import sys

import numpy as np

SHAPES = {"a": (4, 2), "b": (7,), "large": (1200, 30), "rows": (2000, 12)}
STEPS = 12


class Mxnet:
    def __init__(self, kind):
        import mxnet

        self.mx, self.kv = mxnet, mxnet.kv.create(kind)
        self.array = mxnet.nd.array
        # Its dist kinds let a worker's push overtake that worker's last one to the same key.
        self.settle = mxnet.nd.waitall
        self.barrier = self.kv._barrier if kind != "local" else lambda: None

    def sparse(self, array):
        return self.array(array).tostype("row_sparse")

    def set_optimizer(self, name):
        optimizers = self.mx.optimizer
        self.kv.set_optimizer(
            {
                "sgd": optimizers.SGD(learning_rate=0.1, wd=0.01),
                "momentum": optimizers.SGD(learning_rate=0.1, momentum=0.9),
                "adagrad": optimizers.AdaGrad(learning_rate=0.1, eps=1e-20),
                "adam": optimizers.Adam(learning_rate=0.1, epsilon=1e-12),
            }[name]
        )

    def push_rows(self, key, rows, ids):
        self.kv.push(key, self.mx.nd.sparse.row_sparse_array((rows, ids), shape=SHAPES[key]))

    def to_numpy(self, array):
        return array.asnumpy()


class Cleave:
    array = sparse = to_numpy = staticmethod(np.array)

    def __init__(self, kind):
        import cleave

        self.optim, self.kv = cleave.optim, cleave.KVStore(kind)
        self.barrier = self.kv.barrier
        self.settle = lambda: None

    def set_optimizer(self, name):
        self.kv.set_optimizer(
            {
                "sgd": self.optim.SGD(0.1, weight_decay=0.01),
                "momentum": self.optim.Momentum(0.1, momentum=0.9),
                "adagrad": self.optim.Adagrad(0.1),
                "adam": self.optim.Adam(0.1, eps=1e-12),
            }[name]
        )

    def push_rows(self, key, rows, ids):
        self.kv.push(key, rows, row_ids=ids)


def main(system, kind, optimizer, folder):
    side = {"mxnet": Mxnet, "cleave": Cleave}[system](kind)
    kv, pulled = side.kv, []
    random = np.random.default_rng(kv.rank)

    def draw(shape):
        return random.uniform(0.1, 1, shape).astype(np.float32)

    def fresh(*keys):
        return [side.array(draw(SHAPES[key])) for key in keys]

    def keep(*arrays):
        pulled.extend(map(side.to_numpy, arrays))

    def step():
        kv.push("a", fresh("a", "a", "a"))
        kv.push(["b", "large"], [fresh("b", "b"), *fresh("large")])
        outs = [fresh("a", "a"), *fresh("b")]
        kv.pull(["a", "b"], out=outs)
        value, out = fresh("large", "large")
        side.settle()
        kv.pushpull("large", *fresh("large"), out=out)  # MXNet's dist kinds overwrite this value
        side.settle()
        kv.pushpull("large", value)
        keep(*outs[0], outs[1], out, value)
        if optimizer != "none":
            ids = np.unique(random.integers(40, size=10) * 50)
            side.push_rows("rows", draw((len(ids), 12)), ids)
        out = side.sparse(draw(SHAPES["rows"]))
        kv.row_sparse_pull("rows", out=out, row_ids=side.array(random.integers(40, size=30) * 50))
        keep(out)

    kv.init("a", *fresh("a"))
    kv.init(["b", "large"], fresh("b", "large"))
    kv.init("rows", side.sparse(draw(SHAPES["rows"])))
    if optimizer != "none":
        side.set_optimizer(optimizer)
    side.barrier()
    for number in range(STEPS):
        # Async workers take turns, so that there is one right answer.
        if kind != "dist_async" or number % kv.num_workers == kv.rank:
            step()
        side.barrier()
    np.savez(f"{folder}/{system}{kv.rank}", *pulled)
    side.barrier()
    if system == "mxnet":
        os._exit(0)  # its dist_sync store hangs when it is freed


if __name__ == "__main__":
    main(*sys.argv[1:])
