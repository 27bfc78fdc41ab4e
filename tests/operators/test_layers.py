"""Layers with weights or running figures train and predict as PyTorch's do, also in ONNX."""

import numpy as np
import onnxruntime
import pytest

import cleave
from cleave import nn, optim

pytestmark = pytest.mark.peers
torch = pytest.importorskip("torch")
functional = torch.nn.functional


def by_channel(layer, x):
    return layer(x.flatten(0, 1)).reshape(x.shape)


def dice(layer, x):
    share = torch.sigmoid(by_channel(layer, x))
    return share * x + (1 - share) * layer.alpha * x


def dice_layer():
    layer = torch.nn.BatchNorm1d(4, eps=1e-8, affine=False)
    layer.alpha = torch.nn.Parameter(torch.zeros(4))
    return layer


def attention(_, x):
    heads = x.unflatten(2, (2, 2)).transpose(1, 2)
    mixed = functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    return mixed.transpose(1, 2).flatten(2)


def choices(_, x):
    greatest = torch.where(x > 0, x.amax(1, keepdim=True), x.cumsum(1)).clamp(-1, 1.5)
    return functional.normalize(functional.silu(greatest) + functional.leaky_relu(x) ** 3, dim=-1)


def our_choices(x, name):
    greatest = nn.clip(nn.where(x > 0, nn.max(x, 1, keepdims=True), nn.cumsum(x, 1)), -1, 1.5)
    return nn.normalize(nn.silu(greatest) + nn.leaky_relu(x) ** 3, name=name)


LAYERS = {
    "batch_norm": (nn.batch_norm, lambda: torch.nn.BatchNorm1d(4), by_channel),
    "dice": (nn.dice, dice_layer, dice),
    "prelu": (nn.prelu, lambda: torch.nn.PReLU(4), by_channel),
    "rms_norm": (nn.rms_norm, lambda: torch.nn.RMSNorm(4, 1e-6), lambda layer, x: layer(x)),
    "gru": (
        lambda x, name: nn.gru(x, 4, name=name),
        lambda: torch.nn.GRU(4, 4, batch_first=True),
        lambda layer, x: layer(x)[0],
    ),
    "attention": (
        lambda x, name: nn.attention(x, x, x, heads=2, causal=True, name=name),
        torch.nn.Identity,
        attention,
    ),
    "choices": (our_choices, torch.nn.Identity, choices),
}


@pytest.mark.parametrize("trainers", [1, 3])
@pytest.mark.parametrize("layer", LAYERS)
def test_weights_and_predictions_are_pytorchs(layer, trainers, tmp_path):
    build, make_twin, apply = LAYERS[layer]
    with cleave.Program(seed=1) as program:
        y = build(cleave.input("x", [None, 3, 4]) @ cleave.parameter("w", [4, 4]), name="y")
        optim.SGD(0.5).minimize(nn.mean(nn.squared_error(y, cleave.input("wanted", [None, 3, 4]))))
    twin, w = make_twin(), torch.zeros(4, 4, requires_grad=True)
    tensors = {f"y.{name.removesuffix('_l0')}": x for name, x in twin.state_dict().items()}
    tensors = {name: x for name, x in tensors.items() if x.ndim > 0} | {"w": w.data}
    optimizer = torch.optim.SGD([w, *twin.parameters()], 0.5)
    batches = np.random.default_rng(0).normal(size=(5, 2, 10, 3, 4)).astype(np.float32)

    with cleave.Trainer(program, replicas=trainers) as trainer:
        for name, tensor in tensors.items():
            tensor.copy_(torch.from_numpy(trainer.read(name)))
        for x, wanted in batches:
            trainer.step({"x": x, "wanted": wanted})
            optimizer.zero_grad()
            functional.mse_loss(apply(twin, torch.tensor(x) @ w), torch.tensor(wanted)).backward()
            optimizer.step()
        for name, tensor in tensors.items():
            np.testing.assert_allclose(trainer.read(name), tensor, 1e-4, 1e-5, err_msg=name)
        predicted = trainer.predict({"x": x}, fetch=["y"])["y"]
        trainer.save(tmp_path / "saved")

    cleave.export_onnx(tmp_path / "saved", tmp_path / "model.onnx", fetch=["y"])
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x})
    for ours in (predicted, exported):
        np.testing.assert_allclose(
            ours, apply(twin.eval(), torch.tensor(x) @ w).detach(), 1e-4, 1e-5
        )
