"""Horovod's calls on two processes, against one process on the joined batches."""

import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import cleave
import cleave.torch as hvd
from support.jobs import ProcessJob

pytestmark = pytest.mark.peers


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rare, self.never = (nn.Linear(6, 6) for _ in range(3))
        self.frozen = nn.Linear(6, 1).requires_grad_(False)

    def forward(self, x):
        y = self.first(x).tanh()
        if (is_rare := x[:, :1] > 1.5).any():
            y = y + is_rare * self.rare(x)
        return (self.frozen(y) - 1).square().mean()


def fit(style, distributed):
    rank, size = (hvd.rank(), hvd.size()) if distributed else (0, 1)
    torch.manual_seed(rank)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01 * (rank + 1))
    passes = 3 if style == "accumulate" else 1
    if distributed:
        hvd.broadcast_parameters(model.state_dict())
        hvd.broadcast_optimizer_state(optimizer)
        optimizer = hvd.DistributedOptimizer(
            optimizer,
            None if style == "sum" else model.named_parameters(),
            backward_passes_per_step=passes,
            op="sum" if style == "sum" else "mean",
        )
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    data = torch.randn(20, passes, 8, 6, generator=torch.Generator().manual_seed(9))
    for step, batches in enumerate(data):

        def closure(batches=batches, step=step):
            optimizer.zero_grad()
            for x in batches[: 2 if step == 7 else passes]:  # one step comes early
                (model(x[rank::size]) / (size if style == "sum" else 1)).backward()

        if style == "closure":
            optimizer.step(closure)
        else:
            closure()
            if style == "clip":
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        schedule.step()
    return dict(model.state_dict()), optimizer.state_dict()["state"]


STYLES = ["plain", "clip", "accumulate", "closure", "sum"]


def fit_all():
    return [fit(style, distributed=True) for style in STYLES]


def on_two(tmp_path, function):
    with ProcessJob(tmp_path, CLEAVE_COLOCATE=1) as job:
        workers = [job.trainer(rank, function) for rank in range(2)]
        return [worker.succeeds() for worker in workers]


def test_weights_and_slots_equal_one_process_and_each_other_bit_for_bit(tmp_path):
    first, second = on_two(tmp_path, fit_all)
    assert_close(first, second, rtol=0, atol=0)
    assert_close(first, [fit(style, distributed=False) for style in STYLES])


def overlap():
    """Rank 1 ends its backward pass only after it has the result for rank 0's last layer."""
    model = nn.Sequential(nn.Linear(4, 1000), nn.Linear(1000, 1000, bias=False))
    if hvd.rank() == 1:
        hvd.allreduce(torch.zeros(1000, 1000), "1.weight")
        hvd.store().barrier()
        return None
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), 1), model.named_parameters()
    )
    hidden = model[0](torch.ones(4))
    met = threading.Event()
    hidden.register_hook(lambda _: (hvd.store().barrier(), met.set())[1])
    with pytest.raises(cleave.Error, match="trainer 1 has left"):
        model[1](hidden).sum().backward()
    del optimizer
    return met.is_set()


def test_a_gradient_is_sent_before_the_backward_pass_ends(tmp_path):
    assert on_two(tmp_path, overlap) == [True, None]


def collectives():
    rank = hvd.rank()
    values = {
        "half": torch.full((3,), rank + 1, dtype=torch.bfloat16),
        "transposed": (torch.arange(6.0).view(2, 3) * rank).T,
        "count": torch.tensor(rank + 7),
        "flag": torch.tensor([rank == 1]),
    }
    mean = hvd.allreduce(values["half"].requires_grad_())
    hvd.broadcast_parameters(values, root_rank=1)
    return mean, values


def test_tensors_of_any_type_and_layout(tmp_path):
    first, second = on_two(tmp_path, collectives)
    assert_close(first, second, rtol=0, atol=0)
    assert_close(first[0], torch.full((3,), 1.5, dtype=torch.bfloat16))
    assert first[1]["count"] == 8


