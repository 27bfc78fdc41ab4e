"""Trains a module in PyTorch and as a program, and compares all that they hold and predict."""

import copy
from types import SimpleNamespace

import numpy as np
import torch

import cleave
import cleave.torch as ct

RATE = 0.1


def tensors(feed):
    def convert(x):
        if isinstance(x, cleave.Ragged):
            return SimpleNamespace(values=convert(x.values), offsets=convert(x.offsets[:-1]))
        return torch.tensor(x)

    return {name: convert(x) for name, x in feed.items()}


def assert_trains_as_in_pytorch(module, feeds):
    """The module gives "loss" and "prediction"."""
    start, twin = copy.deepcopy(module), copy.deepcopy(module)
    program = ct.to_program(module, feeds[0], cleave.optim.SGD(RATE))
    optimizer = torch.optim.SGD(twin.parameters(), RATE)
    for feed in feeds:
        optimizer.zero_grad()
        twin(**tensors(feed))["loss"].backward()
        optimizer.step()
    predicted = twin.eval()(**tensors(feeds[-1]))["prediction"].detach()
    pairs = zip(start.parameters(), twin.parameters(), strict=True)
    assert max((before - after).abs().max() for before, after in pairs) > 1e-3

    for trainers in (1, 2):
        with cleave.Trainer(program, replicas=trainers, pservers=trainers) as trainer:
            trainer.train(feeds)
            ct.read_into(ours := copy.deepcopy(start), trainer)
            prediction = trainer.predict(feeds[-1], "prediction")["prediction"]
        for name, expected in twin.state_dict().items():
            if not name.endswith("num_batches_tracked"):
                np.testing.assert_allclose(
                    ours.state_dict()[name], expected, 1e-4, 1e-5, err_msg=name
                )
        np.testing.assert_allclose(prediction, predicted, 1e-4, 1e-5)
