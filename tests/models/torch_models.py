"""The ready-made models in PyTorch, written from their papers, and a sample at a time."""

import functools
import itertools

import numpy as np
import torch
import torch.nn.functional as F


class Layers:
    def __init__(self, weights):
        self.w = weights

    def linear(self, x, name):
        return F.linear(x, self.w[f"{name}.weight"].T, self.w.get(f"{name}.bias"))

    def hidden(self, x, name="fc"):
        for number in self.numbers(name + "{}.weight"):
            x = self.linear(x, f"{name}{number}").relu()
        return x

    def norm(self, x, name):
        return F.layer_norm(x, x.shape[-1:], self.w[f"{name}.weight"], self.w[f"{name}.bias"])

    def numbers(self, pattern):
        """From 1, for as long as there is a weight of that name."""
        return list(itertools.takewhile(lambda n: pattern.format(n) in self.w, itertools.count(1)))


class Sample(Layers):
    """One sample of a feed, and the weights by name. Row i of a table belongs to `ids[i]`."""

    def __init__(self, weights, features, feed, index, ids):
        def rows_of(keys):
            return [list(ids).index(key) for key in keys]

        def entries(name):
            ragged = feed[name]
            return ragged.values[ragged.offsets[index] : ragged.offsets[index + 1]]

        super().__init__(weights)
        self.tasks = range(1, len(features.heads) + 1)
        self.columns = rows_of(feed["ids"][index]) if features.categorical else []
        self.lists = {name: rows_of(entries(name)) for name in features.lists}
        self.amounts = {
            name: torch.tensor(entries(f"{name}.weights")) for name in features.weighted_lists
        }
        self.dense = torch.tensor(feed["dense"][index]) if features.numeric else torch.zeros(0)

    def entries(self, table, name):
        """The rows of a list, scaled so that they add up to its field."""
        rows = self.w[table][self.lists[name]]
        return rows * self.amounts[name][:, None] if name in self.amounts else rows / len(rows)

    def fields(self, table="emb"):
        rows = [self.w[table][column] for column in self.columns]
        return rows + [self.entries(table, name).sum(0) for name in self.lists]

    def vector(self):
        return torch.cat([*self.fields(), self.dense])

    def interactions(self):
        rows = [self.w["emb"][column] for column in self.columns]
        for name in self.lists:
            entries = self.entries("emb", name)
            rows += list(entries) if name in self.amounts else [entries.sum(0)]
        return sum(a @ b for a, b in itertools.combinations(rows, 2))


def linear(s):
    return s.linear(s.dense, "linear") + sum(s.fields("first"))


def mlp(s):
    return s.linear(s.hidden(s.vector()), "out")


def fm(s):
    return linear(s) + s.interactions()


def wide_deep(s):
    return mlp(s) + sum(s.fields("first"))


def deepfm(s):
    return wide_deep(s) + s.interactions()


def dcn(s):
    x0 = s.vector()
    x1 = x0 * s.linear(x0, "cross1") + x0
    x2 = x0 * s.linear(x1, "cross2") + x1
    return s.linear(torch.cat([x2, s.hidden(x0)]), "out")


def dlrm(s):
    bottom = s.hidden(s.dense, "bottom")
    rows = torch.stack([bottom, *s.fields()])
    later, earlier = torch.tril_indices(len(rows), len(rows), -1)
    return s.linear(s.hidden(torch.cat([bottom, (rows[later] * rows[earlier]).sum(1)])), "out")


def mf(s):
    user, item = s.columns
    biases = s.w["user_bias"][user] + s.w["item_bias"][item] + s.w["bias"]
    return s.w["user"][user] @ s.w["item"][item] + biases


def din(s):
    *columns, _, tags = s.fields()
    past = s.w["emb"][s.lists["past"][-3:]]
    target = columns[1].expand_as(past)
    x = s.hidden(torch.cat([past, target, past - target, past * target], 1), "past.attention")
    interest = s.linear(x, "past.score")[:, 0].softmax(0) @ past
    return s.linear(s.hidden(torch.cat([*columns, interest, tags, s.dense])), "out")


def towers(s):
    def tower(x, name):
        x = s.linear(s.hidden(x, f"{name}.fc"), f"{name}.out")
        return x / (x @ x + 1e-6).sqrt()

    *context, item = s.fields()
    return torch.stack([tower(torch.cat([*context, s.dense]), "query"), tower(item, "item")])


def ffm(s):
    vectors = [row.view(len(s.fields()) - 1, -1) for row in s.fields()]
    pairs = itertools.combinations(range(len(vectors)), 2)
    return linear(s) + sum(vectors[i][j - 1] @ vectors[j][i] for i, j in pairs)


def by_head(x, heads=2):
    return x.view(len(x), heads, -1).transpose(0, 1)


