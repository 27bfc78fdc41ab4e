"""The programs whose transpiled text is kept here. Each function's name is its folder's."""

import cleave
from cleave import nn, optim

CASES = {}
BOTH = ("sync", "async")


def case(modes=BOTH, batch_scope="job", **options):
    """Options that are not given are 2 trainers, 2 pservers, and the transpiler's defaults."""

    def add(build):
        def program():
            with cleave.Program(batch_scope=batch_scope) as built:
                build()
            return built

        plans = [{"trainers": 2, "pservers": 2, "mode": mode} | options for mode in modes]
        CASES[build.__name__] = (program, plans)
        return build

    return add


def floats(name, *shape):
    return cleave.input(name, [None, *shape])


def ids(name="ids", *shape):
    return cleave.input(name, [None, *shape], "int64")


def weight(name="w", *shape, **options):
    return cleave.parameter(name, shape or [4], init=0, **options)


def table(name="emb", dim=4, **options):
    return cleave.table(name, dim, init=0, **options)


def mean(x, **options):
    return nn.mean(x, name="loss", **options)


def big_matrix():
    return mean(floats("x", 1000) @ weight("w", 1000, 1000))


def layer_with_bias():
    return mean(nn.linear(floats("x", 1000), 1000, init=0, name="fc"))


def matrix_and_table():
    return mean(nn.lookup(table(), ids()) @ weight("w", 4, 2))


# Slicing and placement.


@case()
def sliced_layer():
    optim.SGD(0.1).minimize(layer_with_bias())


@case(["sync"], min_block_size=1048576)
def large_blocks():
    optim.SGD(0.1).minimize(layer_with_bias())


@case(placement="round_robin", pservers=3, min_block_size=400_000)
def placed_round_robin():
    optim.SGD(0.1).minimize(layer_with_bias())


@case(placement="hash", pservers=3, min_block_size=400_000)
def placed_by_hash():
    optim.SGD(0.1).minimize(layer_with_bias())


@case()
def empty_pserver():
    optim.SGD(0.1).minimize(mean(floats("x", 4) * weight()))


@case(["sync"], trainers=1)
def one_trainer():
    optim.SGD(0.1).minimize(matrix_and_table())


@case(["async"], max_lead=4)
def bounded_lead():
    optim.SGD(0.1).minimize(mean(floats("x", 4) * weight()))


# Tables and lookups.


@case()
def table_read_twice():
    emb = table(num_rows=1000)
    optim.Adam(0.1).minimize(mean(nn.lookup(emb, ids("a")) * nn.lookup(emb, ids("b"))))


@case()
def three_tables():
    user, item = ids("user"), ids("item")
    rows = nn.lookup(table("users"), user) + nn.lookup(table("items", num_rows=50), item)
    optim.SGD(0.1).minimize(mean(rows + nn.lookup(table("biases", 1), item)))


@case(pservers=1)
def pooled_lists():
    emb, history = table(padding_id=0), ids("history", None)
    weighted = nn.lookup(emb, history, pool="sum", weights=floats("weights", None))
    optim.SGD(0.1).minimize(mean(weighted + nn.lookup(emb, ids("tags", None), pool="mean")))


@case()
def lookup_into_parameter():
    optim.Adam(0.1).minimize(mean(nn.lookup(weight("w", 1000, 64), ids())))


@case(pservers=1)
def computed_ids():
    crossed = nn.cross([nn.hash(ids(), 100), nn.bucketize(floats("age"), [18, 65])])
    optim.SGD(0.1).minimize(mean(nn.lookup(table(), crossed)))


@case(pservers=1)
def ids_from_a_parameter():
    best = nn.argmax(nn.lookup(table("users"), ids()))
    optim.SGD(0.1).minimize(mean(nn.lookup(table(), best)))


# What is trained.


