"""Keeps a run's metrics: as JSON lines, as TensorBoard events, and as a picture."""

import contextlib
import json
import math
import re

from cleave._drafts import drafting
from cleave.cli._growing_file import GrowingFile
from cleave.cli._run_folder import RunFolder, replace_text
from cleave.cli._tensorboard import EventFile
from cleave.cli._trainer import Record

_CURVES = (
    ("train", "C0.-", "training, over {span}"),
    ("validation", "C2o--", "validation"),
    ("test", "C1o--", "test"),
)
_PLOTS_IN_A_ROW = 4


def metrics_of(record: Record) -> dict[str, float | None]:
    return {k: v for k, v in record.items() if k not in ("kind", "step", "epoch", "samples")}


def title_of(metric: str) -> str:
    title = re.sub(r"^(group_auc|auc|rmse|ndcg)(?=_|$)", lambda word: word[0].upper(), metric)
    return re.sub(r"^(recall|NDCG)_at_", r"\1@", title).replace("GROUP_AUC", "group AUC")


class History:
    def __init__(self, folder: RunFolder, is_stream: bool = False) -> None:
        self._span = "recent samples" if is_stream else "the epoch so far"
        self._folder = folder
        self._metrics = GrowingFile(folder.metrics)
        self._events: EventFile | None = None

    def take(self, record: Record) -> None:
        if record["kind"] == "start":
            # The job that a replacement joins has lost none of the steps in the history.
            steps = [each["step"] for each in self._read()] if record["is_replacement"] else []
            self._go_back_to(max([record["step"], *steps]))
            return
        if record["kind"] == "progress":
            return
        self._metrics.append(json.dumps(record).encode() + b"\n")
        assert self._events is not None
        metrics = metrics_of(record).items()
        scalars = {f"{name}/{record['kind']}": v for name, v in metrics if v is not None}
        self._events.add_scalars(record["step"], scalars)

    def close(self) -> None:
        if self._events is not None:
            self._events.close()
            self._metrics.close()
            self._draw(self._read())

    def _go_back_to(self, step: int) -> None:
        """Forgets the steps after the checkpoint, which are about to be run again."""
        self._metrics.close()
        if self._events is not None:
            self._events.close()
        kept = [record for record in self._read() if record["step"] <= step]
        replace_text(self._folder.metrics, "".join(json.dumps(record) + "\n" for record in kept))
        self._events = EventFile(self._folder.tensorboard, step + 1)

    def _read(self) -> list[Record]:
        records = []
        with contextlib.suppress(FileNotFoundError), self._folder.metrics.open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError):  # a crash may have cut the line short
                    records.append(json.loads(line))
        return records

    def _draw(self, records: list[Record]) -> None:
        from matplotlib.figure import Figure

        names = list(dict.fromkeys(["loss", *(name for r in records for name in metrics_of(r))]))
        rows, columns = math.ceil(len(names) / _PLOTS_IN_A_ROW), min(len(names), _PLOTS_IN_A_ROW)
        figure = Figure(figsize=(4 * columns, 3.6 * rows), layout="constrained")
        lines = {}
        for place, name in enumerate(names, 1):
            axes = figure.add_subplot(rows, columns, place)
            for kind, style, label in _CURVES:
                chosen = [r for r in records if r["kind"] == kind and r.get(name) is not None]
                if chosen:
                    steps, values = [r["step"] for r in chosen], [r[name] for r in chosen]
                    (lines[label.format(span=self._span)],) = axes.plot(steps, values, style)
            axes.set_title(title_of(name), parse_math=False)
            axes.set_xlabel("step")
            axes.grid(alpha=0.3)
        figure.legend(lines.values(), lines, loc="outside lower center", ncols=2, frameon=False)
        with drafting(self._folder.path) as draft:
            figure.savefig(draft(self._folder.curves.name))
