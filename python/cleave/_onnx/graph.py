"""An ONNX graph under construction."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from cleave._core import VERSION, Error
from cleave._onnx.wire import Encoded, message, proto

ML_DOMAIN = "ai.onnx.ml"
_OPSETS = {"": 18, ML_DOMAIN: 2}
_IR_VERSION = 8  # the first that has those

# Gives a tensor's elements in order, as any number of arrays.
Elements = Callable[[], Iterable[NDArray[Any]]]
Axes = Sequence[int | str | None]


def _element_type(dtype: DTypeLike) -> int:
    name = np.dtype(dtype).name
    name = {"float32": "float", "float64": "double"}.get(name, name)
    return int(proto.TensorProto.DataType.Value(name.upper()))


def _tensor(shape: Sequence[int], dtype: DTypeLike, elements: Elements, **name: str) -> Encoded:
    stored = np.dtype(dtype).newbyteorder("<")

    def raw(piece: NDArray[Any]) -> memoryview:
        return np.asarray(piece, stored).ravel().data

    # Unlike a loop's variable, `map` lets go of each piece before it asks for the next.
    data = Encoded(math.prod(shape) * stored.itemsize, lambda: map(raw, elements()))
    return message(
        proto.TensorProto, dims=shape, data_type=_element_type(dtype), raw_data=data, **name
    )


def _attribute(name: str, value: Any) -> Encoded:
    kinds = proto.AttributeProto
    match value:
        case int():
            return message(kinds, name=name, type=kinds.INT, i=int(value))
        case float():
            return message(kinds, name=name, type=kinds.FLOAT, f=value)
        case str():
            return message(kinds, name=name, type=kinds.STRING, s=value.encode())
        case Encoded():
            return message(kinds, name=name, type=kinds.TENSOR, t=value)
    return message(kinds, name=name, type=kinds.INTS, ints=value)


def _value_info(name: str, dtype: str, shape: Axes) -> proto.ValueInfoProto:
    info = proto.ValueInfoProto(name=name)
    tensor = info.type.tensor_type
    tensor.elem_type = _element_type(dtype)
    tensor.shape.SetInParent()  # even for a scalar
    for axis in shape:
        tensor.shape.dim.add(**{"dim_param" if isinstance(axis, str) else "dim_value": axis})
    return info


class Graph:
    """Values are known by their names. The unnamed ones get an '@', which no user's name has."""

    def __init__(self) -> None:
        self._nodes: list[Encoded] = []
        self._initializers: list[Encoded] = []
        self._inputs: list[proto.ValueInfoProto] = []
        self._outputs: list[proto.ValueInfoProto] = []
        self._names: set[str] = set()
        self._unnamed = 0

    def _define(self, name: str) -> str:
        if not name:
            self._unnamed += 1
            return f"@{self._unnamed}"
        if name in self._names:
            raise Error(f"the model is not valid as ONNX: two of its values are named '{name}'")
        self._names.add(name)
        return name

    def node(
        self, kind: str, *inputs: str, name: str = "", domain: str | None = None, **attributes: Any
    ) -> str:
        """Adds a node with one output, and returns that output."""
        name = self._define(name)
        self._nodes.append(
            message(
                proto.NodeProto,
                op_type=kind,
                domain=domain,
                input=inputs,
                output=[name],
                attribute=[_attribute(key, attributes[key]) for key in sorted(attributes)],
            )
        )
        return name

    def deferred(self, shape: Sequence[int], dtype: DTypeLike, read: Elements, name: str) -> str:
        """A constant whose elements are read only while the file is written."""
        name = self._define(name)
        self._initializers.append(_tensor(shape, dtype, read, name=name))
        return name

    def constant(self, value: ArrayLike, dtype: DTypeLike) -> str:
        array = np.asarray(value, dtype)
        return self.deferred(array.shape, dtype, lambda: [array], "")

    def ints(self, value: ArrayLike) -> str:
        return self.constant(value, np.int64)

    def floats(self, value: ArrayLike) -> str:
        return self.constant(value, np.float32)

    def cast(self, x: str, dtype: DTypeLike) -> str:
        return self.node("Cast", x, to=_element_type(dtype))

    def full(self, shape: str, value: float, dtype: DTypeLike = np.float32) -> str:
        element = _tensor([1], dtype, lambda: [np.array([value], dtype)])
        return self.node("ConstantOfShape", shape, value=element)

    def slice(self, x: str, axis: int, start: int, stop: int = 2**62) -> str:
        return self.node("Slice", x, self.ints([start]), self.ints([stop]), self.ints([axis]))

    def expand_dims(self, x: str, *axes: int) -> str:
        return self.node("Unsqueeze", x, self.ints(axes)) if axes else x

    def length(self, x: str) -> str:
        """The length of the first axis, as int64[1]."""
        return self.node("Shape", x, end=1)

    def add_input(self, name: str, dtype: str, shape: Axes) -> None:
        self._inputs.append(_value_info(self._define(name), dtype, shape))

    def add_output(self, name: str, dtype: str, shape: Axes) -> None:
        self._outputs.append(_value_info(name, dtype, shape))

    def write(self, path: Path, metadata: Mapping[str, str]) -> None:
        graph = message(
            proto.GraphProto,
            name="cleave",
            node=self._nodes,
            initializer=self._initializers,
            input=self._inputs,
            output=self._outputs,
        )
        model = message(
            proto.ModelProto,
            graph=graph,
            opset_import=[{"domain": name, "version": n} for name, n in _OPSETS.items()],
            ir_version=_IR_VERSION,
            producer_name="cleave",
            producer_version=VERSION,
            metadata_props=[{"key": key, "value": value} for key, value in metadata.items()],
        )
        with path.open("wb") as file:
            file.writelines(model.pieces())