@case()
def shared_frozen_unused():
    w, frozen = weight(), weight("frozen", trainable=False)
    weight("unused")
    stopped = nn.stop_gradient(weight("stopped"))
    optim.SGD(0.1).minimize(mean((floats("x", 4) * w + frozen + stopped) * w))


@case()
def frozen_table():
    optim.SGD(0.1).minimize(mean(nn.lookup(table(trainable=False), ids()) * weight()))


# Losses.


@case(pservers=1)
def summed_loss():
    optim.SGD(0.1).minimize(nn.sum(floats("x", 4) * weight(), name="loss"))


@case(pservers=1)
def weighted_mean():
    optim.SGD(0.1).minimize(mean(floats("x", 4) * weight(), weight=floats("importance")))


@case(pservers=1)
def two_tasks():
    y = floats("x") * weight("w", 1)
    clicks, sales = nn.mean(y, weight=floats("shown")), nn.mean(y, weight=floats("clicked"))
    optim.SGD(0.1).minimize(nn.add(clicks, sales, name="loss"))


@case(pservers=1)
def penalties():
    rows, w = nn.lookup(table(), ids()), weight()
    on_samples = nn.mean(rows * w) + nn.mean(nn.square(rows))
    optim.SGD(0.1).minimize(nn.add(on_samples, nn.sum(nn.square(w)), name="loss"))


@case(pservers=1)
def sum_with_penalty():
    w = weight()
    optim.SGD(0.1).minimize(nn.add(nn.sum(floats("x", 4) * w), nn.sum(nn.square(w)), name="loss"))


@case(batch_scope="trainer", pservers=1)
def in_batch_negatives():
    x = floats("x", 4)
    logits = nn.matmul(x * weight(), x, transpose_b=True)
    optim.SGD(0.1).minimize(mean(nn.softmax_cross_entropy(logits, nn.sample_index(x))))


@case(["sync"], pservers=1)
def metrics():
    logit, label = floats("x") * weight("w", 1), floats("label")
    nn.auc(logit, label)
    optim.SGD(0.1).minimize(mean(nn.sigmoid_cross_entropy(logit, label)))


# Optimizing.


def two_layers_on_rows(width):
    rows = nn.flatten(nn.lookup(table(dim=width), ids("ids", 3)))
    hidden = nn.relu(nn.linear(nn.concat([rows, floats("x", 2)], axis=1), 16, name="fc1"))
    optim.SGD(0.1).minimize(mean(nn.linear(hidden, 1, name="fc2")))


@case(["sync"])
def factored_layer():
    two_layers_on_rows(8)


@case(["async"])
def narrow_rows():
    two_layers_on_rows(4)


# Updates.


@case()
def optimizer_per_variable():
    loss = mean(nn.lookup(table(), ids()) * weight(rate_multiplier=2))
    optim.RowWiseAdagrad(0.1).minimize(loss, params=["emb"])
    optim.AdamW(0.001, schedule=[optim.warmup(10), optim.cosine(100)]).minimize(loss)


@case()
def exponential_decay():
    optim.SGD(1, schedule=optim.exponential(0.1, 2100, staircase=True)).minimize(big_matrix())


@case()
def momentum_decay_piecewise():
    schedule = optim.piecewise([10, 20], [0.1, 0.01])
    optim.Momentum(0.1, weight_decay=1e-4, schedule=schedule).minimize(big_matrix())


@case()
def clip_by_value_and_decay():
    optim.SGD(0.1, clip_value=0.1, weight_decay=1e-4).minimize(big_matrix())


@case()
def clip_by_global_norm():
    optim.SGD(0.1, clip_norm=1).minimize(matrix_and_table())


@case()
def sliced_slots():
    x = floats("x", 1000)
    loss = mean(x @ (weight("a", 1000, 20) + weight("b", 1000, 20) + weight("c", 1000, 20)))
    optim.RMSProp(0.1).minimize(loss, params=["a"])
    optim.FTRL(0.1).minimize(loss, params=["b"])
    optim.Adagrad(0.1).minimize(loss, params=["c"])
