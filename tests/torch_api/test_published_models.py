"""Models of torch-rechub and DeepCTR-Torch, unchanged, end with the weights that PyTorch gives."""

import pytest
import torch
from published import NAMES, build, feed_of
from twins import assert_trains_as_in_pytorch

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("name", NAMES)
def test_a_published_model_trains_as_in_pytorch(name):
    module = build(name)
    for layer in module.modules():
        if isinstance(layer, torch.nn.Embedding):
            torch.nn.init.normal_(layer.weight, std=0.3)  # a batch norm of tiny rows is unstable
        elif isinstance(layer, torch.nn.Dropout):
            layer.p = 0

    assert_trains_as_in_pytorch(module, [feed_of(samples) for samples in (48, 37, 64)])
