"""Joins a module's inputs, parameters and graphs into a program."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import tree_unflatten

import cleave
from cleave import nn
from cleave._arguments import ArgumentError
from cleave._core import Error, Optimizer, Program, Variable
from cleave.torch._program import capture, weights
from cleave.torch._program.layers import ENTRIES, STARTS
from cleave.torch._program.lowering import Lowering, line_of, with_batch_first
from cleave.torch._program.values import Layout, Value, Whole, value_of

_OF_BATCH_NORM = ("running_mean", "running_var", "num_batches_tracked")


def to_program(
    module: torch.nn.Module,
    feed: Mapping[str, Any],
    optimizer: Optimizer | None = None,
    *,
    seed: int = 0,
    batch_scope: str = "job",
) -> Program:
    """A program that computes what `module(**feed)` does, for batches of any size.

    The module returns the loss, or a dict of outputs with "loss" among them, which `optimizer`
    minimises. Parameters have their `state_dict` names, and start from the module's values. An
    embedding becomes a table, and one on the `meta` device a table that grows.
    """
    if not isinstance(module, torch.nn.Module) or not isinstance(feed, Mapping) or not feed:
        raise ArgumentError("to_program takes a torch.nn.Module, and a dict with one batch for it")
    example = capture.Example(module, feed)
    with capture.on_host(module) as tensors:
        graphs = capture.graphs_of(example)
    with Program(seed=seed, batch_scope=batch_scope) as program:
        inputs = list(_declare_inputs(example))
        state = _declare_state(graphs, tensors)
        samples = _one_for_each_sample(inputs[0])
        modes = [_outputs_of(graph, inputs, state, samples) for graph in graphs]
        for name in modes[-1] | modes[0]:
            found = [outputs[name] for outputs in modes if name in outputs]
            if name in program and found[0].name != name:
                raise Error(f"the output '{name}' has the name of an input or a parameter")
            if len(found) == 2:
                nn.if_training(*found, name=name)
            elif found[0].name != name:
                nn.identity(found[0], name=name)
        if optimizer is not None:
            if "loss" not in modes[0]:
                raise Error(f"the module returns no 'loss', but {', '.join(modes[0]) or 'nothing'}")
            is_same = len(modes) == 1 or "loss" not in modes[1]
            optimizer.minimize(
                program["loss"] if is_same else nn.identity(modes[0]["loss"], name="_loss")
            )
    return program


def _declare_inputs(example: capture.Example) -> Iterator[Value | Whole]:
    arguments = iter(example.arguments)
    for name in example.names:
        tensor = next(arguments)
        layout = Layout((1, *tensor.shape[1:]), tensor.dtype, 0)
        if name in example.lists:
            lists = cleave.input(name, [None, None], layout.kind)
            next(arguments)
            yield from (Whole(ENTRIES, lists), Whole(STARTS, lists))
        else:
            yield Value(cleave.input(name, layout.own_shape, layout.kind), layout)


def _one_for_each_sample(first: Value | Whole) -> Variable:
    x = nn.pad(first.var, 1)[1] if isinstance(first, Whole) else nn.flatten(first.var)
    return nn.ones_like(x[:, 0])


def _placeholders(graph: ExportedProgram) -> Iterator[tuple[torch.fx.Node, Any]]:
    return zip(
        graph.graph.find_nodes(op="placeholder"), graph.graph_signature.input_specs, strict=True
    )


def _declare_state(
    graphs: list[ExportedProgram], tensors: Mapping[str, torch.Tensor]
) -> dict[str, Any]:
    first = weights.first_names(tensors)
    uses: dict[str, list[weights.Use]] = defaultdict(list)
    for graph in graphs:
        for node, spec in _placeholders(graph):
            if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
                uses[first[spec.target.removeprefix(capture.PREFIX)]] += [
                    (node, n) for n in node.users
                ]
    declared = {
        name: weights.declare(name, tensors[name], uses[name]) for name in tensors if uses[name]
    }
    return {capture.PREFIX + name: declared.get(first[name]) for name in tensors}


def _outputs_of(
    graph: ExportedProgram, inputs: list[Value | Whole], state: Mapping[str, Any], samples: Variable
) -> dict[str, Variable]:
    values, given, batch = {}, iter(inputs), None
    for node, spec in _placeholders(graph):
        if spec.kind == InputKind.USER_INPUT:
            values[node] = next(given)
            batch = node.meta["val"].shape[0].node.expr  # the last is never a list's values
        else:
            values[node] = (
                state[spec.target] if spec.target in state else graph.constants[spec.target]
            )
    results = []
    for result, spec in zip(
        graph.graph.output_node().args[0], graph.graph_signature.output_specs, strict=True
    ):
        if spec.kind == OutputKind.USER_OUTPUT:
            results.append(result)
        elif spec.kind != OutputKind.USER_INPUT_MUTATION and not spec.target.endswith(
            _OF_BATCH_NORM
        ):
            name = spec.target.removeprefix(capture.PREFIX)
            raise Error(
                f"the module changes '{name}', which only batch norm may do{line_of(result)}"
            )
    named = tree_unflatten(results, graph.call_spec.out_spec)
    for name, result in named.items():
        if not isinstance(result, torch.fx.Node):
            raise Error(
                f"the output '{name}' must be one tensor; a module returns the loss, or a dict"
            )
    lowering = Lowering(values, batch, samples)
    lowering.follow(graph.graph, results)
    outputs = {}
    for name, result in named.items():
        try:
            outputs[name] = with_batch_first(value_of(lowering.value(result)))
        except Error as error:
            raise Error(f"cannot convert the output '{name}': {error}") from None
    return outputs
