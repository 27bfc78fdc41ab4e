"""What PyTorch's users do to a model, done to one with a table and to its twin in plain PyTorch."""

import copy
import io
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.jit._script import script  # PyTorch 2.16 no longer has these two in torch.jit itself
from torch.jit._trace import trace
from torch.testing import assert_close

import cleave
import cleave.torch as ct
from cleave import optim
from cleave.torch import _state, _tables
from support.jobs import ProcessJob

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]

IDS, OTHER_IDS = torch.tensor([[1, 2], [2, 7]]), torch.tensor([[3, 4], [0, 9]])


def plain(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.EmbeddingBag(10, 4), nn.Linear(4, 1))


def ours(seed=0, **options):
    model = plain(seed)
    model[0] = ct.EmbeddingBag.from_pretrained(model[0].weight, optimizer=optim.SGD(0.1), **options)
    return model


def unbounded(name="ids"):
    return nn.Sequential(ct.Embedding(None, 1, optimizer=optim.SGD(1), init=0, name=name))


def train(model, ids=IDS):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.zero_grad()
    model(ids).square().sum().backward()
    optimizer.step()
    return model


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_acts_alike(act):
    model, twin = ours(), plain()
    assert_close(act(model), act(twin))
    assert_close(model.state_dict(), twin.state_dict())


def on_two(tmp_path, function, *arguments):
    with ProcessJob(tmp_path, CLEAVE_COLOCATE=1) as job:
        workers = [job.trainer(rank, function, *arguments) for rank in range(2)]
        return [worker.succeeds() for worker in workers]


def train_scaled(model, optimizer, spoil, batches=(IDS, OTHER_IDS) * 3):
    """In the third step, the gradient of the table, of the dense weight or of neither overflows."""
    scaler, scales = torch.amp.GradScaler("cpu", growth_interval=2), []
    for step, ids in enumerate(batches):
        optimizer.zero_grad()
        rows = model[0](ids)
        loss = model[1](rows).square().mean()
        if step == 2 and spoil:
            loss = loss + 1e36 * (rows if spoil == "table" else model[1].weight).sum()
        scaler.scale(loss).backward()
        if step % 2:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return scales


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("spoil", [None, "table", "dense"])
def test_a_grad_scaler_skips_the_same_steps_and_keeps_the_same_scale(spoil, fused):
    assert_acts_alike(
        lambda m: train_scaled(m, torch.optim.SGD(m.parameters(), 0.1, fused=fused), spoil)
    )


def test_a_table_outside_the_optimizer_overflows_by_itself():
    model, twin = ours(), plain()
    scales = train_scaled(model, torch.optim.SGD(model[1].parameters(), 0), "table")
    twin[1].requires_grad_(False)
    assert scales == train_scaled(twin, torch.optim.SGD(twin.parameters(), 0.1), "table")
    assert_close(model.state_dict(), twin.state_dict())


def test_only_the_passes_that_a_scaler_scaled_are_unscaled():
    table = unbounded()
    for scaler in (torch.amp.GradScaler("cpu"), torch.amp.GradScaler("cpu", enabled=False)):
        torch.autograd.backward(scaler.scale([table(IDS[0]).sum()]))
        table(IDS[0]).sum().backward()
    assert table[0].read(IDS[0]).tolist() == [[-4], [-4]]
    with pytest.raises(cleave.NotFinite):
        (table(IDS) / 0).sum().backward()


def scale_on_a_worker(mode):
    ct.init(mode)
    model = ours()
    optimizer = ct.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1))
    batches = [ids[ct.rank() :: 2] for ids in (IDS, OTHER_IDS) * 3]
    scales = train_scaled(model, optimizer, "table" if ct.rank() == 1 else None, batches)
    ct.store().barrier()
    return scales, dict(model.state_dict())


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_an_overflow_on_one_worker_counts_for_all(tmp_path, mode):
    twin = plain()
    scales = train_scaled(twin, torch.optim.SGD(twin.parameters(), 0.1), "table")
    first, second = on_two(tmp_path, scale_on_a_worker, mode)
    assert first[0] == second[0] == scales
    assert_close(first[1], second[1] if mode == "async" else dict(twin.state_dict()))


@pytest.mark.parametrize("way", ["method", "loop"])
def test_a_parent_freezes_and_thaws_its_table(way):
    def set_all(model, value):
        if way == "method":
            model.requires_grad_(value)
        else:
            for parameter in model.parameters():
                parameter.requires_grad = value

    def act(model):
        set_all(model, False)
        model[1].requires_grad_()
        frozen = copy.deepcopy(train(model).state_dict())
        set_all(model, True)
        return frozen, train(model)(IDS)

    assert_acts_alike(act)


