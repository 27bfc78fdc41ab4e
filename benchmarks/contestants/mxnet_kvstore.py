"""MXNet's dist_async store with a row-sparse key."""

import os
import subprocess
import sys

import push_and_pull
import roles
import workload as w


def environment(role, addresses):
    host, port = addresses["ps"][0].split(":")
    count = str(len(addresses["ps"]))
    place = {"DMLC_ROLE": role, "DMLC_PS_ROOT_URI": host, "DMLC_PS_ROOT_PORT": port}
    sizes = {"DMLC_NUM_WORKER": count, "DMLC_NUM_SERVER": count}
    threads = max(len(os.sched_getaffinity(0)) // int(count), 1)
    return os.environ | place | sizes | {"DMLC_NODE_HOST": host, "OMP_NUM_THREADS": str(threads)}


def pserver(args, index, addresses):
    serve = [sys.executable, "-c", "import mxnet"]  # which returns when the job ends
    if index == 0:
        subprocess.Popen(serve, env=environment("scheduler", addresses))
    subprocess.run(serve, env=environment("server", addresses))


def trainer(args, index, addresses, barrier):
    os.environ.update(environment("worker", addresses))
    import mxnet as mx

    kv = mx.kv.create("dist_async")
    kv.init("table", mx.nd.ones(push_and_pull.SHAPE).tostype("row_sparse"))
    kv.set_optimizer(mx.optimizer.AdaGrad(learning_rate=w.RATE))
    rows = mx.nd.sparse.zeros("row_sparse", push_and_pull.SHAPE)

    def prepare(ids, gradient):
        sparse = mx.nd.sparse.row_sparse_array((gradient, ids), shape=push_and_pull.SHAPE)
        return mx.nd.array(ids, dtype="int64"), sparse

    def step(ids, gradient):
        kv.row_sparse_pull("table", out=rows, row_ids=ids)
        rows.wait_to_read()
        kv.push("table", gradient)
        return lambda: rows.data.asnumpy()

    push_and_pull.measure(args.folder, index, prepare, step, barrier)
    os._exit(0)  # freeing the store can hang


if __name__ == "__main__":
    roles.run(__doc__, pserver, trainer)
