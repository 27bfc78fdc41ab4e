"""Ranking models that others wrote, each behind the same inputs and loss."""

from unittest import mock

import numpy as np
import torch
from torch_rechub.basic import features
from torch_rechub.models import multi_task, ranking

# On import it starts a thread that asks the network for its latest version.
with mock.patch("threading.Thread.start"):
    from deepctr_torch import inputs, models

FIELDS, NUMBERS, DIM = 6, 3, 8


class Trained(torch.nn.Module):
    def __init__(self, model, arrange):
        super().__init__()
        self.model, self.arrange = model, arrange

    def forward(self, ids, x, label):
        prediction = self.model(self.arrange(ids, x))
        prediction = prediction[:, None] if prediction.dim() == 1 else prediction
        loss = torch.nn.functional.binary_cross_entropy(prediction, label.expand_as(prediction))
        return {"loss": loss, "prediction": prediction}


def by_name(ids, x):
    columns = {f"c{i}": column for i, column in enumerate(ids.unbind(1))}
    return (
        columns | {f"n{i}": column for i, column in enumerate(x.unbind(1))} | {"past": ids[:, 2:]}
    )


def rechub(rows, dim, width):
    sparse = [features.SparseFeature(f"c{i}", rows, dim) for i in range(FIELDS)]
    dense = [features.DenseFeature(f"n{i}") for i in range(NUMBERS)]
    both, tasks = sparse + dense, ["classification"] * 2

    def mlp(activation="relu"):
        return {"dims": [width, width // 2], "activation": activation}

    towers = [mlp(), mlp()]
    past = features.SequenceFeature("past", rows, dim, pooling="concat", shared_with="c0")
    behaviour = sparse[1:2], [past], sparse[:1]
    return {
        "WideDeep": lambda: ranking.WideDeep(dense, sparse, mlp("dice")),
        "DeepFM": lambda: ranking.DeepFM(both, sparse, mlp("prelu")),
        "DCN": lambda: ranking.DCN(both, 2, mlp()),
        "DCNv2": lambda: ranking.DCNv2(both, 2, mlp(), low_rank=4, num_experts=2),
        "EDCN": lambda: ranking.EDCN(sparse, 2, mlp()),
        "FiBiNet": lambda: ranking.FiBiNet(sparse, mlp()),
        "AFM": lambda: ranking.AFM(sparse, dim),
        "AutoInt": lambda: ranking.AutoInt(sparse, dense, 2, mlp_params=mlp()),
        "DIN": lambda: ranking.DIN(*behaviour, {"dims": [width]}, {"dims": [8]}),
        "BST": lambda: ranking.BST(*behaviour, mlp(), nhead=2, dropout=0),
        "SharedBottom": lambda: multi_task.SharedBottom(both, tasks, mlp(), towers),
        "MMOE": lambda: multi_task.MMOE(both, tasks, 3, mlp(), towers),
        "PLE": lambda: multi_task.PLE(both, tasks, 1, 1, 1, mlp(), towers),
        "ESMM": lambda: multi_task.ESMM(sparse[:3], sparse[3:], mlp(), mlp()),
        "AITM": lambda: multi_task.AITM(both, 2, mlp(), towers),
    }


def deepctr(rows, dim, width):
    sparse = [inputs.SparseFeat(f"c{i}", rows, dim) for i in range(FIELDS)]
    both = sparse + [inputs.DenseFeat(f"n{i}", 1) for i in range(NUMBERS)]
    options = {"dnn_hidden_units": (width, width // 2), "init_std": 0.1}
    names = ("WDL", "DeepFM", "DCN", "DCNMix", "NFM", "AutoInt", "FiBiNET", "IFM", "DIFM")
    return {
        **{name: lambda name=name: getattr(models, name)(both, both, **options) for name in names},
        "xDeepFM": lambda: models.xDeepFM(both, both, cin_layer_size=(8, 4), **options),
        "PNN": lambda: models.PNN(both, **options),
        "AFM": lambda: models.AFM(sparse, sparse, init_std=0.1),
    }


LIBRARIES = {
    "rechub": (rechub, by_name),
    "deepctr": (deepctr, lambda ids, x: torch.cat([ids.float(), x], 1)),
}
NAMES = [f"{name}.{model}" for name, (each, _) in LIBRARIES.items() for model in each(2, 2, 2)]


def build(name, rows=20, dim=DIM, width=16):
    library, _, model = name.partition(".")
    each, arrange = LIBRARIES[library]
    torch.manual_seed(0)
    return Trained(each(rows, dim, width)[model](), arrange)


def feed_of(samples, rows=20, seed=0):
    random = np.random.default_rng([samples, seed])
    return {
        "ids": random.integers(rows, size=(samples, FIELDS)),
        "x": random.normal(size=(samples, NUMBERS)).astype(np.float32),
        "label": random.integers(2, size=(samples, 1)).astype(np.float32),
    }