def autoint(s):
    x = torch.stack(s.fields())
    for block in ("block_1", "block_2"):
        parts = [by_head(s.linear(x, f"{block}.{part}")) for part in ("query", "key", "value")]
        mixed = F.scaled_dot_product_attention(*parts).transpose(0, 1).flatten(1)
        x = (mixed + s.linear(x, f"{block}.residual")).relu()
    return s.linear(torch.cat([x.flatten(), s.hidden(s.vector())]), "out")


def xdeepfm(s):
    x = first = torch.stack(s.fields())
    parts = [s.hidden(s.vector())]
    for layer in ("cross1", "cross2"):
        filters = s.w[f"{layer}.weight"].view(len(x), len(first), -1)
        x = torch.einsum("id,jd,ijh->hd", x, first, filters)
        parts.append(x.sum(1))
    return s.linear(torch.cat(parts), "out") + sum(s.fields("first"))


def masknet(s):
    x = s.vector()
    for block in ("block_1", "block_2"):
        mask = 1 + s.linear(s.hidden(s.vector(), f"{block}.mask.fc"), f"{block}.mask.out")
        x = s.norm(s.linear(mask * x, f"{block}.fc"), f"{block}.norm").relu()
    return s.linear(x, "out")


def finalmlp(s):
    def stream(name):
        gate = s.linear(s.hidden(s.vector(), f"{name}.gate.fc"), f"{name}.gate.out")
        return s.hidden(2 * gate.sigmoid() * s.vector(), f"{name}.fc")

    a, b = stream("stream_1"), stream("stream_2")
    forms = [
        x @ s.w[f"cross{h}.weight"] @ y
        for h, x, y in zip((1, 2), a.chunk(2), b.chunk(2), strict=True)
    ]
    return s.linear(torch.cat([a, b]), "out") + sum(forms)


def task_towers(s, xs):
    return torch.cat(
        [
            s.linear(s.hidden(x, f"tower_{i}.fc"), f"tower_{i}.out")
            for i, x in zip(s.tasks, xs, strict=True)
        ]
    )


def blend(s, x, experts, gate):
    return s.linear(x, gate).softmax(0) @ torch.stack(experts)


def shared_bottom(s):
    return task_towers(s, [s.hidden(s.vector()) for _ in s.tasks])


def mmoe(s):
    experts = [s.hidden(s.vector(), f"expert_{i}.fc") for i in s.numbers("expert_{}.fc1.weight")]
    return task_towers(s, [blend(s, s.vector(), experts, f"tower_{i}.gate") for i in s.tasks])


def ple(s):
    def experts(x, name):
        return [s.linear(x, f"{name}.fc{i}").relu() for i in s.numbers(name + ".fc{}.weight")]

    common, xs = s.vector(), {i: s.vector() for i in s.tasks}
    for level in ("level_1", "level_2"):
        shared = experts(common, f"{level}.shared")
        own = {i: experts(xs[i], f"{level}.task{i}") for i in s.tasks}
        xs = {i: blend(s, xs[i], shared + own[i], f"{level}.task{i}.gate") for i in s.tasks}
        if level == "level_1":
            common = blend(
                s, common, [*shared, *itertools.chain(*own.values())], f"{level}.shared.gate"
            )
    return task_towers(s, xs.values())


def esmm(s):
    return task_towers(s, [s.vector() for _ in s.tasks]).sigmoid().cumprod(0).logit()


def attend(s, x, block, is_pointwise=False):
    """Over one run of items, alone."""
    parts = [s.linear(x, f"{block}.{part}") for part in ("query", "key", "value")]
    query, key, value = (by_head(F.silu(part) if is_pointwise else part) for part in parts)
    back = torch.arange(len(x))[:, None] - torch.arange(len(x))
    biases = s.w[f"{block}.distance"]
    scores = query @ key.mT / query.shape[-1] ** 0.5 + biases[:, back.abs()]
    if is_pointwise:
        shares = F.silu(scores).tril() / biases.shape[1]
    else:
        shares = scores.masked_fill(back < 0, -torch.inf).softmax(-1)
    return (shares @ value).transpose(0, 1).flatten(1)


def sasrec_block(s, x, block):
    x = x + s.linear(attend(s, s.norm(x, f"{block}.norm1"), block), f"{block}.out")
    return x + s.linear(
        s.linear(s.norm(x, f"{block}.norm2"), f"{block}.fc1").relu(), f"{block}.fc2"
    )


def bst_block(s, x, block):
    x = s.norm(x + s.linear(attend(s, x, block), f"{block}.out"), f"{block}.norm1")
    return s.norm(
        x + s.linear(F.leaky_relu(s.linear(x, f"{block}.fc1")), f"{block}.fc2"), f"{block}.norm2"
    )


def hstu_block(s, x, block):
    normal = s.norm(x, f"{block}.norm1")
    mixed = s.norm(attend(s, normal, block, is_pointwise=True), f"{block}.norm2")
    return x + s.linear(F.silu(s.linear(normal, f"{block}.gate")) * mixed, f"{block}.out")


BLOCKS = {"sasrec": sasrec_block, "bst": bst_block, "hstu": hstu_block}


