"""A PyTorch module, as a program, ends with the weights that it would have in PyTorch."""

import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional
from twins import assert_trains_as_in_pytorch, tensors

import cleave
import cleave.torch as ct

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]


def feed_of(samples):
    random = np.random.default_rng(samples)
    ids = random.integers(10, size=(samples, 3))
    ids[:, 0] = ids[:, 0].clip(1)
    offsets = np.cumsum([0, *random.integers(4, size=samples)])
    return {
        "ids": ids,
        "lists": cleave.Ragged(random.integers(10, size=offsets[-1]), offsets),
        "x": random.normal(size=(samples, 4)).astype(np.float32),
        "label": random.integers(2, size=samples).astype(np.float32),
    }


FEEDS = [feed_of(samples) for samples in (12, 7, 16, 9)]


class Model(nn.Module):
    """`body(model, ids, lists, x)` gives four numbers for each sample."""

    def __init__(self, body, layer=nn.Identity):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.layer = body, layer()
        self.emb, self.head = nn.Embedding(10, 4, padding_idx=0), nn.Linear(4, 1)
        self.register_buffer("scale", torch.arange(4) / 4)
        self.register_buffer("large", torch.arange(10) + 2**40)

    def forward(self, ids, lists, x, label):
        logit = self.head(self.body(self, ids, lists, x) + x * self.scale).squeeze(1)
        loss = functional.binary_cross_entropy_with_logits(logit, label)
        return {"loss": loss, "prediction": logit.sigmoid()}


def on_rows(m, ids, lists, x):
    return m.layer(m.emb(ids)).mean(1)


def on_sums(m, ids, lists, x):
    return m.layer(m.emb(ids).sum(1) + x)


def encoded(m, ids, lists, x):
    return m.layer(m.emb(ids), src_key_padding_mask=ids == 0)[:, 0]


def attended(m, ids, lists, x):
    rows = m.emb(ids).transpose(0, 1)
    return m.layer(x[None], rows, rows, key_padding_mask=ids == 0)[0][0]


def masked(m, ids, lists, x):
    scores = torch.einsum("bld,bd->bl", m.emb(ids), x).masked_fill(~(ids > 0), -torch.inf)
    return (scores.softmax(-1).unsqueeze(1) @ m.emb(ids)).squeeze(1)


def indexed(m, ids, lists, x):
    rows = m.emb(ids)
    last = rows[torch.arange(ids.shape[0]), (ids != 0).sum(1) - 1]
    pairs = (rows[:, [0, 0, 1]] * rows[:, [1, 2, 2]]).flip(1).cumsum(1).max(1).values
    return torch.cat([last[:, ::2], *pairs.chunk(2, 1)[:1]], 1)


def activations(m, ids, lists, x):
    y = m.layer(x)
    names = ("relu", "gelu", "silu", "softplus", "leaky_relu", "elu", "hardtanh", "normalize")
    return sum(getattr(functional, name)(y) for name in names) / 8 + y.clamp(min=0.1).rsqrt() / 4


def tied(m, ids, lists, x):
    scores = m.emb(ids[:, 0]) @ m.emb.weight.T
    return functional.cross_entropy(scores / 4, ids[:, 1], reduction="none")[:, None] * x / 4


def taught(m, ids, lists, x):
    with torch.no_grad():
        target = m.layer(m.emb(ids).sum(1))
    return (m.emb(ids[:, 0]) - target).square() / 8 + m.layer.bias.detach()


def powers(m, ids, lists, x):
    return (m.layer(x) * (ids[:, :1] > 2)) ** torch.tensor([1.0, 2, 3, 0]) / 4


def losses(m, ids, lists, x):
    y, label = m.layer(x), ids[:, 1].clamp(max=3)
    weighted = functional.cross_entropy(y, label, m.scale + 1, ignore_index=2, reduction="none")
    divergence = functional.kl_div(y.log_softmax(1), x.softmax(1), reduction="none")
    return (weighted[:, None] + divergence) / 4


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


def bag(mode):
    def body(m, ids, lists, x):
        return m.layer(lists.values, lists.offsets) + m.layer(ids)

    return body, lambda: nn.EmbeddingBag(10, 4, mode=mode)


