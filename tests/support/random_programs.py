"""Random programs, and batches for them, from every deterministic op and every option."""

import random

import numpy as np

import cleave
from cleave import init, optim

INT64 = np.iinfo(np.int64)
ANY_IDS = [0, 1, 2, 3, 5, -1, -2, 2**32 + 5, INT64.min, INT64.max, 10**15]
BOUNDARIES = [-1.0, -0.3, 0.0, 0.8]


class Recorded:
    """cleave.nn, noting which functions are called."""

    def __init__(self):
        self.used = set()

    def __getattr__(self, name):
        self.used.add(name)
        return getattr(cleave.nn, name)


class RandomModel:
    """One seed gives one program, one trainer count, and the same batches."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.nn = Recorded()
        self.trainers = self.random.randint(1, 4)
        self.mixes_samples = self.chance(0.1)
        self.makers = {}
        self.parameters = []
        self.sources = []
        self.looked_up = []
        self.hidden = []
        self.sample_weights = []
        self.joins = not self.mixes_samples and self.chance(0.25)
        scope = "trainer" if self.mixes_samples else "job"
        with cleave.Program(seed=seed, batch_scope=scope) as self.program:
            self.build()
        self.feeds = [self.feed() for _ in range(self.random.randint(3, 6))]

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *choices):
        return self.random.choice(choices)

    def do_one_of(self, *actions):
        return self.random.choice(actions)()

    # Inputs. A maker gets the lengths of the batch's lists, one for each sample.

    def input(self, shape, dtype, draw):
        def make(lengths):
            if shape[1:] == [None]:
                return cleave.Ragged(draw([lengths.sum()]), np.cumsum([0, *lengths]))
            return draw([len(lengths) if length is None else length for length in shape])

        name = f"in{len(self.makers)}"
        self.makers[name] = make
        return cleave.input(name, shape, dtype)

    def floats(self, *shape):
        return self.input([None, *shape], "float32", lambda size: self.numbers.normal(size=size))

    def choices(self, values, *shape):
        dtype = "float32" if isinstance(values[0], float) else "int64"
        return self.input([None, *shape], dtype, lambda size: self.numbers.choice(values, size))

    def feed(self):
        samples = self.pick(0, 1, 2, 3, 3, 4, 5, 5, 6, 7, 7, 9, 11, 13)
        lengths = self.numbers.integers(0, self.pick(1, 3, 5, 5), samples)
        return {name: make(lengths) for name, make in self.makers.items()}

    # Parameters and tables.

    def declare(self, make, *arguments, **options):
        options["init"] = self.pick(init.normal(0, 0.4), init.uniform(-0.7, 0.7))
        options["trainable"] = self.chance(0.88)
        options["rate_multiplier"] = self.pick(1, 1, 1, 0.5, 2)
        self.parameters.append(make(f"p{len(self.parameters)}", *arguments, **options))
        return self.parameters[-1]

    def parameter(self, *shape):
        shared = [old for old in self.parameters if old.kind == "dense" and old.shape == shape]
        if shared and self.chance(0.3):
            return self.pick(*shared)
        return self.declare(cleave.parameter, shape)

    def source_of_rows(self):
        """A table, a matrix, or a value computed from one."""
        if self.sources and self.chance(0.5):
            return self.pick(*self.sources)
        width, bound = self.pick(1, 2, 3, 8, 17), self.pick(5, 9, 30)
        if self.chance(0.7):
            source = self.declare(
                cleave.table,
                width,
                num_rows=self.pick(None, None, bound),
                padding_id=self.pick(None, None, 0, -1),
                admit_after=self.pick(1, 1, 1, 1, 2),
                expire_after=self.pick(None, None, None, None, 1),
            )
        else:
            matrix = self.parameter(bound, width)
            source = self.nn.tanh(matrix) if self.chance(0.2) else matrix
        self.sources.append(source)
        return source

    # Lookups.

    def ids_for(self, source, *shape):
        nn, bound, padding = self.nn, source.shape[0], source.attrs.get("padding_id")
        pool = list(range(bound)) if bound else ANY_IDS
        if self.chance(0.6):
            return self.choices(pool + [padding] * 3 * (padding is not None), *shape)
        return self.do_one_of(
            lambda: nn.hash(self.choices(ANY_IDS, *shape), bound, seed=3),
            lambda: nn.cross([self.choices([1, 2], *shape), self.choices(ANY_IDS, *shape)], bound),
            lambda: nn.bucketize(self.floats(*shape), BOUNDARIES),
            lambda: nn.cast(nn.minimum(nn.abs(self.floats(*shape)) * 3, 4), "int64"),
        )

    def rows(self, source, ids, **options):
        self.looked_up.append(self.nn.lookup(source, ids, **options))
        return self.looked_up[-1]

    def pooled(self, source):
        length = self.pick(None, None, 3)
        weights = self.choices([0.0, 0.5, 1.0, 2.0], length) if self.chance(0.4) else None
        if weights is not None and self.chance(0.3):
            weights = weights * self.nn.sigmoid(self.parameter())
        ids = self.ids_for(source, length)
        return self.rows(source, ids, pool=self.pick("sum", "mean"), weights=weights)

    def attended(self, source):
        nn = self.nn
        ids, mask = nn.pad(self.ids_for(source, None), 3, keep_last=self.chance(0.5))
        rows = self.rows(source, ids)
        attention = nn.softmax(rows @ self.parameter(source.shape[1]), mask=mask)
        return nn.flatten(nn.matmul(nn.expand_dims(attention, 1), rows))

    def wide_rows(self):
        table = self.declare(cleave.table, self.pick(8, 11), padding_id=self.pick(None, 0))
        self.sources.append(table)
        return self.nn.flatten(self.rows(table, self.ids_for(table, self.pick(1, 3))))

    def chosen_by_the_model(self, source):
        """Rows whose ids depend on parameters."""
        basis = self.pick(*self.hidden) if self.hidden else self.floats(2)
        return self.rows(source, self.nn.argmax(basis @ self.parameter(basis.shape[1], 4)))

    def embedded(self):
        nn, source = self.nn, self.source_of_rows()
        return self.do_one_of(
            lambda: self.rows(source, self.ids_for(source)),
            lambda: nn.flatten(self.rows(source, self.ids_for(source, 2))),
            lambda: nn.mean(nn.tanh(self.rows(source, self.ids_for(source, None))), axis=1),
            lambda: self.pooled(source),
            lambda: self.pooled(source),
            lambda: self.rows(source, self.ids_for(source, self.pick(None, 3)), pool="max"),
            lambda: self.attended(source),
            lambda: self.chosen_by_the_model(source),
            lambda: self.floats(1) * nn.lookup(source, nn.constant([2], "int64")),
        )

    # Layers, from [None, width] to [None, width].

    def activation(self, x):
        nn = self.nn
        simple = [
            "tanh",
            "sigmoid",
            "relu",
            "gelu",
            "softplus",
            "abs",
            "softmax",
            "log_softmax",
            "identity",
            "silu",
            "leaky_relu",
            "prelu",
        ]
        return self.do_one_of(
            *[lambda name=name: getattr(nn, name)(x) for name in simple],
            lambda: nn.exp(nn.tanh(x)) + nn.logit(nn.sigmoid(x) * 0.5 + 0.25),
            lambda: nn.log(nn.square(x) + 1),
            lambda: nn.log1p(nn.softplus(x)),
            lambda: nn.sqrt(x * x + 0.5),
            lambda: nn.maximum(x, x * 0.1),
            lambda: nn.power(nn.tanh(x), 3) + nn.clip(x, -0.5, 0.8),
            lambda: nn.where(self.floats(1) > 0, x, nn.if_training(nn.tanh(x), x)),
            lambda: nn.rms_norm(x, eps=0.5) + nn.normalize(x, eps=0.5),
            lambda: nn.stop_gradient(x) * 0.5 + nn.tanh(x),
            lambda: x * nn.greater(self.floats(1), -1) * nn.less(self.floats(1), 1),
            lambda: x * (nn.equal(self.choices([0, 1], 1), 1) + nn.not_equal(self.floats(1), 0)),
        )

    def combined(self, x):
        nn, width = self.nn, x.shape[1]
        shape = self.pick((), (1,), (width,), (1, width))
        return self.do_one_of(
            lambda: nn.add(x, self.parameter(*shape)),
            lambda: nn.subtract(self.parameter(*shape), x),
            lambda: nn.multiply(x, nn.ones_like(x) + self.parameter(*shape)),
            lambda: nn.divide(x, nn.softplus(self.parameter(*shape)) + 0.5),
            lambda: x + self.input([width], "float32", self.numbers.random),
            lambda: x - nn.mean(self.parameter(2, width), axis=0),
        )

    def interactions(self, x):
        nn = self.nn
        fields = nn.reshape(nn.tanh(x @ self.parameter(x.shape[1], 6)), [None, 2, 3])
        return nn.flatten(fields @ nn.transpose(fields))

    def along_fields(self, x):
        nn = self.nn
        fields = nn.stack(nn.split(nn.tanh(x @ self.parameter(x.shape[1], 12)), 3))
        mask = self.choices([0.0, 1.0, 1.0], 3) if self.chance(0.5) else None
        return self.do_one_of(
            lambda: nn.max(fields, 1) - nn.min(fields, [1, 2])[:, None],
            lambda: nn.gather(nn.cumsum(fields, 2)[:, 1], 1, self.choices([0, 1, 3], 2)),
            lambda: nn.einsum("bfd,fde->be", fields, self.parameter(3, 4, 2)),
            lambda: nn.attention(fields, fields, fields, self.pick(1, 2), mask, self.chance(0.5))[
                :, -1
            ],
            lambda: nn.gru(fields, 2, mask=mask)[:, -1],
        )

    def over_the_batch(self, x):
        nn = self.nn
        return self.do_one_of(
            lambda: nn.batch_norm(x, eps=0.5),
            lambda: nn.dice(nn.tanh(x) + self.floats(x.shape[1])),
            lambda: x - nn.mean(x, axis=0) * 0.5,
        )

    def wide_layers(self, x):
        """On rows, as `factor` wants them. One value may feed several, and a weight be shared."""
        nn, units = self.nn, self.pick(16, 19, 33)

        def one():
            y = self.do_one_of(
                lambda: nn.linear(x, units, trainable=self.chance(0.9)),
                lambda: x @ self.parameter(x.shape[1], units),
            )
            return self.pick(nn.relu, nn.relu, nn.tanh)(y)

        y = one() * 0.5 - one() * 0.5 if self.chance(0.3) else one()
        return self.activation(nn.linear(y, 3))

    def layer(self, x):
        nn, width, units = self.nn, x.shape[1], self.random.randint(1, 9)
        return self.do_one_of(
            lambda: self.activation(x),
            lambda: self.activation(nn.linear(x, units, trainable=self.chance(0.9))),
            lambda: nn.tanh(nn.matmul(x, self.parameter(units, width), transpose_b=True)),
            lambda: self.combined(x),
            lambda: self.interactions(x),
            lambda: self.along_fields(x),
            lambda: self.along_fields(x),
            lambda: nn.layer_norm(x, eps=0.5),
            lambda: nn.concat([x, nn.tanh(self.pick(*self.hidden))], axis=1),
            lambda: nn.concat([nn.slice(x, 1, 0, 1), nn.take(x, 1, [0, width - 1, 0]), x]),
            lambda: x - nn.mean(x, axis=1, keepdims=True) * 0.5,
        )

    # Losses.

    def scores(self, x, count):
        if self.has_dense:
            return self.nn.tanh(x) @ self.parameter(x.shape[1], count)
        return self.nn.tanh(x) @ self.numbers.normal(0, 0.5, (x.shape[1], count))

    def binary_task(self, x):
        nn, logit, label = self.nn, self.scores(x, 1), self.choices([0.0, 1.0], 1)
        if self.chance(0.4):
            metric = self.pick("auc", "log_loss", "accuracy", "rmse", "calibration")
            getattr(nn, metric)(logit, label)
            nn.metric(nn.mean(logit))
        if self.chance(0.2):
            nn.normalized_entropy(logit, label)
            nn.group_auc(logit, label, self.choices([0, 1]))
            for ranking in (nn.recall_at, nn.ndcg_at):
                ranking(nn.concat([logit, -logit]), self.choices([0, 1]), 1)
            return nn.binary_cross_entropy(nn.sigmoid(logit) * 0.9, label)
        return nn.sigmoid_cross_entropy(logit, label)

    def in_batch_task(self, x):
        """The input `place` masks other trainers' samples, so one process gives the same loss."""
        nn = self.nn
        if self.joins and self.chance(0.5):
            table = self.declare(cleave.table, 2, padding_id=self.pick(None, 0))
            return nn.sampled_softmax_cross_entropy(
                self.scores(x, 2), table, self.choices(ANY_IDS), 6
            )
        if self.trainers == 1 or self.joins:
            pairs = self.scores(x, 2), self.scores(x, 2), self.choices([3, 5, 8, 13])
            nn.in_batch_accuracy(*pairs)
            return nn.in_batch_softmax(*pairs)

        def places(size):
            parts = np.array_split(np.arange(size[0]), self.trainers)
            return np.repeat(np.eye(self.trainers), [len(part) for part in parts], axis=0)

        place = self.input([None, self.trainers], "float32", places)
        logits = nn.matmul(self.scores(x, 2), self.scores(x, 2), transpose_b=True)
        logits = logits + (nn.matmul(place, place, transpose_b=True) - 1) * 1000
        return nn.softmax_cross_entropy(logits, nn.sample_index(x))

    def sample_weight(self):
        if not self.sample_weights or self.chance(0.5):
            weights = self.pick([0.0, 0.0, 1.0], [0.1, 1.0, 7.0], [0.0, 0.5, 3.0])
            self.sample_weights.append(self.choices(weights))
        return self.pick(*self.sample_weights)

    def batch_term(self, x):
        nn = self.nn
        each = self.do_one_of(
            lambda: self.binary_task(x),
            lambda: nn.squared_error(self.scores(x, 2), self.floats(2)),
            lambda: nn.softmax_cross_entropy(self.scores(x, 3), self.choices([0, 1, 2])),
        )
        if self.loss_form == "sums":
            return nn.sum(each, weight=self.pick(None, self.sample_weight())) / 8
        if self.loss_form == "one normaliser":
            mean = nn.mean(each, weight=self.common_weight)
            return mean * nn.sigmoid(self.parameter()) if self.chance(0.2) else mean
        return self.do_one_of(
            lambda: nn.mean(each),
            lambda: nn.mean(each, weight=self.sample_weight()),
            lambda: nn.sum(each, weight=self.pick(None, self.sample_weight())) / 8,
            lambda: nn.sum(nn.mean(each, axis=0)) * 0.5,
            lambda: nn.sqrt(nn.mean(each) + 1),
            lambda: nn.sum(nn.square(nn.mean(each, axis=0) - self.parameter())) * 0.2,
            lambda: nn.mean(each, weight=nn.sigmoid(nn.sum(self.scores(x, 1), axis=1))),
            lambda: nn.sum(each) / (nn.sum(nn.abs(self.floats())) + 3),
            lambda: nn.mean(each) + nn.mean(nn.square(self.floats(None) - self.parameter())),
        )

    def loss(self, x):
        nn = self.nn
        self.loss_form = self.pick("sums", "one normaliser", "one normaliser", "any", "any")
        self.common_weight = self.sample_weight() if self.chance(0.5) else None
        in_batch = self.mixes_samples or (self.joins and self.chance(0.5))
        loss = nn.mean(self.in_batch_task(x)) if in_batch else self.batch_term(x)
        for _ in range(self.pick(0, 0, 1, 2)):
            loss = loss + self.batch_term(self.pick(x, *self.hidden)) * self.pick(0.3, 1)
        matrices = [old for old in self.parameters if old.kind == "dense"]
        if matrices and self.chance(0.3):
            loss = loss + 0.05 * nn.sum(nn.square(self.pick(*matrices)))
        if self.looked_up and self.chance(0.3):
            reduce = self.pick(nn.mean, nn.sum)
            loss = loss - reduce(nn.square(self.pick(*self.looked_up))) * -0.01
        return loss

    # Training.

    def optimizer(self):
        """Adaptive ones get an eps or an accumulator that keeps them from blowing rounding up."""
        schedules = [
            optim.warmup(3),
            optim.exponential(0.5, 2, staircase=self.chance(0.5)),
            optim.piecewise([1, 3], [0.5, 2]),
            optim.cosine(5, 0.1),
        ]
        options = {
            "weight_decay": self.pick(0, 0, 0.05),
            "clip_norm": self.pick(None, None, None, 0.3, 2),
            "clip_value": self.pick(None, None, None, 0.1),
            "schedule": self.random.sample(schedules, self.pick(0, 0, 1, 2)),
        }
        return self.do_one_of(
            lambda: optim.SGD(0.3, **options),
            lambda: optim.Momentum(0.1, nesterov=self.chance(0.5), **options),
            lambda: optim.Adagrad(0.2, initial_accumulator_value=0.1, **options),
            lambda: optim.RowWiseAdagrad(0.2, initial_accumulator_value=0.1, **options),
            lambda: optim.RMSProp(0.01, eps=1e-3, alpha=0.9, **options),
            lambda: optim.Adam(0.03, eps=1e-3, **options),
            lambda: optim.AdamW(0.03, eps=1e-3, **options),
            lambda: optim.FTRL(0.2, l1=0.01, l2=0.1, beta=0.5, **options),
        )

    def build(self):
        nn = self.nn
        self.has_dense = self.chance(0.9)
        for _ in range(self.pick(0, 1, 2, 3, 4) if self.has_dense else 2):
            self.hidden.append(self.embedded())
        if not self.hidden or self.chance(0.5):
            self.hidden.append(self.floats(self.random.randint(1, 5)))
        is_wide = self.has_dense and self.chance(0.35)
        self.hidden += [self.wide_rows() for _ in range(self.pick(1, 2, 3) * is_wide)]
        self.random.shuffle(self.hidden)
        x = nn.concat(self.hidden, axis=1)
        if is_wide:
            x = self.wide_layers(x)
        for _ in range(self.random.randint(0, 4) if self.has_dense else 0):
            x = self.over_the_batch(x) if self.joins and self.chance(0.5) else self.layer(x)
            self.hidden.append(x)
        if self.chance(0.15):
            self.do_one_of(lambda: self.parameter(3, 2), self.source_of_rows)  # perhaps unused
        # With this, there is always something to train.
        if self.has_dense:
            x = x + cleave.parameter("last", [x.shape[1]])
        else:
            x = x + nn.lookup(cleave.table("last", 1), self.choices(ANY_IDS))
        loss = self.loss(x)

        others = [var for var in self.program.vars if var.role == "parameter"]
        if self.chance(0.5):
            chosen = [var for var in others if self.chance(0.5)]
            own_loss = self.batch_term(x) if self.chance(0.25) else loss
            self.optimizer().minimize(own_loss, params=[*chosen, "last"])
        try:
            self.optimizer().minimize(loss)
        except cleave.Error as error:
            if "no trainable parameter" not in str(error):
                raise
