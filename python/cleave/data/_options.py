"""From keyword arguments to the option records of the compiled reader."""

import difflib
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict, TypeVar

from cleave import _core
from cleave._arguments import ArgumentError

# A column's name, or its place from 1.
Column = str | int
Columns = Column | Sequence[Column]
Scaling = Literal["auto", "standard", "log", "none"]
Task = Literal["binary", "multiclass", "regression"]
Classes = Sequence[str | float]

_SHUFFLE_BUFFER = 1 << 17


class Reading(TypedDict, total=False):
    """How files are laid out. What is not given is found from the files."""

    format: str
    separator: str
    header: bool
    columns: Sequence[str]
    decimal: str
    list_separator: str
    slot_order: str
    encoding: str
    skip_rows: int
    skip_bad_lines: bool
    quotes: bool


class Roles(TypedDict, total=False):
    """What columns mean. What is not given is inferred."""

    label: Columns
    weight: Column | Mapping[str, Column]
    categorical: Columns
    numeric: Columns
    lists: Columns
    ids: Columns
    shared: Sequence[Sequence[Column]]
    ignore: Columns
    task: Task | Mapping[str, Task]
    classes: Classes | Mapping[str, Classes]
    scaling: Scaling | Mapping[str, Scaling]


class Order(TypedDict, total=False):
    """Which samples a pass holds, in which order, and who gets them."""

    batch_size: int
    shuffle: bool | int
    seed: int
    split: Literal["train", "test"]
    test_fraction: float
    shard_files: bool
    even_end: bool


class Following(TypedDict, total=False):
    """Whether the paths are a stream, whose files are read as they appear. A topic always is."""

    follow: bool


class InferOptions(Reading, Following, Roles, total=False):
    """The options of `Schema.infer`."""

    needs_label: bool


class BatchOptions(Reading, Following, Order, total=False):
    """The options of `Schema.dataset`."""


class DatasetOptions(Reading, Following, Roles, Order, total=False):
    """The options of `cleave.dataset`."""


def _name(column: Any) -> str:
    return column if isinstance(column, str) else str(operator.index(column))


def names(columns: Any, what: str) -> list[str]:
    try:
        return [_name(each) for each in ([columns] if isinstance(columns, str | int) else columns)]
    except TypeError:
        raise ArgumentError(f"{what}: expected a column or a list, got {columns!r}") from None


def _groups(groups: Any) -> list[list[str]]:
    if any(isinstance(group, str | int) for group in groups):
        raise ArgumentError(f"shared: expected a list of lists of columns, got {groups!r}")
    return [names(group, "shared") for group in groups]


def _split(name: str) -> _core.Split:
    if name not in ("train", "test"):
        raise _core.Error(f"split must be 'train' or 'test', got {name!r}")
    return _core.Split[name]


_NAME_LISTS = ("columns", "categorical", "numeric", "lists", "ids", "ignore")
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "weight": _name,
    "shared": _groups,
    "classes": lambda classes: [str(each) for each in classes],
    "shuffle": lambda size: _SHUFFLE_BUFFER * size if isinstance(size, bool) else size,
    "split": _split,
}

Record = TypeVar("Record", _core.ReadOptions, _core.Roles, _core.Order)


def check_names(options: Mapping[str, object], allowed: type) -> None:
    known = list(allowed.__annotations__)
    for name in options:
        if name not in known:
            near = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {near[0]}?" if near else f"there are {', '.join(known)}"
            raise ArgumentError(f"there is no option {name}; {hint}")


def fill(record: Record, options: Mapping[str, object]) -> Record:
    """Sets those options that belong to the record. None leaves one as it is."""
    for name, value in options.items():
        if value is None or not hasattr(record, name):
            continue
        if name in _NAME_LISTS:
            value = names(value, name)
        convert = _CONVERSIONS.get(name, lambda value: value)
        try:
            if isinstance(record, _core.Roles) and name == "label":
                record.label, *record.more_labels = names(value, name) or [""]
            elif isinstance(value, Mapping) and hasattr(record, f"{name}_of"):
                setattr(record, f"{name}_of", {_name(k): convert(v) for k, v in value.items()})
            else:
                setattr(record, name, convert(value))
        except ArgumentError:
            raise
        except TypeError:
            raise ArgumentError(f"{name} cannot be {value!r}") from None
    return record


def order_of(options: Mapping[str, object]) -> _core.Order:
    if (options.get("split") is None) != (options.get("test_fraction") is None):
        raise _core.Error("test_fraction and split ('train' or 'test') go together")
    return fill(_core.Order(), options)
