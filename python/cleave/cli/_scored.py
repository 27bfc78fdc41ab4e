"""A run's outputs for some files, in memory, so that any part of them can be measured."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa

import cleave
from cleave import _core, nn
from cleave.cli._arguments import WrongCall
from cleave.cli._run_folder import RunFolder
from cleave.models import Features, Label
from cleave.models.heads import Target, judge
from cleave.models.multitask import in_the_entire_space

_BATCH_SIZE = 4096


class Scored:
    def __init__(
        self,
        folder: RunFolder,
        paths: Sequence[str],
        group: str | None,
        by: Sequence[str],
        reading: dict[str, Any],
        memory: dict[str, Any],
    ) -> None:
        schema, model = folder.read_schema(), folder.read_settings()["model"]
        heads = Features.of(schema).heads
        if model == "linear":
            heads = [dataclasses.replace(heads[0], task="regression")]
        self.binary = [head for head in heads if head.task == "binary"]
        if group and not self.binary:
            raise WrongCall(f"{folder.path} has no binary label, so it has no --group")
        program = cleave.Program.load(folder.program)
        outputs = {head.own("output"): _output_of(program, head) for head in heads}
        predictor = cleave.Predictor(folder.checkpoint, outputs.values(), threads=None, **memory)
        data = schema.dataset(paths, batch_size=_BATCH_SIZE, keep=by, group=group, **reading)
        self._measures, self._counted = _measures(heads, group is not None, model == "esmm")
        inputs = [var.name for var in self._measures.vars if var.role == "input"]
        parts: dict[str, list[Any]] = {name: [] for name in inputs}
        cells: dict[str, list[Any]] = {column: [] for column in by}
        for feed in data.batches():
            for column, kept in zip(by, feed.pop("keep", []), strict=True):
                cells[column].append(pa.array(kept, pa.large_string()))
            found = predictor.predict({name: feed[name] for name in feed if name in program})
            feed |= {name: found[output] for name, output in outputs.items()}
            for name in inputs:
                parts[name].append(feed[name])
        if not any(map(len, parts[inputs[0]])):
            raise cleave.Error(f"there are no samples in {paths[0]}")
        self.skipped = data.skipped
        self._arrays = {name: np.concatenate(parts.pop(name)) for name in inputs}
        self._cells = {column: pa.concat_arrays(cells.pop(column)) for column in by}
        self._trainer = cleave.Trainer(self._measures, cluster=cleave.Cluster())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._trainer.close()

    def __len__(self) -> int:
        return len(next(iter(self._arrays.values())))

    def slices(self, column: str) -> dict[str, Any]:
        """The rows of each value, the most frequent first. Spellings of one value go together."""
        coded = self._cells[column].dictionary_encode()
        spellings = coded.dictionary.to_pylist()
        ids = _core.category_ids([*spellings, ""], "")
        _, firsts, values = np.unique(ids[:-1], return_index=True, return_inverse=True)
        codes = values[coded.indices.to_numpy()]
        sizes = np.bincount(codes)
        rows = np.split(np.argsort(codes, kind="stable"), sizes.cumsum()[:-1])
        names = ["" if ids[first] == ids[-1] else spellings[first] for first in firsts]
        return {names[i]: rows[i] for i in np.lexsort((firsts, -sizes))}

    def measure(self, rows: Any) -> dict[str, float]:
        """The loss and the metrics of these rows. One batch makes an AUC exact."""
        return self._trainer.evaluate([self._feed(rows)])

    def probabilities(self, rows: Any) -> Iterator[tuple[Any, Any, Any]]:
        """For each binary label, these rows' predictions, labels and weights."""
        feed = self._feed(rows)
        for head in self.binary:
            names = [head.own("prediction"), *self._counted[head.name]]
            found = self._trainer.predict(feed, names)
            predicted, labels, weights = (found[name].ravel() for name in names)
            yield predicted, labels, weights

    def _feed(self, rows: Any) -> dict[str, Any]:
        return {name: array[rows] for name, array in self._arrays.items()}


def _output_of(program: cleave.Program, head: Label) -> str:
    """What the prediction is made from: a probability near 1 would no longer tell its loss."""
    writers = {name: op for op in program.blocks[0].ops for name in op.outputs}
    name = head.own("prediction")
    return name if head.task == "regression" else writers[name].inputs[0]


def _measures(
    heads: list[Label], grouped: bool, is_chain: bool
) -> tuple[cleave.Program, dict[str, list[str]]]:
    """The metrics of training, from fed outputs, and the names of labels and weights."""
    with cleave.Program() as program:
        targets = [Target.declare(head) for head in heads]
        group = cleave.input("ids.group", [None, 1], "int64") if grouped else None
        means, counted = [], {}
        for target in in_the_entire_space(targets) if is_chain else targets:
            head, weight = target.head, target.counted()
            output = cleave.input(head.own("output"), [None, head.outputs])
            if head.task == "regression":
                output = (output - head.mean) / head.deviation
            else:
                # Fed as they are, logits between 0 and 1 would be refused as probabilities.
                output += 0.0
            weight = nn.ones_like(target.label) if weight is None else weight
            _, losses = judge(output, target, weight, group)
            means.append(nn.mean(losses, weight=weight))
            if head.name:
                nn.metric(means[-1], name=head.own("loss"))
            if head.task == "binary":
                nn.normalized_entropy(
                    output, target.label, weight=weight, name=head.own("normalized_entropy")
                )
                counted[head.name] = [nn.identity(each).name for each in (target.label, weight)]
        nn.identity(sum(means[1:], means[0]), name="loss")
    return program, counted
