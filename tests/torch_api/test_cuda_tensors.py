"""PyTorch's CUDA tensors, which need a real GPU."""

import numpy as np
import pytest
import torch

import cleave
import cleave.torch
from support.clicks import batches, click_model

pytestmark = [
    pytest.mark.peers,
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU"),
]


def test_a_feed_follows_the_work_that_is_queued_on_its_stream():
    program, feed = click_model(), batches(0, 1)[0]
    expected = cleave.Executor().run(program, feed, "out")["out"]
    given = {name: torch.from_numpy(value).cuda() for name, value in feed.items()}
    with cleave.Trainer(program, device="cuda") as trainer, torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros(2, 6, device="cuda")
        torch.cuda._sleep(10**8)
        late += given["dense"].T
        out = torch.from_dlpack(trainer.step(given | {"dense": late.T}, "out")["out"])
        np.testing.assert_allclose(out.cpu(), expected, atol=1e-5)


def test_the_store_writes_any_layout_without_gaps():
    value = torch.arange(6.0, device="cuda").reshape(2, 3)
    with cleave.KVStore("device") as kv:
        kv.init("w", value)
        assert torch.equal(kv.pull("w", torch.zeros(3, 2, device="cuda").T), value)
        with pytest.raises(cleave.Error, match="no gaps"):
            kv.pull("w", torch.zeros(2, 6, device="cuda")[:, ::2])


def test_a_model_on_the_gpu_trains_as_pytorchs_own():
    torch.manual_seed(0)
    own, own_head = torch.nn.EmbeddingBag(20, 4).cuda(), torch.nn.Linear(4, 1).cuda()
    ours = cleave.torch.EmbeddingBag.from_pretrained(own.weight, optimizer=cleave.optim.SGD(0.1))
    head = torch.nn.Linear(4, 1).cuda()
    head.load_state_dict(own_head.state_dict())
    cleave.torch.broadcast_parameters(head.state_dict())
    optimizers = [
        torch.optim.SGD([*own.parameters(), *own_head.parameters()], 0.1),
        cleave.torch.DistributedOptimizer(torch.optim.SGD(head.parameters(), 0.1)),
    ]
    for ids in torch.randint(20, (10, 8, 3), device="cuda"):
        for bag, layer, optimizer in zip((own, ours), (own_head, head), optimizers, strict=True):
            optimizer.zero_grad()
            (layer(bag(ids)) - 1).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(ours.read(torch.arange(20, device="cuda")), own.weight)
    torch.testing.assert_close(head.weight, own_head.weight)
