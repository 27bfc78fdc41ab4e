"""TensorFlow's parameter servers over gRPC: asynchronous, in graph mode, with deduplicated ids."""

import itertools
import os

import roles
import workload as w

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"


def start_server(args, job, index, addresses):
    import tensorflow.compat.v1 as tf  # only after the fork

    tf.disable_eager_execution()
    config = tf.ConfigProto(intra_op_parallelism_threads=args.threads)
    return tf, tf.train.Server(tf.train.ClusterSpec(addresses), job, index, config=config)


def pserver(args, index, addresses):
    start_server(args, "ps", index, addresses)[1].join()


def trainer(args, index, addresses, barrier):
    tf, server = start_server(args, "worker", index, addresses)
    worker = f"/job:worker/task:{index}"
    with tf.device(tf.train.replica_device_setter(cluster=addresses, worker_device=worker)):
        inputs = ids, dense, label = (
            tf.placeholder(tf.int64, [w.BATCH, w.SLOTS]),
            tf.placeholder(tf.float32, [w.BATCH, w.DENSE]),
            tf.placeholder(tf.float32, [w.BATCH, 1]),
        )
        table = tf.get_variable(
            "table",
            [w.ROWS, w.DIM],
            initializer=tf.random_normal_initializer(stddev=w.ROW_DEVIATION),
            partitioner=tf.fixed_size_partitioner(len(addresses["ps"])),
        )
        distinct, where = tf.unique(tf.reshape(ids, [-1]))
        rows = tf.gather(tf.nn.embedding_lookup(table, distinct), where)
        x = tf.concat([tf.reshape(rows, [w.BATCH, -1]), dense], 1)
        for layer, shape in enumerate(itertools.pairwise(w.widths(args.workload))):
            bias = tf.get_variable(f"b{layer}", shape[1:], initializer=tf.zeros_initializer())
            x = tf.nn.bias_add(x @ tf.get_variable(f"w{layer}", shape), bias)
            x = tf.nn.relu(x) if shape[1] > 1 else x
        loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels=label, logits=x))
        # The others start the sum at 0 and add 1e-10 to its root; here it must be positive.
        update = tf.train.AdagradOptimizer(w.RATE, initial_accumulator_value=1e-20).minimize(loss)
    with tf.Session(server.target) as session:
        if index == 0:
            session.run(tf.global_variables_initializer())
        step, test = (session.make_callable(fetch, inputs) for fetch in (update, loss))

        def train(batches):
            for batch in batches:
                step(*batch)

        w.measure(args.folder, index, train, test, barrier)


if __name__ == "__main__":
    roles.run(__doc__, pserver, trainer)
