"""A module's graph of ATen ops, for any batch size."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from cleave._core import Error
from cleave.torch._embedding import _Rows
from cleave.values import Ragged

PREFIX = "module."
_aten = torch.ops.aten
_WITH_GRAD_MODE = torch.ops.higher_order.wrap_with_set_grad_enabled
# Core ATen would take these apart into slower or less exact ops.
_WHOLE = (
    *("linear", "matmul", "einsum", "scaled_dot_product_attention", "gru", "embedding_bag"),
    *("silu", "softplus", "prelu", "leaky_relu", "linalg_vector_norm", "detach"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
)
# The argument that `train()` and `eval()` set, and that a program sets by itself.
_MODE_AT = {
    _aten.dropout.default: 2,
    _aten.dropout_.default: 2,
    _aten.batch_norm.default: 5,
    _aten.gru.input: 6,
    _aten.scaled_dot_product_attention.default: 4,
}


def _tensor(value: Any) -> torch.Tensor:
    tensor = (
        value.detach().cpu() if isinstance(value, torch.Tensor) else torch.tensor(np.array(value))
    )
    return tensor.float() if tensor.is_floating_point() else tensor


class Example(torch.nn.Module):
    """Calls a module with flat arguments: one for each array of the feed, and two for a Ragged."""

    def __init__(self, module: torch.nn.Module, feed: Mapping[str, Any]) -> None:
        super().__init__()
        self.module = module
        self.lists = {name for name, value in feed.items() if isinstance(value, Ragged)}
        self.names = list(feed)
        arrays = {
            name: _tensor(value.offsets[:-1] if name in self.lists else value)
            for name, value in feed.items()
        }
        sizes = {name: len(array) if array.dim() else 0 for name, array in arrays.items()}
        if len(set(sizes.values())) != 1 or 0 in sizes.values():
            raise Error(f"each array of the feed must have the same samples first, not {sizes}")
        self.arguments: list[torch.Tensor] = []
        self.sizes: list[dict[int, Any]] = []
        batch = torch.export.Dim("batch")
        for name, array in arrays.items():
            if name in self.lists:
                self.arguments.append(_tensor(np.resize(feed[name].values, 3)))
                self.sizes.append({0: torch.export.Dim.AUTO})
                array = array * 0
            # PyTorch would take a length of 1 for a constant.
            self.arguments.append(torch.cat([array, array]))
            self.sizes.append({0: batch})

    def forward(self, arguments: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        left = iter(arguments)
        feed = {
            name: SimpleNamespace(values=next(left), offsets=next(left))
            if name in self.lists
            else next(left)
            for name in self.names
        }
        result = self.module(**feed)
        outputs = dict(result) if isinstance(result, Mapping) else {"loss": result}
        _refuse_own_gradients(outputs.get("loss"))
        return outputs


def _refuse_own_gradients(loss: Any) -> None:
    """An exported graph has only the forward pass, so such a gradient would be lost in silence."""
    left, seen = [getattr(loss, "grad_fn", None)], {None}
    while left:
        if (node := left.pop()) is None or node in seen:
            continue
        seen.add(node)
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            raise Error(
                f"cannot convert {node.name().removesuffix('Backward')}, which has a backward of "
                "its own. Write it with detach: 2 * x.detach() - x reverses a gradient"
            )
        left += [each for each, _ in node.next_functions]


@contextlib.contextmanager
def on_host(module: torch.nn.Module) -> Iterator[dict[str, torch.Tensor]]:
    """Gives the module's own tensors by name, while stand-ins on the CPU take their places."""
    if any(isinstance(each, _Rows) for each in module.modules()):
        raise Error("to_program takes PyTorch's own embeddings; cleave.torch.to_local gives those")
    own = dict(module.named_parameters(remove_duplicate=False))
    own |= module.named_buffers(remove_duplicate=False)
    for name, tensor in own.items():
        if tensor._backward_hooks:
            raise Error(f"cannot convert the hook on the gradient of '{name}'")
    stand_ins: dict[int, torch.Tensor] = {}
    with contextlib.ExitStack() as stack:
        for each in module.modules():
            stack.callback(setattr, each, "training", each.training)
        stack.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        for name, tensor in own.items():
            if tensor.is_cpu:
                continue
            stand_in = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
            if isinstance(tensor, torch.nn.Parameter):
                stand_in = torch.nn.Parameter(stand_in, tensor.requires_grad)
            path, _, attribute = name.rpartition(".")
            owner = module.get_submodule(path)
            stack.callback(setattr, owner, attribute, tensor)
            setattr(owner, attribute, stand_ins.setdefault(id(tensor), stand_in))
        yield own


def _export(example: Example, *, training: bool) -> torch.export.ExportedProgram:
    # As a batch norm is frozen for fine-tuning.
    frozen = [each for each in example.modules() if example.module.training and not each.training]
    example.train(training)
    for each in frozen:
        each.training = False
    try:
        return torch.export.export(
            example, (example.arguments,), dynamic_shapes=(example.sizes,), strict=False
        )
    except Error:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n\n")[0]
        raise Error(
            f"torch.export cannot follow the module for every batch size: {cause}"
        ) from error


def _outline(exported: torch.export.ExportedProgram) -> list[str]:
    """Equal for two modes that differ only in what dropout and batch norm do."""
    numbers: dict[torch.fx.Node, int] = {}
    counts: set[torch.fx.Node] = set()
    lines = []
    for node in exported.graph.nodes:
        counted = node.args[0] if node.target is _aten.add_.Tensor else None
        if counted in counts or "num_batches_tracked" in str(counted):
            counts.add(node)
            continue
        numbers[node] = len(numbers)
        arguments = list(node.args)
        if node.target in _MODE_AT:
            del arguments[_MODE_AT[node.target] : _MODE_AT[node.target] + 1]
        if node.target is _aten.scaled_dot_product_attention.default and len(arguments) == 3:
            arguments.append(None)
        named = torch.fx.map_arg((arguments, node.kwargs), lambda each: f"%{numbers[each]}")
        lines.append(f"{node.target}{named}")
    return lines


def _detach_where_grad_is_off(exported: torch.export.ExportedProgram) -> None:
    """Decomposing forgets a `no_grad` block."""
    for module in exported.graph_module.modules():
        graph = module.graph
        for block in graph.find_nodes(op="call_function", target=_WITH_GRAD_MODE):
            for result in () if block.args[0] else list(block.users):
                if not isinstance(result.meta.get("val"), torch.Tensor):
                    continue
                with graph.inserting_after(result):
                    detached = graph.call_function(_aten.detach.default, (result,))
                detached.meta = dict(result.meta)
                result.replace_all_uses_with(detached)
                detached.args = (result,)
                exported.graph_signature.replace_all_uses(result.name, detached.name)
        module.recompile()


def graphs_of(example: Example) -> list[torch.export.ExportedProgram]:
    """That of training, and then that of evaluation if the module has code of its own for it."""
    with warnings.catch_warnings(), torch.enable_grad():
        warnings.simplefilter("ignore")
        graphs = [_export(example, training=mode) for mode in (True, False)]
        if _outline(graphs[0]) == _outline(graphs[1]):
            del graphs[1]
        for graph in graphs:
            _detach_where_grad_is_off(graph)
        table = torch.export.default_decompositions()
        for packet in (getattr(_aten, name) for name in _WHOLE):
            for overload in (getattr(packet, name) for name in packet.overloads()):
                if overload in table:
                    del table[overload]
        return [graph.run_decompositions(table) for graph in graphs]
