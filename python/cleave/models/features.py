"""What a model is given: a description of the data, and the inputs declared from it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import cleave
from cleave import nn
from cleave._core import Error, Variable
from cleave.data import Schema

TASKS = ("binary", "regression", "multiclass")


@dataclass(frozen=True)
class Label:
    """One of several things to predict. Its attributes are like those of `Features`.

    Its inputs are "label.NAME", "label.NAME.known" (0 for a sample that lacks it) and, if it is
    `weighted`, "weight.NAME".
    """

    name: str
    task: str = "binary"
    _: KW_ONLY
    classes: int = 0
    mean: float = 0
    deviation: float = 1
    weighted: bool = False
    weight_mean: float = 1

    @staticmethod
    def of(schema: Schema, name: str = "") -> "Label":
        """The first label of this schema."""
        return Label(
            name,
            schema.task,
            classes=len(schema.classes),
            mean=schema.label_mean,
            deviation=schema.label_deviation,
            weighted=schema.weight is not None,
            weight_mean=schema.weight_mean or 1,
        )

    def __post_init__(self) -> None:
        if self.task not in TASKS:
            raise Error(f"the task must be one of {', '.join(TASKS)}, got {self.task!r}")
        if self.task == "multiclass" and self.classes < 2:
            raise Error(f"a multiclass task needs at least 2 classes, got {self.classes}")
        if not self.deviation > 0:
            raise Error(f"label_deviation must be above 0, got {self.deviation}")
        if not 0 < self.weight_mean < math.inf:
            raise Error(f"weight_mean must be above 0 and finite, got {self.weight_mean}")

    @property
    def outputs(self) -> int:
        """How many numbers a model gives for it."""
        return self.classes if self.task == "multiclass" else 1

    def own(self, name: str, joint: str = "_") -> str:
        """The name of this label's output, such as auc_click. A sole label adds nothing to it."""
        return f"{name}{joint}{self.name}" if self.name else name


@dataclass(frozen=True, kw_only=True)
class Features:
    """The columns of the data, and the inputs that carry them. An empty input is left out.

    Attributes:
        categorical: the width of the int64 input "ids".
        context: the places in "ids" of those that name neither a user nor an item, such as an hour.
        numeric: the width of the input "dense".
        lists: names of int64 inputs with a list of ids per sample.
        weighted_lists: those of `lists` that come with a value per id, as "NAME.weights".
        targets: for a list that is a history, the column of "ids" that it is a history of.
        weighted: whether each sample has a "weight".
        weight_mean: the weight that counts as one sample in training, so that one rate suits
            weights of any size.
        task: what "label" is: "binary" (0 or 1), "regression" or "multiclass" (int64).
        classes: the number of classes of a multiclass task.
        label_mean, label_deviation: a regression learns its label standardised with these, so
            that one rate suits labels of any size. Its "prediction" is in the label's own units.
        tables: options of `cleave.table` for every table, such as `max_rows`.
        labels: several labels, in the place of the attributes of one. A name is a binary label.
        grouped: whether each sample has an id in "ids.group", for a group AUC.
        events: that the data is `Histories`, and so has none of the other features.
    """

    categorical: int = 0
    numeric: int = 0
    lists: Sequence[str] = ()
    weighted_lists: Sequence[str] = ()
    targets: Mapping[str, int] = field(default_factory=dict)
    weighted: bool = False
    task: str = "binary"
    classes: int = 0
    label_mean: float = 0
    label_deviation: float = 1
    weight_mean: float = 1
    context: Sequence[int] = ()
    tables: Mapping[str, Any] = field(default_factory=dict)
    labels: Sequence[Label | str] = ()
    grouped: bool = False
    events: bool = False

    @staticmethod
    def of(schema: Schema) -> "Features":
        """The features that this schema's datasets feed."""
        first = Label.of(schema)
        several = schema.labels if len(schema.labels) > 1 else ()
        return Features(
            categorical=len(schema.categorical),
            numeric=len(schema.numeric),
            lists=schema.lists,
            weighted_lists=schema.weighted_lists,
            targets=schema.targets,
            weighted=first.weighted,
            task=first.task,
            classes=first.classes,
            label_mean=first.mean,
            label_deviation=first.deviation,
            weight_mean=first.weight_mean,
            context=schema.context,
            labels=[Label.of(schema.with_label(name), schema.input_name(name)) for name in several],
        )

    def __post_init__(self) -> None:
        if isinstance(self.labels, str) or len(self.labels) == 1:
            raise Error("labels takes two or more; one label has the attributes task and weighted")
        if len({head.name for head in self.heads}) < len(self.heads):
            raise Error("two labels have the same name")
        if min(self.categorical, self.numeric) < 0:
            raise Error("a number of columns cannot be negative")
        if not (self.fields or self.numeric or self.events):
            raise Error("there are no features: no categorical, numeric or list column")
        for name in (*self.weighted_lists, *self.targets):
            if name not in self.lists:
                raise Error(f"{name!r} is not one of the lists")
        for name, column in self.targets.items():
            if not 0 <= column < self.categorical:
                raise Error(f"the target of {name!r} is column {column}, which 'ids' lacks")

    @property
    def fields(self) -> int:
        """How many columns are looked up in a table."""
        return self.categorical + len(self.lists)

    @property
    def subjects(self) -> list[int]:
        """The places in "ids" of the columns that are not context: users and items."""
        return [place for place in range(self.categorical) if place not in self.context]

    @property
    def outputs(self) -> int:
        """How many numbers a model gives for each sample."""
        return sum(head.outputs for head in self.heads)

    @property
    def heads(self) -> list[Label]:
        """All that a model predicts: the `labels`, or else the sole label, whose name is empty."""
        return [Label(each) if isinstance(each, str) else each for each in self.labels] or [
            Label(
                "",
                self.task,
                classes=self.classes,
                mean=self.label_mean,
                deviation=self.label_deviation,
                weighted=self.weighted,
                weight_mean=self.weight_mean,
            )
        ]


