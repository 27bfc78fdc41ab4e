"""The ready-made models in PyTorch, written from their papers, and a sample at a time."""

import itertools

import numpy as np
import torch
import torch.nn.functional as F


class Sample:
    """One sample of a feed, and the weights by name. Row i of a table belongs to `ids[i]`."""

    def __init__(self, weights, features, feed, index, ids):
        def rows_of(keys):
            return [list(ids).index(key) for key in keys]

        def entries(name):
            ragged = feed[name]
            return ragged.values[ragged.offsets[index] : ragged.offsets[index + 1]]

        self.w = weights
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

    def linear(self, x, name):
        return F.linear(x, self.w[f"{name}.weight"].T, self.w.get(f"{name}.bias"))

    def hidden(self, x, name="fc"):
        number = 1
        while f"{name}{number}.weight" in self.w:
            x = self.linear(x, f"{name}{number}").relu()
            number += 1
        return x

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


def loss(model, weights, features, feed, ids, trainers):
    """What is minimised. For two_tower, this also counts the items in `matches.seen`."""
    label = torch.tensor(feed["label"][:, 0])
    weight = torch.tensor(feed.get("weight", np.ones((len(label), 1), np.float32))[:, 0])
    output = torch.stack(
        [OUTPUTS[model](Sample(weights, features, feed, i, ids)) for i in range(len(label))]
    )
    if model == "two_tower":
        items = torch.tensor([list(ids).index(key) for key in feed["ids"][:, -1]])
        seen = weights["matches.seen"][:, 0]
        parts = zip(output.tensor_split(trainers), items.tensor_split(trainers), strict=True)
        losses = torch.cat([in_batch_losses(x[:, 0] / 0.5, x[:, 1], i, seen[i]) for x, i in parts])
        seen += items.bincount(minlength=len(ids))
        return losses @ (weight * label) / label.sum() / features.weight_mean
    if features.task == "multiclass":
        losses = F.cross_entropy(output, label, reduction="none")
    elif features.task == "regression":
        target = (label - features.label_mean) / features.label_deviation
        losses = F.mse_loss(output[:, 0], target, reduction="none")
    else:
        losses = F.binary_cross_entropy_with_logits(output[:, 0], label.float(), reduction="none")
    return (losses * weight).mean() / features.weight_mean
