"""A small DLRM on generated clicks. Compare original.py with distributed.py."""

import torch
from torch import nn

import cleave.torch

SIZES, DIM, DENSE, BATCH, RATE = [5000, 300, 20], 8, 13, 256, 0.5


def make_table(size):
    rows = torch.randn(size, DIM) / DIM**0.5
    return cleave.torch.EmbeddingBag.from_pretrained(rows, optimizer=cleave.optim.SGD(RATE))


class Dlrm(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(map(make_table, SIZES))
        self.bottom = nn.Sequential(nn.Linear(DENSE, 32), nn.ReLU(), nn.Linear(32, DIM), nn.ReLU())
        self.pairs = tuple(torch.triu_indices(len(SIZES) + 1, len(SIZES) + 1, offset=1))
        width = DIM + len(self.pairs[0])
        self.top = nn.Sequential(nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, dense, ids):
        x = self.bottom(dense)
        vectors = torch.stack([x, *(table(ids[:, i]) for i, table in enumerate(self.tables))], 1)
        products = (vectors @ vectors.mT)[:, *self.pairs]
        return self.top(torch.cat([x, products], 1)).squeeze(1)


def draw_batch():
    dense = torch.rand(BATCH, DENSE)
    ids = torch.stack([torch.randint(size, (BATCH, 2)) for size in SIZES], 1)
    return dense, ids, torch.bernoulli(dense[:, 0] * (ids[:, -1, 0] % 2))


def train(steps):
    torch.manual_seed(0)
    model = Dlrm()
    optimizer = cleave.torch.DistributedOptimizer(torch.optim.SGD(model.parameters(), RATE))
    for _ in range(steps):
        dense, ids, clicks = (x[cleave.torch.rank() :: cleave.torch.size()] for x in draw_batch())
        optimizer.zero_grad()
        loss = nn.functional.binary_cross_entropy_with_logits(model(dense, ids), clicks)
        loss.backward()
        optimizer.step()
    print(f"loss {loss.item():.4f}")
    return model


if __name__ == "__main__":
    train(steps=200)