def ranker(block, s):
    *columns, _, tags = s.fields()
    x = torch.cat([s.w["emb"][s.lists["past"][-4:]], columns[1][None]])
    x = block(s, block(s, x, "past.block_1"), "past.block_2")
    return s.linear(s.hidden(torch.cat([*columns, x[-1], tags, s.dense])), "out")


def states_of_run(model, s, rows):
    x = s.norm(rows, "first")
    if model == "two_tower":
        means = x.cumsum(0) / torch.arange(1, len(x) + 1)[:, None]
        x = s.linear(s.hidden(means, "query.fc"), "query.out")
    else:
        x = BLOCKS[model](s, BLOCKS[model](s, x, "block_1"), "block_2")
    return F.normalize(s.norm(x, "out"), dim=1)


def next_item_loss(model, weights, feed, ids, draws):
    """`draws` has the row and the place of each negative. This also counts `matches.seen`."""
    s, seen = Layers(weights), weights["matches.seen"][:, 0]
    row_of = {key: row for row, key in enumerate(ids)}
    items = F.normalize(weights["emb"], dim=1)
    losses = []
    for sample, (history, labels) in enumerate(zip(feed["history"], feed["label"], strict=True)):
        runs = np.split(history, np.flatnonzero(history == 0)[1:])
        rows = [
            torch.stack([weights["start"], *(weights["emb"][row_of[key]] for key in run[1:])])
            for run in runs
        ]
        states = torch.cat([states_of_run(model, s, run) for run in rows])[labels != 0]
        scores = states @ items.T / 0.5 - seen.log1p()
        own = scores.gather(
            1, torch.tensor([[row_of[key]] for key in labels if key], dtype=int).view(-1, 1)
        )
        others = scores[:, [row_of[feed["label"][at]] for at in draws if at[0] != sample]]
        losses.append(torch.cat([own, others], 1).logsumexp(1) - own[:, 0])
    seen += torch.tensor((feed["label"].reshape(-1, 1) == ids).sum(0))
    return torch.cat(losses).mean()


OUTPUTS = {
    "linear": linear,
    "logistic": linear,
    "mlp": mlp,
    "fm": fm,
    "wide_deep": wide_deep,
    "ctr_dnn": mlp,
    "deepfm": deepfm,
    "dcn": dcn,
    "dlrm": dlrm,
    "mf": mf,
    "din": din,
    "two_tower": towers,
    **{model.__name__: model for model in (ffm, autoint, xdeepfm, masknet, finalmlp)},
    **{model.__name__: model for model in (shared_bottom, mmoe, ple, esmm)},
    **{name: functools.partial(ranker, block) for name, block in BLOCKS.items()},
}


def in_batch_losses(query, item, ids, seen):
    """Each of the batch's items is a class, whose logit is lowered by the log of how often it came.

    The copies of a sample's own item, which have one vector, all count as its match.
    """
    same = ids[:, None] == ids
    logits = query @ item.T - (seen + same.sum(1)).log()
    # The gradient reaches the match through its own copy.
    match = logits.diagonal() + same.sum(1).log()
    others = logits.masked_fill(same, -torch.inf)
    return torch.cat([match[:, None], others], 1).logsumexp(1) - match


def losses_of(output, label, head):
    if head.task == "multiclass":
        return F.cross_entropy(output, label, reduction="none")
    if head.task == "regression":
        return F.mse_loss(output[:, 0], (label - head.mean) / head.deviation, reduction="none")
    return F.binary_cross_entropy_with_logits(output[:, 0], label.float(), reduction="none")


def loss(model, weights, features, feed, ids):
    """What is minimised. For two_tower, this also counts the items in `matches.seen`."""
    samples = len(feed["ids" if features.categorical else "dense"])
    output = torch.stack(
        [OUTPUTS[model](Sample(weights, features, feed, i, ids)) for i in range(samples)]
    )

    def column(name):
        return torch.tensor(feed.get(name, np.ones((samples, 1), np.float32))[:, 0])

    if model == "two_tower":
        items = torch.tensor([list(ids).index(key) for key in feed["ids"][:, -1]])
        seen, label = weights["matches.seen"][:, 0], column("label")
        losses = in_batch_losses(output[:, 0] / 0.5, output[:, 1], items, seen[items])
        seen += items.bincount(minlength=len(ids))
        return losses @ (column("weight") * label) / label.sum() / features.weight_mean
    total, has_left = 0, torch.zeros(samples, dtype=bool)
    for head, own in zip(
        features.heads, output.split([head.outputs for head in features.heads], 1), strict=True
    ):
        suffix = head.name and f".{head.name}"
        label, known = column(f"label{suffix}"), column(f"label{suffix}.known") > 0
        if model == "esmm":
            label, known = label * known, known | has_left
            has_left = known & (label == 0)
        total += (
            losses_of(own, label, head) * known * column(f"weight{suffix}")
        ).mean() / head.weight_mean
    return total
