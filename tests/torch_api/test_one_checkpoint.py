"""One checkpoint of tables, dense weights and optimizer, against a run that never stopped."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import cleave
import cleave.torch as ct
from cleave import optim
from support.jobs import ProcessJob

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore:Sparse invariant")]

ROWS = 40
SAMPLES = torch.randint(ROWS, (12, 8, 2), generator=torch.Generator().manual_seed(1))


class Model(nn.Module):
    def __init__(self, make_table, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.table = make_table(torch.randn(ROWS, 4))
        self.dense = nn.Linear(8, 1)

    def forward(self, ids):
        return (self.dense(self.table(ids).flatten(1)) - 1).square().mean()


def remote_table(rows):
    return ct.Embedding.from_pretrained(rows, optimizer=optim.Adagrad(0.1))


def halving(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.float64(0.5) ** (step // 4))


def train_until(folder, end):
    resumes = (folder / "manifest.json").exists()
    model = Model(remote_table, seed=int(resumes))
    optimizer = ct.DistributedOptimizer(torch.optim.Adam(model.parameters(), 0.05))
    schedule = halving(optimizer)
    start = ct.load(folder, model, optimizer, schedule=schedule)["step"] if resumes else 0
    for ids in SAMPLES[start:end]:
        optimizer.zero_grad()
        model(ids[ct.rank() :: ct.size()]).backward()
        optimizer.step()
        schedule.step()
    ct.save(folder, model, optimizer, schedule=schedule, step=end)
    return dict(model.state_dict()), optimizer.state[model.dense.weight]


def test_a_job_that_goes_on_with_other_workers_equals_pytorch(tmp_path):
    model = Model(lambda rows: nn.Embedding.from_pretrained(rows, freeze=False))
    optimizers = (
        torch.optim.Adagrad(model.table.parameters(), 0.1),
        torch.optim.Adam(model.dense.parameters(), 0.05),
    )
    schedule = halving(optimizers[1])
    for ids in SAMPLES:
        model.zero_grad()
        model(ids).backward()
        for each in (*optimizers, schedule):
            each.step()

    folder = tmp_path / "saved"
    train_until(folder, 6)
    with ProcessJob(tmp_path) as job:
        job.all_pservers()
        for worker in [job.trainer(rank, train_until, folder, 12) for rank in range(2)]:
            weights, slots = worker.succeeds()
            assert_close(weights, dict(model.state_dict()))
            assert_close(slots, optimizers[1].state[model.dense.weight])
    (save,) = folder.glob("step-*")
    assert (save / "attachment.bin").exists()


def test_a_model_with_no_table_is_saved_too(tmp_path):
    saved, other = nn.Linear(2, 2), nn.Linear(2, 2)
    ct.save(tmp_path, saved)
    assert ct.load(tmp_path, other) == {}
    assert_close(other.state_dict(), saved.state_dict())


def test_the_rows_are_saved_once(tmp_path):
    ct.save(tmp_path, ct.Embedding(100_000, 8, optimizer=optim.SGD(1)))
    (attachment,) = tmp_path.glob("*/attachment.bin")
    assert attachment.stat().st_size < 10_000


def test_mistakes_and_damage_are_named_and_lose_nothing(tmp_path):
    model = Model(remote_table)
    ct.save(tmp_path, model, step=1)
    with pytest.raises(cleave.Error, match="could not be loaded again, so nothing was saved"):
        ct.save(tmp_path, model, place=tmp_path)
    with pytest.raises(cleave.Error, match="step has no load_state_dict"):
        ct.load(tmp_path, step=0)
    with pytest.raises(cleave.Error, match="was saved without optimizer"):
        ct.load(tmp_path, model, torch.optim.SGD(model.parameters()))
    assert ct.load(tmp_path, model) == {"step": 1}

    model(SAMPLES[0]).backward()
    rows = model.table.read(torch.arange(ROWS))
    (attachment,) = tmp_path.glob("*/attachment.bin")
    attachment.write_bytes(attachment.read_bytes()[:-1])
    with pytest.raises(cleave.Error, match=r"attachment\.bin"):
        ct.load(tmp_path, model)
    assert_close(model.table.read(torch.arange(ROWS)), rows)