def gather():
    rank = hvd.rank()
    with pytest.raises(cleave.Error, match=r"float32\[1, 2\]"):
        hvd.allgather(torch.ones(1, 2 + rank))
    return [
        hvd.allgather(torch.full((2, 1 + rank), 2**60 + rank).T),
        hvd.allgather(torch.ones(rank, dtype=torch.bfloat16), "one is empty"),
    ]


def test_allgather_joins_tensors_of_different_lengths(tmp_path):
    ids = torch.tensor([[0, 0], [1, 1], [1, 1]]) + 2**60
    for gathered in on_two(tmp_path, gather):
        assert_close(gathered, [ids, torch.ones(1, dtype=torch.bfloat16)], rtol=0, atol=0)


def disagree_on_bfloat16():
    with pytest.raises(cleave.Error) as caught:
        hvd.allreduce(torch.ones(2, dtype=[torch.bfloat16, torch.float32][hvd.rank()]))
    return str(caught.value)


def test_bfloat16_is_told_from_the_float32_that_it_travels_as(tmp_path):
    for message in on_two(tmp_path, disagree_on_bfloat16):
        assert "trainer 0 submitted a mean of bfloat16[2]" in message


def test_a_store_says_what_to_do_with_bfloat16():
    with cleave.KVStore() as kv, pytest.raises(cleave.Error, match="bfloat16, which NumPy lacks"):
        kv.allreduce(torch.ones(2, dtype=torch.bfloat16))


def test_a_change_of_sign_that_pytorch_has_put_off_is_read_but_not_written():
    conjugate = torch.tensor([1 + 2j]).conj()
    assert hvd.broadcast(conjugate).tolist() == [1 - 2j]
    with cleave.KVStore() as kv:
        kv.init("w", conjugate.imag)
        assert kv.pull("w").tolist() == [-2]
        with pytest.raises(cleave.Error, match="negated or conjugated view"):
            kv.pull("w", out=conjugate.imag)


def test_what_would_give_a_wrong_gradient_is_refused():
    table = nn.Embedding(3, 2, sparse=True)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(table.parameters(), 1))
    with pytest.raises(cleave.Error, match="sparse gradient"):
        table(torch.tensor([0])).sum().backward()
    with pytest.raises(cleave.Error, match="distributed already"):
        hvd.DistributedOptimizer(optimizer)


def unusual_passes():
    """The gradients after each of several kinds of pass. Rank r's own are r + 1 for each use."""
    own, results = hvd.rank() + 1.0, {}

    def make(**options):
        weight = nn.Parameter(torch.ones(100_000))
        return weight, hvd.DistributedOptimizer(torch.optim.SGD([weight], np.cos(1)), **options)

    w, optimizer = make()
    hvd.broadcast_optimizer_state(optimizer)
    x = torch.tensor(own, requires_grad=True)
    (w * own + checkpoint(lambda x: x * w, x, use_reentrant=True)).sum().backward()
    results["inside and outside a checkpoint"] = w.grad

    w, optimizer = make()
    if hvd.rank() == 0:
        early = x * 1
        early.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            (w * early * 50).sum().backward()
        optimizer.zero_grad()
    (w * own).sum().backward()
    results["after a pass that raised"] = w.grad

    w, optimizer = make(op=hvd.Sum)
    for _ in range(2):
        (w * own).sum().backward()
    results["two sums"] = w.grad

    (a, first), (b, second) = make(), make()
    (a * 2 + b * 200 if hvd.rank() == 0 else b * 200 + a * 2).sum().backward()
    first.step()
    second.step()
    results["two optimizers"] = torch.cat([a.grad, b.grad])
    return {name: gradient.unique().tolist() for name, gradient in results.items()}


def test_unusual_passes_still_give_the_right_gradient(tmp_path):
    expected = {
        "inside and outside a checkpoint": [3],
        "after a pass that raised": [1.5],
        "two sums": [6],
        "two optimizers": [2, 200],
    }
    assert on_two(tmp_path, unusual_passes) == [expected] * 2