def test_a_pass_that_is_not_for_the_table_leaves_it_alone():
    def act(model):
        gradients = torch.autograd.grad(model(IDS).sum(), list(model.parameters()))
        model(IDS).sum().backward(inputs=[model[1].weight])
        return gradients[1:], model[1].weight.grad

    assert_acts_alike(act)


def test_zero_grad_drops_what_was_accumulated():
    def act(model):
        with ct.accumulate():
            model(OTHER_IDS).sum().backward()
        train(model)

    assert_acts_alike(act)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_model_of_another_dtype_gets_such_rows(dtype):
    model, twin = train(ours().to(dtype)), train(plain().to(dtype))
    assert_close(model(IDS), twin(IDS), atol=1e-6 if dtype.itemsize > 4 else 0.02, rtol=0)


def test_sparse_and_freeze_are_taken_and_the_usual_optimizers_can_hold_the_table():
    model, twin = ours(sparse=True), train(plain())
    optimizers = [
        torch.optim.SparseAdam(model[0].parameters()),
        torch.optim.SGD(model.parameters(), 0.1),
    ]
    model(IDS).square().sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1e9, norm_type="inf")
    for optimizer in optimizers:
        optimizer.step()
    assert_close(model.state_dict(), twin.state_dict())
    assert not ct.Embedding.from_pretrained(torch.ones(3, 2), freeze=True)(IDS[0]).requires_grad


def test_a_state_dict_goes_between_our_models_and_pytorchs(monkeypatch):
    monkeypatch.setattr(_tables, "_BYTES_PER_CALL", 48)
    expected = train(plain())
    state = through_a_file(train(ours()).state_dict())
    for model in (ours(1), plain(1)):
        model.load_state_dict(state)
        assert_close(model(IDS), expected(IDS))
    model = ours(2)
    model[0].prefetch(IDS)
    model.load_state_dict(expected.state_dict())
    assert_close(model(IDS), expected(IDS))


def test_a_state_dict_that_does_not_fit_is_reported_as_by_pytorch():
    model, state = ours(), plain().state_dict()
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight"):
        model.load_state_dict(state | {"0.weight": torch.ones(3, 4)})
    del state["0.weight"]
    assert model.load_state_dict(dict(state), strict=False) == (["0.weight"], [])
    with pytest.raises(RuntimeError, match="Inplace update"):
        model.state_dict()["0.weight"].zero_()


@pytest.mark.parametrize("rows_first", [True, False])
@pytest.mark.parametrize("has_stamp", [True, False])
def test_rows_that_a_state_dict_lacks_must_be_loaded_too(tmp_path, rows_first, has_stamp):
    model = unbounded()
    model(IDS).sum().backward()
    state = through_a_file(model.state_dict())
    model.load_state_dict(state)
    ct.save(tmp_path)
    with pytest.raises(cleave.Error, match="another table's rows"):
        unbounded("other").load_state_dict(state)
    if not has_stamp:
        state = OrderedDict()
        state._metadata = {"0": {"version": 1}}
    ct.shutdown()
    model = unbounded()
    if rows_first:
        ct.load(tmp_path)
    model.load_state_dict(state)
    if not rows_first:
        for use in (lambda: model(IDS), lambda: model[0].read(IDS), lambda: ct.save(tmp_path)):
            with pytest.raises(cleave.Error, match=r"restore them with cleave\.torch\.load"):
                use()
        ct.load(tmp_path)
    assert model(IDS[0]).tolist() == [[-1], [-2]]


def test_a_state_dict_holds_no_more_rows_than_a_worker_has_room_for(monkeypatch):
    monkeypatch.setattr(_state, "MOST_BYTES", 200)
    model = nn.Sequential(ours()[0], ours()[0])
    assert list(model.state_dict()) == ["0.weight", "1.rows_stamp"]


def test_loading_makes_only_the_rows_that_differ():
    table = ct.Embedding(10, 4, optimizer=optim.SGD(1))
    state = copy.deepcopy(table.state_dict())
    table.load_state_dict(state)
    state["weight"][3] = 1
    table.load_state_dict(state)
    assert ct.store().row_count(table.name) == 1