MODELS = {
    "layer norm": (on_rows, lambda: nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh())),
    "rms norm": (on_sums, lambda: nn.RMSNorm(4)),
    "batch norm": (on_sums, lambda: nn.Sequential(nn.BatchNorm1d(4), nn.PReLU(4))),
    "batch norm of channels": (on_rows, lambda: nn.Sequential(nn.BatchNorm1d(3), nn.Tanh())),
    "batch norm used twice": (
        lambda m, ids, lists, x: m.layer(m.emb(ids).sum(1)) * m.layer(x + 1),
        lambda: nn.BatchNorm1d(4, momentum=0.3),
    ),
    "convolution": (on_rows, lambda: nn.Conv1d(3, 2, 3, padding=1)),
    "encoder": (encoded, lambda: nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True)),
    "attention": (attended, lambda: nn.MultiheadAttention(4, 2)),
    "gru": (
        lambda m, ids, lists, x: m.layer(m.emb(ids))[0][:, -1],
        lambda: nn.GRU(4, 2, 2, batch_first=True, bidirectional=True),
    ),
    "mask": (masked,),
    "indexing": (indexed,),
    "activations": (activations, lambda: nn.Linear(4, 4)),
    "no_grad": (taught, lambda: nn.Linear(4, 4)),
    "frozen layers": (on_sums, lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5)).eval()),
    "powers": (powers, lambda: nn.Linear(4, 4)),
    "losses": (losses, lambda: nn.Linear(4, 4)),
    "tied weights": (tied,),
    "modes": (lambda m, ids, lists, x: m.emb(ids).sum(1) * (2 if m.training else 1),),
    **{f"bag {mode}": bag(mode) for mode in ("sum", "mean", "max")},
}


@pytest.mark.parametrize("name", MODELS)
def test_a_module_trains_as_in_pytorch(name):
    assert_trains_as_in_pytorch(Model(*MODELS[name]), FEEDS)


def test_a_checkpoint_serves_and_exports_without_dropout(tmp_path):
    module = Model(on_sums, lambda: nn.Sequential(nn.Dropout(0.5), nn.BatchNorm1d(4)))
    with cleave.Trainer(ct.to_program(module, FEEDS[0], cleave.optim.Adam(0.1))) as trainer:
        trainer.train(FEEDS)
        trainer.save(tmp_path / "saved")
    ct.read_into(module, cleave.Checkpoint(tmp_path / "saved"))
    cleave.export_onnx(tmp_path / "saved", tmp_path / "model.onnx")

    feed = feed_of(1)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (exported,) = session.run(None, {"ids": feed["ids"], "x": feed["x"]})

    np.testing.assert_allclose(
        exported, module.eval()(**tensors(feed))["prediction"].detach(), 1e-5
    )


def test_ids_are_not_rounded_on_their_way_through_sums_and_extremes():
    class OnIds(nn.Module):
        def forward(self, ids):
            most, place = ids.max(1)
            sums = {"sum": ids.sum(1), "cumsum": ids.cumsum(1)}
            return {"most": most, "place": place, "least": ids.amin(1), **sums}

    feed = {"ids": np.array([[1, 3, 2], [5, 5, -4]]) + 2**60}
    expected = OnIds()(**tensors(feed))

    results = cleave.Executor().run(ct.to_program(OnIds(), feed), feed, fetch=list(expected))

    assert {k: x.tolist() for k, x in results.items()} == {
        k: x.tolist() for k, x in expected.items()
    }


def test_an_embedding_on_the_meta_device_becomes_a_table_that_grows():
    module = Model(on_rows)
    module.emb = nn.Embedding(10**12, 4, device="meta")
    program = ct.to_program(module, FEEDS[0], cleave.optim.SGD(0.1))

    with cleave.Trainer(program) as trainer:
        trainer.step(feed_of(2) | {"ids": [[2**62, -5, 7], [7, 7, 8]]})
        assert trainer.row_count("emb.weight") == 4


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (
            lambda m, ids, lists, x: x.sort(1).values,
            r"aten.sort.*\n.*test_to_program.py:\d+: logit =",
        ),
        (lambda m, ids, lists, x: x * (m.large[ids[:, :1]] > 0), "integers beyond"),
        (lambda m, ids, lists, x: x.cumsum(0), "aten.cumsum.*along the batch"),
        (lambda m, ids, lists, x: x if x.sum() > 0 else -x, "torch.export cannot follow"),
        (lambda m, ids, lists, x: x * m.scale.add_(1), "changes 'scale'"),
        (
            lambda m, ids, lists, x: Reversed.apply(m.emb(ids[:, 0])),
            "Reversed, which has a backward",
        ),
    ],
)
def test_what_is_not_covered_is_refused(body, complaint):
    with pytest.raises(cleave.Error, match=complaint):
        ct.to_program(Model(body), FEEDS[0])


def test_the_recipe_in_the_docs_learns():
    page = (Path(__file__).parents[2] / "docs/modules.md").read_text()
    names = {}

    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)

    assert names["module"].eval()(**tensors(names["batches"][0]))["loss"] < 0.1
