"""Cleave's sequence models in plain PyTorch, on rows that are packed as densely."""

import copy

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from twins import by_head, table

DIM, PLACES, DROPOUT, TEMPERATURE, NEGATIVES, BATCH, RATE = 128, 50, 0.4, 0.09, 1024, 32, 0.025


class Block(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.heads = kind, 4 if kind == "bst" else 1
        self.norm1, self.norm2 = nn.LayerNorm(DIM), nn.LayerNorm(DIM)
        self.parts, self.out = (
            nn.Linear(DIM, (4 if kind == "hstu" else 3) * DIM),
            nn.Linear(DIM, DIM),
        )
        self.distance = nn.Parameter(torch.zeros(self.heads, PLACES))
        self.back = (torch.arange(PLACES)[:, None] - torch.arange(PLACES)).clamp(min=0)
        if kind != "hstu":
            activation = nn.LeakyReLU() if kind == "bst" else nn.ReLU()
            self.feed = nn.Sequential(
                nn.Linear(DIM, DIM), activation, nn.Linear(DIM, DIM), nn.Dropout(DROPOUT)
            )
        self.drop = nn.Dropout(DROPOUT)

    def attend(self, x, seen):
        bias = torch.where(seen[:, None], self.distance[:, self.back], -torch.inf)
        parts = (by_head(part, self.heads) for part in self.parts(x).chunk(3, 2))
        return self.drop(
            self.out(F.scaled_dot_product_attention(*parts, bias).transpose(1, 2).flatten(2))
        )

    def forward(self, x, seen):
        if self.kind == "sasrec":
            x = x + self.attend(self.norm1(x), seen)
            return x + self.feed(self.norm2(x))
        if self.kind == "bst":
            x = self.norm1(x + self.attend(x, seen))
            return self.norm2(x + self.feed(x))
        gate, query, key, value = F.silu(self.parts(self.norm1(x))).chunk(4, 2)
        shares = F.silu(query @ key.mT / DIM**0.5 + self.distance[:, self.back]) * (seen / PLACES)
        return x + self.out(self.drop(gate * self.norm2(shares @ value)))


class NextItem(nn.Module):
    """Items are numbered from 1."""

    def __init__(self, kind, items):
        super().__init__()
        self.rows = table(items + 1, DIM, 0.02)
        self.first, self.last, self.drop = nn.LayerNorm(DIM), nn.LayerNorm(DIM), nn.Dropout(DROPOUT)
        self.blocks = nn.ModuleList(Block(kind) for _ in range(1 if kind == "bst" else 2))
        self.register_buffer("counts", torch.zeros(items + 1))

    def states(self, history):
        run = (history == 0).cumsum(1)
        seen = (run[..., None] == run[:, None]).tril()
        x = self.drop(self.first(self.rows(history)))
        for block in self.blocks:
            x = block(x, seen)
        return F.normalize(self.last(x), dim=2)

    def forward(self, history, label, negatives, is_own):
        query = self.states(history) / TEMPERATURE
        match = (query * F.normalize(self.rows(label), dim=2)).sum(2) - self.counts[label].log1p()
        handicaps = self.counts[negatives].log1p() + is_own * 1e30
        others = query @ F.normalize(self.rows(negatives), dim=1).T - handicaps[:, None]
        losses = -torch.cat([match[..., None], others], 2).log_softmax(2)[..., 0]
        return (losses * (label != 0)).sum() / (label != 0).sum()

    def optimizer(self):
        fast = [block.distance for block in self.blocks]
        rest = [each for each in self.parameters() if all(each is not other for other in fast)]
        return torch.optim.Adagrad([{"params": rest}, {"params": fast, "lr": 10 * RATE}], RATE)

    def step(self, optimizer, history, label):
        rows, places = label.nonzero().T
        drawn = (
            torch.arange(NEGATIVES) * len(rows) // NEGATIVES + torch.randint(len(rows), ())
        ) % len(rows)
        is_own = torch.arange(len(label))[:, None] == rows[drawn]
        optimizer.zero_grad()
        self(history, label, label[rows[drawn], places[drawn]], is_own).backward()
        optimizer.step()
        self.counts.index_add_(0, label.flatten(), torch.ones(label.numel()))


def pack(runs):
    """Rows of runs that each start with a 0, and where among their places each run ends."""
    left = [[] for _ in range(PLACES)]
    for number, run in enumerate(runs):
        left[len(run)].append(number)
    places, ends = [], np.zeros(len(runs), int)
    while any(left):
        end = len(places) + PLACES
        for size in reversed(range(PLACES)):
            while left[size] and len(places) + size < end:
                number = left[size].pop()
                places += [0, *runs[number]]
                ends[number] = len(places) - 1
        places += [0] * (end - len(places))
    return torch.tensor(places).view(-1, PLACES), ends


def rows_to_learn(users):
    windows = [
        (items[max(last - PLACES + 1, 0) : last + 1], last < PLACES)
        for items in users
        for last in range(len(items) - 1, 0 if items[1:] else -1, 1 - PLACES)
    ]
    history, ends = pack([items[:-1] for items, _ in windows])
    label = np.zeros(history.numel(), int)
    for (items, is_first), end in zip(windows, ends, strict=True):
        label[end + 1 - len(items) : end + 1] = [items[0] * is_first, *items[1:]]
    return history, torch.tensor(label).view(-1, PLACES)


class Test:
    """Each user's last item, among all that the user had not had."""

    def __init__(self, users):
        users = [items for items in users if items[1:]]
        self.history, self.ends = pack([items[-PLACES:-1] for items in users])
        self.last = torch.tensor([items[-1] for items in users])
        self.had = [
            torch.tensor(
                [
                    (i, item)
                    for i, items in enumerate(users[first : first + 256])
                    for item in [0, *items[:-1]]
                ]
            ).T
            for first in range(0, len(users), 256)
        ]

    @torch.no_grad()
    def figures(self, net):
        net.eval()
        queries = torch.cat([net.states(rows) for rows in self.history.split(64)]).flatten(0, 1)[
            self.ends
        ]
        items, best = F.normalize(net.rows.weight, dim=1), []
        for some, (rows, had) in zip(queries.split(256), self.had, strict=True):
            scores = some @ items.T
            scores[rows, had] = -torch.inf
            best.append(scores.topk(10).indices)
        hits = (torch.cat(best) == self.last[:, None]).float().mean(0)
        net.train()
        return hits.sum().item(), (hits / torch.arange(2, 12).log2()).sum().item()


def train(kind, users, seed, epochs=100, patience=5):
    """The test's recall and NDCG at 10 at the best epoch, and the epochs that were run."""
    torch.manual_seed(seed)
    torch.sparse.check_sparse_tensor_invariants.disable()
    net = NextItem(kind, max(map(max, users)))
    optimizer = net.optimizer()
    history, label = rows_to_learn([items[:-2] or items[:1] for items in users])
    validation, best = Test([items[:-1] for items in users]), (-1, 0, None)
    for epoch in range(1, epochs + 1):
        for batch in torch.randperm(len(history)).tensor_split(-(-len(history) // BATCH)):
            net.step(optimizer, history[batch], label[batch])
        if (ndcg := validation.figures(net)[1]) > best[0]:
            best = ndcg, epoch, copy.deepcopy(net.state_dict())
        if epoch - best[1] >= patience:
            break
    net.load_state_dict(best[2])
    return *Test(users).figures(net), epoch
