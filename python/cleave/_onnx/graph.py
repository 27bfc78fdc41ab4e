"""An ONNX graph under construction."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from cleave._core import VERSION, Error

ML_DOMAIN = "ai.onnx.ml"
_OPSETS = (helper.make_opsetid("", 18), helper.make_opsetid(ML_DOMAIN, 2))


def _element_type(dtype: DTypeLike) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


class Graph:
    """Values are known by their names. The unnamed ones get an '@', which no user's name has."""

    def __init__(self) -> None:
        self._graph = onnx.GraphProto(name="cleave")
        self._unnamed = 0

    def _new_name(self) -> str:
        self._unnamed += 1
        return f"@{self._unnamed}"

    def node(self, kind: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        """Adds a node with one output, and returns that output."""
        name = name or self._new_name()
        self._graph.node.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def constant(self, value: ArrayLike, dtype: DTypeLike, name: str = "") -> str:
        name = name or self._new_name()
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def ints(self, value: ArrayLike) -> str:
        return self.constant(value, np.int64)

    def floats(self, value: ArrayLike) -> str:
        return self.constant(value, np.float32)

    def cast(self, x: str, dtype: DTypeLike) -> str:
        return self.node("Cast", x, to=_element_type(dtype))

    def full(self, shape: str, value: float, dtype: DTypeLike = np.float32) -> str:
        element = numpy_helper.from_array(np.array([value], dtype))
        return self.node("ConstantOfShape", shape, value=element)

    def slice(self, x: str, axis: int, start: int, stop: int = 2**62) -> str:
        return self.node("Slice", x, self.ints([start]), self.ints([stop]), self.ints([axis]))

    def expand_dims(self, x: str, *axes: int) -> str:
        return self.node("Unsqueeze", x, self.ints(axes)) if axes else x

    def length(self, x: str) -> str:
        """The length of the first axis, as int64[1]."""
        return self.node("Shape", x, end=1)

    def add_input(self, name: str, dtype: str, shape: Sequence[int | str | None]) -> None:
        self._graph.input.append(helper.make_tensor_value_info(name, _element_type(dtype), shape))

    def add_output(self, name: str, dtype: str, shape: Sequence[int | str | None]) -> None:
        self._graph.output.append(helper.make_tensor_value_info(name, _element_type(dtype), shape))

    def serialized(self, metadata: Mapping[str, str]) -> bytes:
        """The model's file, which has passed ONNX's own checker."""
        model = helper.make_model(
            self._graph,
            opset_imports=_OPSETS,
            ir_version=helper.find_min_ir_version_for(list(_OPSETS)),
            producer_name="cleave",
            producer_version=VERSION,
        )
        helper.set_model_props(model, dict(metadata))
        data: bytes = model.SerializeToString()
        try:
            onnx.checker.check_model(data)
        except onnx.checker.ValidationError as error:
            raise Error(f"the model is not valid as ONNX: {error}") from None
        return data