def test_a_restarted_worker_neither_writes_nor_broadcasts_in_its_start_up(monkeypatch):
    model = ours()
    monkeypatch.setattr(cleave._core.KVStore, "is_returning", lambda _: True)
    for name in ("broadcast", "broadcast_async"):
        monkeypatch.delattr(cleave.KVStore, name)
    model.load_state_dict(plain(1).state_dict())
    ct.broadcast_parameters(model.state_dict())
    ct.broadcast_optimizer_state(torch.optim.SGD(model.parameters(), 1))
    assert_close(model[0](IDS), plain()[0](IDS))
    train(model).load_state_dict(plain(1).state_dict())
    assert_close(model(IDS), plain(1)(IDS))


def load_on_workers():
    results = []
    for seed, (loaders, root) in enumerate([([0], 0), ([1], 1), ([0, 1], None)], 1):
        model = ours()
        if ct.rank() in loaders:
            model.load_state_dict(plain(seed).state_dict())
        if root is not None:
            ct.broadcast_parameters(model.state_dict(), root)
        results.append(model(IDS).detach())
    return results


def test_all_workers_can_load_or_one_can_load_and_broadcast(tmp_path):
    expected = [plain(seed)(IDS).detach() for seed in (1, 2, 3)]
    assert_close(on_two(tmp_path, load_on_workers), [expected] * 2)


def to_onnx(model):
    import onnxruntime

    torch.onnx.export(model, (IDS,), file := io.BytesIO(), input_names=["ids"], dynamo=False)
    session = onnxruntime.InferenceSession(file.getvalue())
    return lambda ids: torch.from_numpy(session.run(None, {"ids": ids.numpy()})[0])


CAPTURES = {
    "trace": lambda model: trace(model, IDS),
    "script": script,
    "export": lambda model: torch.export.export(model, (IDS,)).module(),
    "make_fx": lambda model: make_fx(model)(IDS),
    "onnx": to_onnx,
    "deepcopy": copy.deepcopy,
}


@pytest.mark.parametrize("way", CAPTURES)
def test_a_capture_is_refused_and_works_on_a_local_copy(way):
    model, twin = train(ours()).eval(), train(plain())
    with pytest.raises(cleave.Error, match="to_local"):
        CAPTURES[way](model)
    assert_close(CAPTURES[way](ct.to_local(model))(OTHER_IDS), twin(OTHER_IDS))


def test_what_cannot_be_captured_at_all_is_refused():
    with pytest.raises(cleave.Error, match="takes any id"):
        ct.to_local(unbounded())
    with pytest.raises(cleave.Error, match="allreduce needs the pservers"):
        trace(ct.allreduce, torch.ones(1))
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.export.export(ours(), (IDS,), strict=True)


def test_a_compiled_model_trains_and_reads_fresh_rows():
    def act(model):
        compiled = torch.compile(model, backend="aot_eager")
        for ids in (IDS, OTHER_IDS, IDS):
            train(compiled, ids)
        with torch.no_grad():
            return compiled(IDS), compiled(OTHER_IDS)

    assert_acts_alike(act)


def reduce_as_in_horovod():
    x = torch.tensor(1.0 + ct.rank())
    with pytest.raises(cleave.Error, match="average or op, not both"):
        ct.allreduce(x, average=True, op=ct.Sum)
    means = [ct.allreduce(x, name=None), ct.allreduce(x, True, "a"), ct.allreduce(x, "b")]
    sums = [ct.allreduce(x, average=False, name="c"), ct.allreduce(x, False)]
    return list(map(float, [*means, *sums, ct.allreduce(x, "d", ct.Sum)]))


def test_allreduce_takes_horovods_arguments(tmp_path):
    assert on_two(tmp_path, reduce_as_in_horovod) == [[1.5] * 3 + [3] * 3] * 2


def test_every_feed_and_write_keeps_a_pending_sign_and_explains_bfloat16():
    negated = torch.tensor([[1 + 2j]], requires_grad=True).conj().imag
    with cleave.Program() as program:
        cleave.nn.sum(
            cleave.input("x", [None, 1]) * cleave.parameter("w", [1, 1], negated), name="y"
        )
    with cleave.Trainer(program) as trainer:
        assert trainer.predict({"x": negated}, "y")["y"] == 4
        trainer.write("w", negated * -1)
        assert trainer.predict(next(iter(cleave.dataset({"x": negated}))), "y")["y"] == -4
        for use in (lambda x: trainer.predict({"x": x}, "y"), lambda x: trainer.write("w", x)):
            with pytest.raises(cleave.Error, match="bfloat16, which NumPy lacks"):
                use(negated.bfloat16())
    assert cleave.Ragged(negated[0], [0, 1]).tolist() == [[-2]]
