"""PaddlePaddle's parameter-server mode, asynchronous.

It trains only from its own data sets, which are loaded into memory before the clock starts. Its
pservers have Adagrad for tables only, so the dense layers use Adam.
"""

import os

import roles
import workload as w


def build(args, addresses, own_address, **environment):
    host, port = own_address.split(":")
    os.environ.update(
        PADDLE_PSERVERS_IP_PORT_LIST=",".join(addresses["ps"]),
        PADDLE_TRAINER_ENDPOINTS=",".join(addresses["worker"]),
        PADDLE_TRAINERS_NUM=str(args.processes),
        POD_IP=host,
        PADDLE_PORT=port,
        PADDLE_WITH_GLOO="0",
        CPU_NUM="1",
        **environment,
    )
    os.chdir(args.folder)  # it leaves logs behind
    import paddle  # only after the fork
    from paddle.distributed import fleet

    paddle.enable_static()
    fleet.init()
    ids = paddle.static.data("ids", [-1, 1], "int64", lod_level=1)
    dense = paddle.static.data("dense", [-1, w.DENSE])
    label = paddle.static.data("label", [-1, 1])
    counts = paddle.distributed.ShowClickEntry(paddle.ones_like(label).name, label.name)
    rows = paddle.static.nn.sparse_embedding(ids, [w.ROWS, w.DIM], entry=counts, param_attr="table")
    x = paddle.concat([rows.reshape([-1, w.SLOTS * w.DIM]), dense], 1)
    for width in w.HIDDEN[args.workload]:
        x = paddle.static.nn.fc(x, width, activation="relu")
    loss = paddle.nn.functional.binary_cross_entropy_with_logits(paddle.static.nn.fc(x, 1), label)
    strategy = fleet.DistributedStrategy()
    strategy.a_sync = True
    rule = {
        "name": "StdAdaGradSGDRule",
        "adagrad": {"initial_range": 3**0.5 * w.ROW_DEVIATION, "learning_rate": 0.5},
    }
    strategy.sparse_table_configs = {
        "table": {"accessor": {"embed_sgd_param": rule, "embedx_sgd_param": rule}}
    }
    fleet.distributed_optimizer(paddle.optimizer.Adam(w.RATE), strategy).minimize(loss)
    return paddle, fleet, [label, dense, ids], loss


def pserver(args, index, addresses):
    _, fleet, _, _ = build(args, addresses, addresses["ps"][index], TRAINING_ROLE="PSERVER")
    fleet.init_server()
    fleet.run_server()


def trainer(args, index, addresses, barrier):
    paddle, fleet, inputs, loss = build(
        args,
        addresses,
        addresses["worker"][index],
        TRAINING_ROLE="TRAINER",
        PADDLE_TRAINER_ID=str(index),
    )
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(paddle.static.default_startup_program())
    fleet.init_worker()

    def prepare(name):
        line = f"1 %d {w.DENSE}{' %f' * w.DENSE} {w.SLOTS}{' %d' * w.SLOTS}"
        dataset = paddle.distributed.InMemoryDataset()
        threads = args.threads or len(os.sched_getaffinity(0)) // args.processes or 1
        dataset.init(batch_size=w.BATCH, thread_num=threads, use_var=inputs, pipe_command="cat")
        # With fewer files than threads, it would use fewer threads.
        dataset.set_filelist(
            [w.text_file(args.folder, name, "slots", line)] + [os.devnull] * threads
        )
        dataset.load_into_memory()
        return dataset

    def test(ids, dense, label):
        feed = {"ids": ids.reshape(-1, 1), "dense": dense, "label": label}
        return executor.run(feed=feed, fetch_list=[loss], use_prune=True)[0]

    def train(dataset):
        executor.train_from_dataset(paddle.static.default_main_program(), dataset)

    w.measure(args.folder, index, train, test, barrier, prepare)
    os._exit(0)  # its threads would otherwise wait for the pservers to stop


if __name__ == "__main__":
    roles.run(__doc__, pserver, trainer)
