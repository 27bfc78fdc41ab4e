"""Turns the part of a forward block that some variables need into an ONNX graph."""

from collections.abc import Collection, Mapping, Sequence

from cleave._core import Checkpoint, Error, Op, Program, Variable
from cleave._onnx.graph import Axes, Graph
from cleave._onnx.rules import RULES, Call
from cleave._onnx.tables import InsideRows, Rows


def _read_by(op: Op) -> list[str]:
    return op.inputs[1:] if op.type == "if_training" else op.inputs


def ops_needed_for(program: Program, names: Sequence[str], known: Collection[str] = ()) -> list[Op]:
    """In their order, the forward ops that the variables depend on, given those in `known`."""
    forward = [op for block in program.blocks if block.name == "forward" for op in block.ops]
    written = {output for op in forward for output in op.outputs}
    for name in names:
        if program[name].kind == "table" or (
            program[name].role == "temporary" and name not in written
        ):
            raise Error(f"'{name}' cannot be exported: it is not a result of the forward block")
    wanted = set(names)
    needed = []
    for op in reversed(forward):
        if any(output in wanted and output not in known for output in op.outputs):
            needed.append(op)
            wanted.update(_read_by(op))
    return needed[::-1]


def _axes(var: Variable) -> Axes:
    """The shape of the variable's array: for a list per sample, of all the entries."""
    shape: list[int | str | None] = [*var.shape]
    if var.kind == "ragged":
        return shape[1:]
    return ["batch", *shape[1:]] if shape[:1] == [None] else shape


class Translation:
    """`fed` renames the results of lookups whose rows the caller supplies."""

    def __init__(
        self, checkpoint: Checkpoint, tables: Mapping[str, Rows], fed: Mapping[str, str]
    ) -> None:
        self.graph = Graph()
        self._checkpoint = checkpoint
        self._program = checkpoint.program
        self._tables = tables
        self._fed = fed
        self._inside: dict[str, InsideRows] = {}
        self._values: dict[str, str] = {}
        self._writers: dict[str, Op] = {
            output: op
            for block in self._program.blocks
            for op in block.ops
            for output in op.outputs
        }
        self._offsets: dict[str, str] = {}

    def add_outputs(self, outputs: Mapping[str, str], with_offsets: bool) -> None:
        """`outputs` has the variable for each of the graph's names."""
        for op in ops_needed_for(self._program, list(outputs.values()), self._fed):
            self._values[op.outputs[0]] = self._translate(op)
        for name, source in outputs.items():
            var = self._program[source]
            if var.kind == "ragged" and with_offsets:
                self._add_output(f"{name}.offsets", self._offsets_of(source), "int64", [None])
                name += ".values"
            self._add_output(name, self._value(source), var.dtype, _axes(var))

    def _add_output(self, name: str, value: str, dtype: str, shape: Axes) -> None:
        if value != name:
            self.graph.node("Identity", value, name=name)
        self.graph.add_output(name, dtype, shape)

    def _translate(self, op: Op) -> str:
        if op.type == "lookup" and op.inputs[0] in self._tables:
            table, ids = op.inputs
            if table not in self._inside:
                self._inside[table] = self._tables[table].add_to(self.graph)
            return self._inside[table].lookup(self.graph, self._value(ids))
        if op.type not in RULES:
            raise Error(f"'{op.outputs[0]}' cannot be exported: ONNX has nothing like {op.type}")
        variables = [self._program[name] for name in _read_by(op)]
        output = self._program[op.outputs[0]]
        # Only an op along lists reads their offsets, and a model should not ask for more.
        is_along = output.kind != "ragged" or (op.type == "cumsum" and op.attrs["axis"] == 1)
        reads_lists = is_along and bool(variables) and variables[0].kind == "ragged"
        offsets = self._offsets_of(op.inputs[0]) if reads_lists else ""
        inputs = [self._value(name) for name in _read_by(op)]
        return RULES[op.type](self.graph, Call(inputs, variables, output, op.attrs, offsets))

    def _value(self, name: str) -> str:
        if name not in self._values:
            var = self._program[name]
            if var.role in ("parameter", "state"):
                shape = [length or 0 for length in var.shape]
                value = self.graph.deferred(
                    shape, var.dtype, lambda: [self._checkpoint.read(name)], name
                )
            else:
                value = self._fed.get(name, f"{name}.values" if var.kind == "ragged" else name)
                self.graph.add_input(value, var.dtype, _axes(var))
            self._values[name] = value
        return self._values[name]

    def _offsets_of(self, name: str) -> str:
        while name in self._writers:
            name = next(x for x in self._writers[name].inputs if self._program[x].kind == "ragged")
        if name not in self._offsets:
            self._offsets[name] = f"{name}.offsets"
            self.graph.add_input(self._offsets[name], "int64", [None])
        return self._offsets[name]
