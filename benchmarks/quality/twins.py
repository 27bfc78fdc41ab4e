"""Cleave's newer models in PyTorch, with the same default sizes. Nothing here uses Cleave."""

import torch
from torch import nn
from torch.nn import functional as F

DIM = 16
LABELS = 2  # of the models with several


def network(width, *hidden):
    layers = nn.Sequential()
    for units in hidden:
        layers.extend([nn.Linear(width, units), nn.ReLU()])
        width = units
    return layers


def table(rows, dim, deviation=0.01, **options):
    layer = nn.Embedding(rows, dim, sparse=True, **options)
    nn.init.normal_(layer.weight, std=deviation)
    return layer


class Ranker(nn.Module):
    """Subclasses have `build`, and `logits` of the rows and of all features side by side."""

    def __init__(self, ids, fields, numbers):
        super().__init__()
        self.ids, self.fields, self.width = ids, fields, fields * DIM + numbers
        self.rows = table(ids, DIM)
        self.first = None
        self.build()

    def forward(self, ids, numbers):
        rows = self.rows(ids)
        logits = self.logits(rows, torch.cat([rows.flatten(1), numbers], 1))
        return logits if self.first is None else logits + self.first(ids).sum(1)


class FFM(nn.Module):
    def __init__(self, ids, fields, numbers):
        super().__init__()
        self.rows, self.first = table(ids, (fields - 1) * 4), table(ids, 1, 0)
        self.linear = nn.Linear(numbers, 1)
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)
        i, j = torch.tril_indices(fields, fields, -1)
        self.places = i * (fields - 1) + j, j * (fields - 1) + i - 1

    def forward(self, ids, numbers):
        vectors = self.rows(ids).view(len(ids), -1, 4)
        later, earlier = (vectors.index_select(1, places) for places in self.places)
        return (
            (later * earlier).sum((1, 2))[:, None] + self.first(ids).sum(1) + self.linear(numbers)
        )


def by_head(x, heads):
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


class AutoInt(Ranker):
    def build(self):
        self.blocks = nn.ModuleList(nn.Linear(DIM, 4 * DIM, bias=False) for _ in range(2))
        self.deep = network(self.width, 256, 128)
        self.out = nn.Linear(self.fields * DIM + 128, 1)

    def logits(self, rows, x):
        for block in self.blocks:
            *parts, kept = block(rows).chunk(4, 2)
            mixed = F.scaled_dot_product_attention(*(by_head(part, 2) for part in parts))
            rows = (mixed.transpose(1, 2).flatten(2) + kept).relu()
        return self.out(torch.cat([rows.flatten(1), self.deep(x)], 1))


class XDeepFM(Ranker):
    def build(self):
        self.first = table(self.ids, 1, 0)
        self.maps = nn.ModuleList(
            nn.Linear(n * self.fields, 16, bias=False) for n in (self.fields, 16)
        )
        self.deep, self.out = network(self.width, 256, 128), nn.Linear(128 + 32, 1)

    def logits(self, rows, x):
        parts = [self.deep(x)]
        maps = first = rows.mT.contiguous()
        for layer in self.maps:
            maps = layer((maps[..., None] * first[:, :, None]).flatten(2))
            parts.append(maps.sum(1))
        return self.out(torch.cat(parts, 1))


class MaskNet(Ranker):
    def build(self):
        widths = (self.width, 128)
        self.masks = nn.ModuleList(network(self.width, 64).append(nn.Linear(64, n)) for n in widths)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(n, 128, bias=False), nn.LayerNorm(128), nn.ReLU())
            for n in widths
        )
        self.out = nn.Linear(128, 1)

    def logits(self, rows, x):
        hidden = x
        for mask, block in zip(self.masks, self.blocks, strict=True):
            hidden = block(hidden * (1 + mask(x)))
        return self.out(hidden)


class FinalMLP(Ranker):
    def build(self):
        self.gates = nn.ModuleList(
            network(self.width, 64).append(nn.Linear(64, self.width)) for _ in range(2)
        )
        self.streams = nn.ModuleList(network(self.width, 128, 64) for _ in range(2))
        self.forms, self.out = nn.Parameter(torch.zeros(4, 16, 16)), nn.Linear(128, 1)

    def logits(self, rows, x):
        a, b = (
            stream(2 * gate(x).sigmoid() * x)
            for gate, stream in zip(self.gates, self.streams, strict=True)
        )
        formed = torch.einsum("bhi,hij->bhj", a.view(-1, 4, 16), self.forms).flatten(1)
        return self.out(torch.cat([a, b], 1)) + (formed * b).sum(1, keepdim=True)


class Towers(nn.ModuleList):
    def __init__(self, width, *hidden):
        super().__init__(
            network(width, *hidden).append(nn.Linear(hidden[-1], 1)) for _ in range(LABELS)
        )

    def forward(self, xs):
        return torch.cat([tower(x) for tower, x in zip(self, xs, strict=True)], 1)


class Gate(nn.Linear):
    def __init__(self, width, experts):
        super().__init__(width, experts, bias=False)

    def forward(self, x, experts):
        return (super().forward(x).softmax(1)[..., None] * torch.stack(experts, 1)).sum(1)


class SharedBottom(Ranker):
    def build(self):
        self.bottom, self.towers = network(self.width, 256, 128), Towers(128, 64)

    def logits(self, rows, x):
        return self.towers([self.bottom(x)] * LABELS)


class MMoE(Ranker):
    def build(self):
        self.experts = nn.ModuleList(network(self.width, 128, 64) for _ in range(4))
        self.gates = nn.ModuleList(Gate(self.width, 4) for _ in range(LABELS))
        self.towers = Towers(64, 64)

    def logits(self, rows, x):
        experts = [expert(x) for expert in self.experts]
        return self.towers([gate(x, experts) for gate in self.gates])


class PLE(Ranker):
    def build(self):
        levels = ((self.width, 128), (128, 64))
        self.experts = nn.ModuleList(
            nn.ModuleList(network(*sizes) for _ in range(2 + LABELS)) for sizes in levels
        )
        self.gates = nn.ModuleList(
            nn.ModuleList(Gate(width, 3) for _ in range(LABELS)) for width, _ in levels
        )
        self.common, self.towers = Gate(self.width, 2 + LABELS), Towers(64, 64)

    def logits(self, rows, x):
        xs = [x] * LABELS
        for level, (experts, gates) in enumerate(zip(self.experts, self.gates, strict=True)):
            views = [expert(own) for expert, own in zip(experts, [x, x, *xs], strict=True)]
            xs = [gate(xs[i], [*views[:2], views[2 + i]]) for i, gate in enumerate(gates)]
            x = self.common(x, views) if level == 0 else None
        return self.towers(xs)


class ESMM(Ranker):
    def build(self):
        self.towers = Towers(self.width, 128, 64)

    def logits(self, rows, x):
        first, second = self.towers([x] * LABELS).chunk(2, 1)
        return torch.cat([first, (first.sigmoid() * second.sigmoid()).logit(1e-7)], 1)


MULTI_TASK = {"shared_bottom": SharedBottom, "mmoe": MMoE, "ple": PLE, "esmm": ESMM}
RANKERS = {
    "ffm": FFM,
    "autoint": AutoInt,
    "xdeepfm": XDeepFM,
    "masknet": MaskNet,
    "finalmlp": FinalMLP,
} | MULTI_TASK
