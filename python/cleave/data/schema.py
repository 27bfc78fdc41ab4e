"""What the columns of some data mean."""

import json
from typing import Any, Unpack

from cleave import _core
from cleave.data import _options
from cleave.data._sources import Data, sources_of, sources_to_infer_from, stream_of
from cleave.data.batches import Dataset


class Schema:
    """The role of each column and its scaling, so that new files are read as the first were.

    Its datasets fill the inputs "ids", "dense", "label" and "weight", and one named after each
    list. `str(schema)` says what was decided.

    With several labels, the attributes of a label and a weight are those of the first, and
    `with_label` has the others'.

    Attributes:
        label: the label's column, or None if there is none.
        labels: the columns of all labels, in the order in which they were named.
        weight: the column of the samples' weights, or None.
        weight_mean: the mean of those weights, or None if the schema does not have it.
        categorical: the columns of "ids", such as "user" or "when.hour".
        context: the places of those that name neither a user nor an item.
        numeric: the columns of "dense"; one with several numbers counts once for each.
        lists: the inputs that take a list of categories, each named after its column.
        weighted_lists: those of `lists` that have a number for each entry, in "NAME.weights".
        targets: for a list that shares its ids with a categorical column, that column's place.
        task: "binary", "multiclass" or "regression".
        classes: the label's values; a label is fed as its place here.
        label_mean, label_deviation: of a regression's label, which is fed unscaled.
    """

    def __init__(self, compiled: _core.Schema) -> None:
        self._compiled = compiled
        saved = json.loads(compiled.to_json())

        def having(role: str) -> dict[str, Any]:
            return {each["name"]: each for each in saved["columns"] if each["role"] == role}

        labels = having("label")
        self.labels = tuple(sorted(labels, key=lambda name: labels[name].get("label_number", 0)))
        self.label: str | None = next(iter(self.labels), None)
        label = saved | labels.get(self.label or "", {})
        self.label_mean: float = label.get("center", 0.0)
        self.label_deviation: float = label.get("spread", 1.0)
        self.task: str = label["task"]
        self.classes: tuple[str, ...] = tuple(label["classes"])
        weights = having("weight").values()
        weight: Any = next((w for w in weights if self.label in w.get("weighs", [self.label])), {})
        self.weight: str | None = weight.get("name")
        self.weight_mean: float | None = weight.get("center") or None
        self.categorical = tuple(having("categorical"))
        self.context = tuple(
            place for place, each in enumerate(having("categorical").values()) if "context" in each
        )
        self.numeric = tuple(
            name if column["width"] == 1 else f"{name}[{i}]"
            for name, column in having("numeric").items()
            for i in range(column["width"])
        )
        inputs = compiled.input_names()
        self.lists = tuple(inputs[name] for name in having("list"))
        self.weighted_lists = tuple(
            inputs[name] for name in having("list") if f"{name}.weights" in having("number list")
        )
        hashed_as = [column["hashed_as"] for column in having("categorical").values()]
        self.targets = {
            inputs[name]: hashed_as.index(column["hashed_as"])
            for name, column in having("list").items()
            if column["hashed_as"] and column["hashed_as"] in hashed_as
        }
        self._of_version_1 = [
            each["name"]
            for each in saved["columns"]
            if saved["version"] == 1 or "version_1" in each
        ]

    @staticmethod
    def infer(paths: Data, **options: Unpack[_options.InferOptions]) -> "Schema":
        """Looks at the start of the data, and decides what the options leave open."""
        _options.check_names(options, _options.InferOptions)
        roles = _options.fill(_core.Roles(), options)
        read = _options.fill(_core.ReadOptions(), options)
        return Schema(_core.infer_schema(sources_to_infer_from(paths, options), roles, read))

    def grown(self, paths: Data, **options: Unpack[_options.InferOptions]) -> "Schema":
        """This schema, and after its own the columns that only this data has.

        Its columns keep their roles, ids and scaling, so `warm_start(grow=True)` can go on from a
        model of it. The options are for the new columns.
        """
        _options.check_names(options, _options.InferOptions)
        roles = _options.fill(_core.Roles(), options)
        read = _options.fill(self._compiled.read_options(), options)
        sources = sources_to_infer_from(paths, options, self._of_version_1)
        return Schema(_core.grow_schema(self._compiled, sources, roles, read))

    def with_label(self, label: str) -> "Schema":
        """The same schema with only this one of its labels. The others are ignored."""
        return Schema(self._compiled.with_label(label))

    def input_name(self, column: str) -> str:
        """What a list's or a label's column is called in the names of inputs and metrics."""
        return self._compiled.input_names()[column]

    def dataset(
        self,
        paths: Data,
        *,
        labelled: bool = True,
        keep: _options.Columns = (),
        group: _options.Column | None = None,
        **options: Unpack[_options.BatchOptions],
    ) -> Dataset:
        """Batches of this or other data with these columns, in any order and format.

        Args:
            paths: files, folders, globs or a pipe; a frame, an Arrow table or an array; or a topic.
            labelled: if false, the label and the weight are not read, and need not be there.
            keep: columns whose cells each feed also has, under "keep", as one list of str each.
            group: any column of the files. Its ids fill "ids.group", for a group AUC.
            options: `batch_size`, `shuffle`, `seed`, and the others of docs/data.md.
        """
        _options.check_names(options, _options.BatchOptions)
        stream = stream_of(paths, options, self._of_version_1)
        sources = [] if stream else sources_of(paths, self._of_version_1)
        order = _options.order_of(options)
        read = _options.fill(self._compiled.read_options(), options)
        kept = {f"keep {i}": column for i, column in enumerate(_options.names(keep, "keep"))}
        return Dataset(
            lambda program, taker: _core.schema_dataset(
                sources,
                stream,
                self._compiled,
                read,
                order,
                labelled,
                None if group is None else _options.names(group, "group")[0],
                {} if taker == "trainer" else kept,
                None if taker == "map" else program,
            ),
            order,
            list(kept),
        )

    def to_json(self) -> str:
        return self._compiled.to_json()

    @staticmethod
    def from_json(text: str) -> "Schema":
        return Schema(_core.Schema.from_json(text))

    def __str__(self) -> str:
        return self._compiled.describe()

    def __repr__(self) -> str:
        if len(self.labels) > 1:
            return f"<cleave.Schema with the labels {', '.join(map(repr, self.labels))}>"
        return f"<cleave.Schema with the label {self.label!r} ({self.task})>"
