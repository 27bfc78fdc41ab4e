"""Tables on the pservers, against PyTorch's own."""

import copy
import os
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import cleave
import cleave.torch as ct
from cleave import optim
from support.jobs import ProcessJob

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore:Sparse invariant")]

ROWS, DIM = 50, 4
EVERY_ID = torch.arange(ROWS)
OPTIMIZERS = {
    "sgd": (optim.SGD, torch.optim.SGD, None),
    "adagrad": (optim.Adagrad, torch.optim.Adagrad, "sum"),
    "adam": (optim.Adam, torch.optim.SparseAdam, "exp_avg_sq"),
}


def pair(kind="Embedding", optimizer="sgd", **options):
    """One of our modules, and PyTorch's with its optimizer."""
    ours, theirs, _ = OPTIMIZERS[optimizer]
    torch.manual_seed(0)
    local = getattr(nn, kind)(ROWS, DIM, sparse=options.get("mode") != "max", **options)
    remote = getattr(ct, kind).from_pretrained(local.weight, optimizer=ours(0.1), **options)
    return remote, local, theirs(local.parameters(), 0.1)


def assert_same(remote, local, optimizer, slot=None):
    assert_close(remote.read(EVERY_ID), local.weight)
    if slot:
        got = torch.from_numpy(ct.store().read_slot(remote.name, slot, EVERY_ID))
        assert_close(got, optimizer.state[local.weight][slot])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_several_lookups_in_a_pass_make_one_update(name):
    remote, local, optimizer = pair(optimizer=name, padding_idx=-1)
    for _ in range(10):
        first, second = torch.randint(ROWS, (9, 3)), torch.randint(ROWS, (5,), dtype=torch.int32)
        for table in (remote, local):
            (table(first).sin_().sum() + table(second).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same(remote, local, optimizer, OPTIMIZERS[name][2])


@pytest.fixture
def pulled(monkeypatch):
    """The ids of every pull so far."""
    ids, pull = [], cleave.KVStore.pull_rows_async

    def record(store, key, row_ids, *arguments, **options):
        ids.extend(row_ids.ravel().tolist())
        return pull(store, key, row_ids, *arguments, **options)

    monkeypatch.setattr(cleave.KVStore, "pull_rows_async", record)
    return ids


def test_the_lookups_of_a_step_fetch_each_row_once(pulled):
    remote, local, optimizer = pair()
    for _ in range(3):
        lists = [torch.randint(ROWS, shape) for shape in ((3,), (9, 4), (0,), (), (60,))]
        pulled.clear()
        for table in (remote, local):
            sum(table(ids).sin().sum() for ids in lists).backward()
        assert sorted(pulled) == torch.cat([ids.ravel() for ids in lists]).unique().tolist()
        optimizer.step()
        optimizer.zero_grad()
    assert_same(remote, local, optimizer)


def test_a_lookup_never_gets_rows_that_have_changed_since_an_earlier_one():
    remote, local, _ = pair()
    ids = torch.tensor([4, 7])
    kept = [remote(ids)]
    with pytest.raises(cleave.Error, match=str(ROWS)):
        remote(torch.tensor([9, ROWS]))
    kept.append(remote(EVERY_ID))
    assert_close(kept[-1], local.weight)
    remote.write(ids, torch.ones(2, DIM))
    kept.append(remote(ids))
    assert_close(kept[-1], torch.ones(2, DIM))
    store = ct.store()
    kept.append(remote(ids))
    store.push(remote.name, torch.ones(2, DIM), row_ids=ids)
    assert_close(remote(ids), torch.full((2, DIM), 0.9))


def test_passes_without_a_backward_pass_do_not_gather_rows(pulled):
    remote, _, _ = pair()
    for _ in range(6):
        output = remote(EVERY_ID)
    assert output.requires_grad
    assert len(pulled) >= 3 * ROWS


@pytest.mark.parametrize("padding_idx", [None, 3])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags(mode, padding_idx):
    remote, local, optimizer = pair("EmbeddingBag", mode=mode, padding_idx=padding_idx)
    for _ in range(5):
        ids, offsets = torch.randint(8, (20,)), torch.tensor([0, 0, 1, 9, 20])
        results = []
        for table in (remote, local):
            weights = torch.linspace(0, 1, 20, requires_grad=True) if mode == "sum" else None
            pooled = [
                table(ids, offsets, weights),
                table(ids.view(4, 5)),
                table(ids[:0], ids[:1] * 0),
            ]
            torch.cat(pooled).sin().sum().backward()
            results.append([pooled, None if weights is None else weights.grad])
        assert_close(*results)
        optimizer.step()
        optimizer.zero_grad()
    assert_same(remote, local, optimizer)


def test_any_id_and_no_row_made_by_eval_no_grad_or_a_frozen_table():
    table = ct.Embedding(None, DIM, optimizer=optim.SGD(1), init=0.5)
    frozen = ct.Embedding(None, DIM, optimizer=None, init=0.5)
    ids = torch.tensor([-(2**63), 2**63 - 1, 7])
    with torch.no_grad():
        assert not table(ids).requires_grad
    assert not frozen(ids).requires_grad
    table(ids[:2]).sum().backward()
    assert table(ids)[:, 0].tolist() == [-0.5, -0.5, 0.5]
    assert table.eval()(ids)[:, 0].tolist() == [-0.5, -0.5, 0]
    assert frozen.eval()(ids)[:, 0].tolist() == [0.5] * 3
    assert [ct.store().row_count(each.name) for each in (table, frozen)] == [2, 0]


@pytest.mark.parametrize("moment", ["before forward", "before backward", "after backward"])
def test_a_prefetch_changes_no_result_and_saves_the_request(moment, monkeypatch):
    remote, local, optimizer = pair()
    batches = [torch.randint(5, (8,)) for _ in range(6)]
    remote.prefetch(batches[0])
    asked = []
    pull = ct.store().pull_rows_async
    monkeypatch.setattr(
        ct.store(), "pull_rows_async", lambda *a, **k: (asked.append(a), pull(*a, **k))[1]
    )
    for ids, following in zip(batches, [*batches[1:], EVERY_ID], strict=True):
        if moment == "before forward":
            ct.prefetch({remote: following})
        requests = len(asked)
        rows = remote(ids)
        assert len(asked) == requests
        if moment == "before backward":
            remote.prefetch(following)
        rows.square().sum().backward()
        if moment == "after backward":
            remote.prefetch(following)
        assert_close(rows, local(ids))
        local(ids).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert len(asked) == (12 if moment == "before forward" else 6)


def test_accumulation_a_new_rate_and_a_backward_pass_that_fails():
    remote, local, optimizer = pair(optimizer="adagrad")
    spoiler = torch.ones(1, requires_grad=True) * 2
    spoiler.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (remote(EVERY_ID) * spoiler).sum().backward()
    with pytest.raises(cleave.NotFinite):
        (remote(EVERY_ID) / 0).sum().backward()
    remote.set_rate(0.5)
    optimizer.param_groups[0]["lr"] = 0.5
    for table in (remote, local):
        with ct.accumulate():
            table(EVERY_ID[:30]).square().sum().backward()
        table(EVERY_ID[20:]).square().sum().backward()
    optimizer.step()
    assert_same(remote, local, optimizer, "sum")


@pytest.mark.parametrize("block_first", [True, False])
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_block_does_not_split_the_update(reentrant, block_first):
    remote, local, optimizer = pair(optimizer="adagrad")
    for table in (remote, local):
        x = torch.ones(DIM, requires_grad=True)
        terms = [
            partial(checkpoint, lambda x, t=table: x * t(EVERY_ID), x, use_reentrant=reentrant),
            lambda t=table: t(EVERY_ID).sin(),
        ]
        sum(term() for term in (terms if block_first else terms[::-1])).sum().backward()
    optimizer.step()
    assert_same(remote, local, optimizer, "sum")


def test_backward_passes_per_step_holds_the_tables_too_though_the_ids_are_reused():
    remote, local, optimizer = pair(optimizer="adagrad")
    weight = nn.Parameter(torch.ones(1))
    dense = ct.DistributedOptimizer(torch.optim.SGD([weight], 0), backward_passes_per_step=2)
    buffer = torch.zeros(9, dtype=torch.int64)
    for passes in (2, 1, 2):
        for _ in range(passes):
            (weight * remote(buffer.random_(12))).square().sum().backward()
            local(buffer.clone()).square().sum().backward()
        dense.step()
        optimizer.step()
        optimizer.zero_grad()
    assert_same(remote, local, optimizer, "sum")


def test_a_grad_scaler_and_a_table_that_is_frozen_for_a_while():
    remote, local, optimizer = pair()
    scaler = torch.amp.GradScaler("cpu")
    ct.use_grad_scaler(scaler)
    scaler.scale(remote(EVERY_ID).sum() * 1e38).backward()
    assert not remote.requires_grad_(False)(EVERY_ID).requires_grad
    scaler.scale(remote.requires_grad_()(EVERY_ID).square().sum()).backward()
    local(EVERY_ID).square().sum().backward()
    optimizer.step()
    assert_same(remote, local, optimizer)


def test_save_and_load_also_drop_prefetched_rows(tmp_path):
    remote, local, _ = pair()
    ct.save(tmp_path)
    remote(EVERY_ID).sum().backward()
    remote.prefetch(EVERY_ID)
    ct.load(tmp_path)
    assert_close(remote(EVERY_ID), local.weight)


def test_mistakes_are_errors_and_change_nothing():
    remote, local, optimizer = pair()
    for message, mistake in {
        "id 50 is outside": lambda: remote(torch.tensor([50])),
        "id 51 is outside": lambda: (remote(EVERY_ID), remote.prefetch(torch.tensor([51]))),
        "integers, not torch.float32": lambda: remote(torch.ones(1)),
        "cannot be copied": lambda: copy.deepcopy(remote),
        "initialized before": lambda: ct.Embedding(1, 1, optimizer=None, name=remote.name),
        "started already": lambda: ct.init("async"),
    }.items():
        with pytest.raises(cleave.Error, match=message):
            mistake()
    assert_same(remote, local, optimizer)


class Model(nn.Module):
    """The second table serves only samples whose first id is 0, which some batches lack."""

    def __init__(self, make_table):
        super().__init__()
        torch.manual_seed(0)
        self.tables = nn.ModuleList(make_table(torch.randn(ROWS, DIM)) for _ in range(2))
        self.dense = nn.Linear(DIM, 1)

    def forward(self, ids):
        x = self.tables[0](ids).sum(1)
        if (rare := ids[:, :1] == 0).any():
            x = x + rare * self.tables[1](ids[:, 1] * rare[:, 0])
        return (self.dense(x) - 1).square().mean()


def samples():
    return torch.randint(12, (160, 2), generator=torch.Generator().manual_seed(1))


def train_with_ddp(folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/gloo", rank=ct.rank(), world_size=ct.size()
    )
    model = Model(lambda rows: ct.Embedding.from_pretrained(rows, optimizer=optim.Adagrad(0.1)))
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adagrad(model.parameters(), 0.1)
    own = samples()[ct.rank() :: ct.size()]
    for ids in torch.utils.data.DataLoader(own, 4, num_workers=2, multiprocessing_context="fork"):
        optimizer.zero_grad()
        wrapped(ids).backward()
        optimizer.step()
    in_worker = torch.utils.data.DataLoader(
        [0], num_workers=1, multiprocessing_context="fork", collate_fn=lambda _: model(own)
    )
    with pytest.raises(cleave.Error, match="DataLoader's worker"):
        list(in_worker)
    weights = {f"tables.{i}.weight": table.read(EVERY_ID) for i, table in enumerate(model.tables)}
    torch.distributed.destroy_process_group()
    return weights | model.state_dict()


def test_two_workers_with_ddp_and_data_loaders_equal_one_process(tmp_path):
    model = Model(lambda rows: nn.Embedding.from_pretrained(rows, freeze=False))
    optimizer = torch.optim.Adagrad(model.parameters(), 0.1)
    for ids in samples().split(8):
        optimizer.zero_grad()
        model(ids).backward()
        optimizer.step()
    with ProcessJob(tmp_path) as job:
        pservers = job.all_pservers()
        for worker in [job.trainer(rank, train_with_ddp, tmp_path) for rank in range(2)]:
            assert_close(worker.succeeds(), dict(model.state_dict()))
        for pserver in pservers:
            pserver.succeeds()


def train_unevenly(mode):
    ct.init(mode)
    table = ct.Embedding(None, 1, optimizer=optim.SGD(1), init=0)
    table(torch.tensor([5])).sum().backward()
    table(torch.tensor([5])).sum().backward() if ct.rank() == 1 else ct.step_tables()
    weight = nn.Parameter(torch.ones(1))
    optimizer = ct.DistributedOptimizer(torch.optim.SGD([weight], 0))
    for fallback in (weight.sum().backward, lambda: None):
        (weight * table(torch.tensor([5]))).sum().backward() if ct.rank() == 1 else fallback()
        optimizer.step()
    table(torch.tensor([5])).sum().backward()
    ct.store().barrier()
    return table.read(torch.tensor(5)).item()


@pytest.mark.parametrize(("mode", "expected"), [("sync", -3.5), ("async", -7)])
def test_sync_takes_the_mean_over_the_workers_and_async_each_gradient(tmp_path, mode, expected):
    with ProcessJob(tmp_path) as job:
        job.all_pservers()
        workers = [job.trainer(rank, train_unevenly, mode) for rank in range(2)]
        assert [worker.succeeds() for worker in workers] == [expected] * 2
