"""Train one of the built-in models on data files."""

import argparse
import contextlib
import dataclasses
import json
import os
import sys
import tempfile
from pathlib import Path

import cleave
from cleave import _storage
from cleave._launcher import Lineup, Losses, launch
from cleave._launcher.keeper import is_kept
from cleave._launcher.roles import Memory
from cleave.cli import _catalog, _data, _events, _model, _schema, _stream
from cleave.cli._arguments import (
    MEMORY,
    WrongCall,
    add_json,
    add_mode,
    add_processes,
    copy_count,
    given,
    number_between,
    pserver_count,
    stored_path,
    whole_number,
)
from cleave.cli._failure import failing_as
from cleave.cli._history import History
from cleave.cli._job import Job
from cleave.cli._report import Report
from cleave.cli._run_folder import RunFolder, write_json
from cleave.cli._task import become_trainer_or_serve, find_task
from cleave.cli._trace import add_trace, start_trace
from cleave.cli._trainer import train
from cleave.cli._watch import Watcher

_JOINT_BATCH_SIZE = 256
_JOINT_ROWS_OF_EVENTS = 32
_HELD_OUT_FOR_PATIENCE = 0.1
_EPOCHS_WITH_PATIENCE = 100
_FEW_STEPS = 20
# With the model and the data, these tell one job from another.
_JOB_OPTIONS = ("mode", "seed", "shuffle", "test_fraction", "bfloat16_wire")
_PROCESS_OPTIONS = ("trainers", "pservers", "max_pservers", "colocate", "restarts", *MEMORY)
_TRAINER_OPTIONS = (
    *("mode", "replicas", "threads", "overlap", "max_lead", "device", "precision"),
    *("checkpoint_every", "checkpoint_seconds", "skip_non_finite", "bfloat16_wire", "copies"),
)
_TRAINER_COMMAND = [sys.executable, "-P", "-c", "from cleave.cli._trainer import main; main()"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _data.add_files(parser, "--data", "or a kafka:// topic, to train on", required=True, type=str)
    test = parser.add_mutually_exclusive_group()
    _data.add_files(test, "--test", "to test on after each epoch")
    test.add_argument(
        "--test-fraction",
        type=number_between(0, 1),
        metavar="F",
        help="test on this part of --data",
    )
    parser.add_argument(
        "--group",
        metavar="COLUMN",
        help="also test the mean AUC within each of its values, such as users",
    )
    add_json(parser)
    _stream.add_arguments(parser)
    _model.add_arguments(parser)

    add = parser.add_argument_group("training").add_argument
    add(
        "--epochs",
        type=whole_number(1),
        metavar="N",
        help=f"in all (default: 1, or {_EPOCHS_WITH_PATIENCE} with --patience)",
    )
    add(
        "--patience",
        type=whole_number(1),
        metavar="EPOCHS",
        help="stop after so many epochs that did not improve the model, and keep the best",
    )
    add("--max-steps", type=whole_number(1), metavar="N", help="stop once this step is reached")
    add(
        "--batch-size",
        type=whole_number(1),
        metavar="N",
        help=f"per trainer (default: {_JOINT_BATCH_SIZE} shared among the trainers, or "
        f"{_JOINT_ROWS_OF_EVENTS} rows of events)",
    )
    add("--seed", type=whole_number(0), default=0, metavar="N", help="(default: 0)")
    add(
        "--shuffle",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="take the samples in a seeded, random order (default: on)",
    )
    add("--device", default="cpu", help="cpu (default), cuda for a GPU each, or such as cuda:1")
    add(
        "--precision",
        choices=["float32", "tf32", "bfloat16"],
        default="float32",
        help="of matrix products; tf32 needs a GPU (default: float32)",
    )
    add("--skip-non-finite", action="store_true", help="skip batches that give a NaN or infinity")

    add = parser.add_argument_group("results").add_argument
    add(
        "--out", type=stored_path, metavar="DIR", help="keep the run here; the same call resumes it"
    )
    add(
        "--checkpoint-seconds",
        type=number_between(0),
        metavar="S",
        help="the longest time between saves (default: 600, or more if saves are slow; 0.5 for "
        "a stream)",
    )
    add("--checkpoint-every", type=whole_number(1), metavar="STEPS", help="save by steps instead")
    add(
        "--init-from",
        type=stored_path,
        metavar="RUN",
        help="start from this run's model and columns",
    )

    group = parser.add_argument_group(
        "distribution", "Without any of the first eight, this process starts no other."
    )
    add_processes(group)
    add_mode(group)
    group.add_argument(
        "--threads",
        type=whole_number(1, 1024),
        metavar="N",
        help="per trainer (default: its share of the cores)",
    )
    group.add_argument(
        "--replicas",
        type=whole_number(1),
        default=1,
        metavar="N",
        help="parts of each trainer's batch that count as trainers of their own",
    )
    group.add_argument(
        "--overlap", action="store_true", help="in async mode, compute while the last push travels"
    )
    group.add_argument(
        "--bfloat16-wire", action="store_true", help="halve the traffic by rounding what steps send"
    )
    add_trace(group)
    _data.add_roles(parser)
    _events.add_arguments(parser)
    _data.add_reading(parser).add_argument(
        "--skip-bad-lines", action="store_true", default=None, help="count them, and go on"
    )


def run(args: argparse.Namespace) -> None:
    args.is_log = _events.is_asked(args)
    _stream.check(args)
    args.epochs = args.epochs or (_EPOCHS_WITH_PATIENCE if args.patience else 1)
    if args.patience and not (args.is_log or args.test):
        args.test_fraction = args.test_fraction or _HELD_OUT_FOR_PATIENCE
    _check(args)
    launched = _asks_for_processes(args)
    if launched and (task := find_task()):
        if not become_trainer_or_serve(args, task):
            return
        launched = False
    cluster = cleave.Cluster() if launched else cleave.Cluster.from_environment()
    if not launched and copy_count(args) > 1 and not cluster.views:
        if not args.out:
            raise WrongCall("on a cluster, --copies 2 needs a shared folder: --out or CLEAVE_VIEWS")
        # A trainer may start the job before trainer 0 has claimed the checkpoint's folder.
        os.environ["CLEAVE_VIEWS"] = str(args.out / "views")
    if args.patience and not args.out and not cluster.is_local:
        raise WrongCall("on a cluster, --patience needs --out, a shared folder for the best model")
    if args.follow and not args.out and cluster.trainers > 1:
        raise WrongCall("on a cluster, a stream needs --out, a shared folder for its schema")
    with (
        failing_as(None if cluster.is_local else f"trainer {cluster.rank}"),
        contextlib.ExitStack() as stack,
    ):
        scratch = args.patience and not args.out
        keep_in = (
            Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cleave-")))
            if scratch
            else args.out
        )
        _run(args, cluster, launched, keep_in)


def _asks_for_processes(args: argparse.Namespace) -> bool:
    has_pservers = os.environ.get("CLEAVE_RENDEZVOUS") or os.environ.get("CLEAVE_PSERVERS")
    needs_pservers = copy_count(args) > 1 and not has_pservers
    return needs_pservers or any(given(args, _PROCESS_OPTIONS).values())


def _run(
    args: argparse.Namespace, cluster: cleave.Cluster, launched: bool, keep_in: Path | None
) -> None:
    trainers = args.trainers or cluster.trainers

    origin = RunFolder.trained(args.init_from) if args.init_from else None
    folder = RunFolder(args.out) if args.out else None
    log = _events.read(args, origin) if args.is_log else None
    if args.follow and folder and cluster.trainers > 1:
        schema = _schema.choose_once(args, folder, origin, cluster)
    else:
        schema = log.schema if log and log.schema else _schema.choose(args, folder, origin)
    model = _model.choose(args, schema, origin)
    program = _model.build(model, schema, args)
    job = _describe_job(args, program, schema, trainers, keep_in, origin)
    # A wrong path of a test is better found now than after the first epoch.
    material = job.open(log)
    data = material.data
    if cluster.rank > 0:
        start_trace(args.trace, afresh=False)
        train(job, material, emit=lambda record: None)
        return

    settings = model | {
        "data": folder and data.identity,
        "init-from": origin and str(origin.path.resolve()),
        **{name.replace("_", "-"): getattr(args, name) for name in _JOB_OPTIONS},
        **given(args, ["group", "follow"]),
        **({"patience": "set"} if args.patience else {}),
        **(dict(zip(_events.COLUMNS, log.columns, strict=True)) if log else {}),
    }
    with folder.claim(settings, schema, program, data) if folder else contextlib.nullcontext():
        start_trace(args.trace, afresh=not is_kept())
        print(_events.describe(log) if log else schema, file=sys.stderr)
        if not log and model["model"] in _catalog.RETRIEVERS:
            print(_catalog.describe(schema), file=sys.stderr)
        print(_model.describe(model), file=sys.stderr)
        if folder:
            _catalog.save(folder, model["model"], log, schema, args)
        expected = data.estimated_rows and data.estimated_rows * args.epochs
        history = History(folder, job.is_stream) if folder else None
        watcher = Watcher(expected, None if job.is_stream else args.epochs, history)
        losses = Losses()
        try:
            if launched:
                losses = _launch(job, args, watcher)
            else:
                train(job, material, watcher.take)
        finally:
            watcher.close()
        report = Report(watcher.chorus, losses)
        result = report.result
        if folder:
            write_json(folder.result, result)
    if job.test and result["test_loss"] is None:
        print("the test data has no sample, no weight, or no finite loss", file=sys.stderr)
    if result["steps"] < _FEW_STEPS and not (args.max_steps or args.follow):
        advice = "raise --epochs or lower --batch-size"
        print(f"few models learn much by step {result['steps']}: {advice}", file=sys.stderr)
    print(json.dumps(result) if args.json else report)


def _is_among(folder: Path, paths: str) -> bool:
    """Whether the files of this folder would be found by this path or glob."""
    folder = folder.resolve()
    pattern = str(_storage.as_path(paths).expanduser().resolve())
    for place in (folder, *folder.parents):
        if str(place) == pattern or place.match(pattern):
            return True
        if place.name.startswith((".", "_")):
            break
    return False


def _check(args: argparse.Namespace) -> None:
    _data.check(args)
    _events.check(args)
    if args.group and not (args.test or args.test_fraction):
        raise WrongCall("--group adds a figure to the test, so it needs --test or --test-fraction")
    _check_pipes(args)
    pserver_count(args)
    for paths in args.data + (args.test or []):
        if args.out and _is_among(args.out, paths):
            raise WrongCall(f"--out {args.out} is within {paths}, and would be read as data")
    for option in given(args, ["checkpoint_every", "checkpoint_seconds"]):
        if not args.out:
            raise WrongCall(f"--{option.replace('_', '-')} needs --out, the folder to save in")
    if args.mode == "sync" and (args.overlap or args.max_lead is not None):
        raise WrongCall("--overlap and --max-lead need --mode async")
    if args.init_from and args.out and args.init_from.resolve() == args.out.resolve():
        raise WrongCall("--init-from leaves its run as it is, so --out must be another folder")


def _check_pipes(args: argparse.Namespace) -> None:
    data, test = _data.pipe_among(args.data), _data.pipe_among(args.test)
    needs = {
        "--patience": args.patience and not args.is_log,
        "--epochs": args.epochs > 1 and not args.is_log,
        "--test-fraction": data and args.test_fraction,
        "--test": data == test,
        "a job of several processes": _asks_for_processes(args),
    }
    for need, is_asked in needs.items():
        if (data or test) and is_asked:
            raise WrongCall(
                f"{data or test} can be read only once, and {need} needs more: save it as a file"
            )


def _describe_job(
    args: argparse.Namespace,
    program: cleave.Program,
    schema: cleave.Schema,
    trainers: int,
    keep_in: Path | None,
    origin: RunFolder | None,
) -> Job:
    joint = _JOINT_ROWS_OF_EVENTS if args.is_log else _JOINT_BATCH_SIZE
    batch_size = args.batch_size or max(joint // trainers, args.replicas)
    common = given(args, [*_data.READING, "test_fraction"]) | {"batch_size": batch_size}
    order = {"shuffle": args.shuffle, "seed": args.seed, "even_end": True}
    data = common | ({"follow": True} if args.follow else order) | {"paths": args.data}
    grows = (
        origin is not None
        and not args.is_log
        and origin.read_schema().to_json() != schema.to_json()
    )
    test = None
    if args.test_fraction:
        data["split"] = "train"
        test = common | given(args, ["group"]) | {"paths": args.data, "split": "test"}
    elif args.test:
        test = common | given(args, ["group"]) | {"paths": args.test}
    folder = RunFolder(args.out) if args.out else None
    return Job(
        program=str(program),
        schema=schema.to_json(),
        data=data,
        test=test,
        log=_events.columns_of(args) if args.is_log else None,
        trainer=given(args, _TRAINER_OPTIONS)
        | {"checkpoint_dir": folder and str(folder.latest if args.patience else folder.checkpoint)}
        | ({"init_from": str(origin.checkpoint), "grow": grows} if origin else {}),
        epochs=args.epochs,
        max_steps=args.max_steps,
        patience=args.patience,
        keep_in=str(keep_in) if keep_in else None,
        window=args.window,
    )


def _launch(job: Job, args: argparse.Namespace, watcher: Watcher) -> Losses:
    lineup = Lineup(
        _TRAINER_COMMAND,
        trainers=args.trainers or 1,
        pservers=pserver_count(args),
        copies=copy_count(args),
        memory=Memory(args.memory_limit, args.spill),
        stdin=json.dumps(dataclasses.asdict(job)).encode(),
        max_pservers=args.max_pservers,
    )
    return launch(
        lineup,
        restarts=args.restarts,
        keep_going=args.mode == "async" and not args.colocate,
        console=watcher,
        ends_by_signal=job.is_stream,
    )
