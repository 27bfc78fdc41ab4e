"""The same models in PyTorch, and linear ones in scikit-learn. Nothing here uses Cleave."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
import twins
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import OneHotEncoder
from torch import nn
from torch.nn import functional

DIM = 16
BATCH = 256


@dataclass
class Table:
    """The training rows, followed by the test rows."""

    categories: pd.DataFrame
    numbers: pd.DataFrame
    labels: pd.Series | pd.DataFrame  # of several, the last is scored
    training_rows: int


def _read(train, test, **options):
    frames = [pd.read_csv(path, **options) for path in [train, *test]]
    return pd.concat(frames, ignore_index=True), len(frames[0])


def _standard(numbers, training_rows):
    known = numbers[:training_rows]
    return (numbers - known.mean()) / known.std().replace(0, 1)


def criteo(train, test):
    frame, rows = _read(train, test, sep="\t", header=None)
    counts = frame.iloc[:, 1:14].fillna(0)
    return Table(frame.iloc[:, 14:], np.sign(counts) * np.log1p(counts.abs()), frame[0], rows)


def avazu(train, test):
    first = pd.read_csv(train)
    frame = pd.concat([first, *(pd.read_csv(path, names=first.columns) for path in test)])
    return Table(frame.drop(columns=["id", "click"]), frame[[]], frame["click"], len(first))


def adult(train, test):
    frame, rows = _read(train, test, header=None, skipinitialspace=True, comment="|")
    labels = frame.pop(14).str.startswith(">")
    numbers = frame.select_dtypes("number")
    return Table(frame.drop(columns=numbers.columns), _standard(numbers, rows), labels, rows)


def movielens(train, test):
    frame, rows = _read(train, test)
    return Table(frame[["userId", "movieId"]], frame[[]], frame["rating"], rows)


def likes(train, test):
    """MovieLens with two labels, of which the second follows the first."""
    frame, rows = _read(train, test)
    return Table(frame[["userId", "movieId"]], frame[[]], frame[["liked", "loved"]], rows)


def housing(train, test):
    frame, rows = _read(train, test, sep=r"\s+", header=None)
    return Table(frame[[]], _standard(frame.iloc[:, :-1], rows), frame[13], rows)


def mnist(train, test):
    frame, rows = _read(train, test, header=None)
    pixels = frame.iloc[:, :-1]
    known = pixels[:rows].to_numpy()
    return Table(frame[[]], (pixels - known.mean()) / known.std(), frame[784], rows)


class Model(nn.Module):
    """A deepfm, an mlp, an mf or a linear model."""

    def __init__(self, name, ids, fields, numbers, outputs):
        super().__init__()
        self.name = name
        self.rows = nn.Embedding(ids, DIM, sparse=True)
        self.first = nn.Embedding(ids, 1, sparse=True)
        nn.init.normal_(self.rows.weight, std=0.01)
        nn.init.zeros_(self.first.weight)
        self.bias = nn.Parameter(torch.zeros(1))
        width = fields * DIM + numbers
        self.layers = nn.Sequential()
        for hidden in {"deepfm": [256, 128], "mlp": [128, 64]}.get(name, []):
            self.layers.extend([nn.Linear(width, hidden), nn.ReLU()])
            width = hidden
        self.layers.append(nn.Linear(width, outputs))

    def forward(self, ids, numbers):
        rows = self.rows(ids)
        deep = self.layers(torch.cat([rows.flatten(1), numbers], 1))
        if self.name in ("mlp", "linear"):
            return deep
        pairs = (rows.sum(1).square() - rows.square().sum(1)).sum(1, keepdim=True) / 2
        return self.first(ids).sum(1) + pairs + (self.bias if self.name == "mf" else deep)


def score(table, model, metric, epochs, rate, seed):
    """Trains with Adagrad, and gives the test rows' auc, rmse or accuracy."""
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    torch.sparse.check_sparse_tensor_invariants.disable()
    ids = torch.zeros(table.categories.shape, dtype=torch.int64)
    count = 0
    for i, (_, column) in enumerate(table.categories.items()):
        codes, values = pd.factorize(column, use_na_sentinel=False)
        ids[:, i] = torch.tensor(codes + count)
        count += len(values)
    numbers = torch.tensor(table.numbers.to_numpy(np.float32))
    labels = torch.tensor(table.labels.to_numpy(np.float32))
    outputs = int(labels.max()) + 1 if metric == "accuracy" else 1
    sizes = count, ids.shape[1], numbers.shape[1]
    net = twins.RANKERS[model](*sizes) if model in twins.RANKERS else Model(model, *sizes, outputs)
    rows = table.training_rows
    mean, deviation = labels[:rows].mean(), labels[:rows].std()

    optimizer = torch.optim.Adagrad(net.parameters(), rate)
    for _ in range(epochs):
        for batch in torch.randperm(rows).split(BATCH):
            output = net(ids[batch], numbers[batch]).squeeze(1)
            if metric == "auc":
                loss = functional.binary_cross_entropy_with_logits(output, labels[batch])
            elif metric == "rmse":
                loss = functional.mse_loss(output, (labels[batch] - mean) / deviation)
            else:
                loss = functional.cross_entropy(output, labels[batch].long())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    output, truth = net(ids[rows:], numbers[rows:]).squeeze(1).detach(), labels[rows:]
    if metric == "auc":
        return roc_auc_score(*(each.view(len(truth), -1)[:, -1] for each in (truth, output)))
    if metric == "rmse":
        return functional.mse_loss(output * deviation + mean, truth).sqrt().item()
    return (output.argmax(1) == truth).float().mean().item()


def linear_score(table, metric):
    """The test score of a linear model on one-hot categories, whose penalty a holdout chooses."""
    parts = [sparse.csr_matrix(table.numbers.to_numpy(float))]
    if table.categories.shape[1]:
        parts.append(OneHotEncoder().fit_transform(table.categories.fillna("").astype(str)))
    x, y = sparse.hstack(parts).tocsr(), pd.DataFrame(table.labels).iloc[:, -1].to_numpy()

    def fitted_score(penalty, train, test):
        if metric == "rmse":
            errors = Ridge(penalty).fit(x[train], y[train]).predict(x[test]) - y[test]
            return np.sqrt(np.mean(errors**2))
        model = LogisticRegression(C=1 / penalty, max_iter=1000).fit(x[train], y[train])
        if metric == "auc":
            return roc_auc_score(y[test], model.decision_function(x[test]))
        return model.score(x[test], y[test])

    train, test = np.split(np.arange(len(y)), [table.training_rows])
    holdout, rest = np.split(np.random.default_rng(0).permutation(train), [len(train) // 5])
    best = min if metric == "rmse" else max
    penalty = best([1, 3, 10, 30], key=lambda penalty: fitted_score(penalty, rest, holdout))
    return fitted_score(penalty, train, test)
