"""A ready-made model's predictions on one thread: by Predictor, or by onnxruntime on its export."""

import functools
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import cleave_model
import numpy as np
import onnxruntime
import workload as w

import cleave
from cleave import models

STEPS = 60  # of training, whose batches are then predicted
SECONDS, LEAST_PASSES = 0.5, 5

Feed = dict[str, np.ndarray]


def trained(folder: Path, name: str, batches: list[Feed]) -> tuple[Path, Path]:
    """The checkpoint and its export, which a model's first contestant makes."""
    checkpoint, export = folder / name, folder / f"{name}.onnx"
    if not export.exists():
        with cleave.Trainer(models.build(name, models.CRITEO)) as trainer:
            trainer.train(batches)
            trainer.save(checkpoint)
        cleave.export_onnx(checkpoint, export)
    return checkpoint, export


def seconds_per_call(call: Callable[[Feed], object], feeds: list[Feed]) -> float:
    """The median over several passes."""
    passes: list[float] = []
    while len(passes) < LEAST_PASSES or sum(passes) < SECONDS:
        start = time.perf_counter()
        for feed in feeds:
            call(feed)
        passes.append(time.perf_counter() - start)
    return statistics.median(passes) / len(feeds)


def main() -> None:
    parser = w.argument_parser(__doc__, ["deepfm", "dcn", "dlrm"])
    parser.add_argument("system", choices=["predictor", "onnxruntime"])
    parser.add_argument("batch", type=int)
    args = parser.parse_args()
    batches = cleave_model.feeds(w.load(args.folder, "timed0"))[:STEPS]
    checkpoint, export = trained(args.folder, args.workload, batches)
    feeds = [{name: batch[name][: args.batch] for name in ("ids", "dense")} for batch in batches]
    call = cleave.Predictor(checkpoint, fetch=["prediction"]).predict
    if args.system == "onnxruntime":
        expected = call(feeds[0])["prediction"]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        call = functools.partial(onnxruntime.InferenceSession(export, options).run, None)
        np.testing.assert_allclose(call(feeds[0])[0], expected, atol=1e-5)
    w.report(value=len(feeds[0]["ids"]) / seconds_per_call(call, feeds))


if __name__ == "__main__":
    main()