CRITEO = Features(categorical=26, numeric=13)
EVENTS = Features(events=True)


class Inputs:
    """Declares the inputs for some features in the current program."""

    def __init__(self, features: Features) -> None:
        if features.events:
            raise Error("only sasrec, bst, hstu and two_tower learn from a log of events")
        self.features = features
        self._ids = self._declare("ids", features.categorical, "int64")
        self.dense = self._declare("dense", features.numeric, "float32")
        self.lists = {name: cleave.input(name, [None, None], "int64") for name in features.lists}
        self.list_weights = {
            name: cleave.input(f"{name}.weights", [None, None]) for name in features.weighted_lists
        }

    @staticmethod
    def _declare(name: str, width: int, dtype: str) -> Variable | None:
        return cleave.input(name, [None, width], dtype) if width else None

    @property
    def ids(self) -> Variable:
        """The categorical columns, [batch, categorical]."""
        if self._ids is None:
            raise Error("this model needs a categorical column; name one in --categorical")
        return self._ids

    def table(self, name: str, dim: int, **options: Any) -> Variable:
        """`cleave.table`, with the options that the features give all tables."""
        return cleave.table(name, dim, **{**self.features.tables, **options})

    def column(self, index: int) -> Variable:
        """One categorical column, [batch]."""
        return nn.reshape(nn.take(self.ids, 1, [index]), [None])

    def pooled(self, table: Variable, name: str) -> Variable:
        """One list as [batch, dim]: the weighted sum of its rows, or with no weights their mean."""
        weights = self.list_weights.get(name)
        pool = "mean" if weights is None else "sum"
        return nn.lookup(table, self.lists[name], pool=pool, weights=weights)

    def embed(self, table: Variable) -> Variable:
        """A row for each categorical column and each list, [batch, fields, dim]."""
        if not self.features.fields:
            raise Error(
                "this model needs a categorical or a list column; name one in --categorical"
            )
        parts = [nn.lookup(table, self.ids)] if self.features.categorical else []
        parts += [nn.expand_dims(self.pooled(table, name), 1) for name in self.lists]
        return join(parts, axis=1)

    def with_dense(self, *parts: Variable) -> Variable:
        """The parts, flattened, and then the numeric columns: [batch, width]."""
        flat = [part if len(part.shape) == 2 else nn.flatten(part) for part in parts]
        return join(flat if self.dense is None else [*flat, self.dense], axis=1)

    def vector(self, dim: int) -> Variable:
        """All features side by side, with rows from a new table "emb" if there are any ids."""
        if not self.features.fields:
            return self.with_dense()
        return self.with_dense(self.embed(self.table("emb", dim)))


def join(parts: Sequence[Variable], axis: int) -> Variable:
    """Concatenates, unless there is only one part."""
    return parts[0] if len(parts) == 1 else nn.concat(parts, axis=axis)
