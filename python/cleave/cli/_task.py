"""Shares a job's roles among the tasks that srun, mpirun or torchrun started."""

import argparse
import os

import cleave
from cleave import _core
from cleave._launcher import roles
from cleave.cli._arguments import WrongCall, pserver_count
from cleave.cli._serving import serve_until_stopped
from cleave.cli._trace import start_trace


def find_task() -> _core.Task | None:
    """None where the command is to start all the job's processes itself."""
    task = None if os.environ.get("CLEAVE_RANK") else _core.find_task()
    return task if task and task.size > 1 else None


def become_trainer_or_serve(args: argparse.Namespace, task: _core.Task) -> bool:
    """True with a trainer's variables set, or False once this task's pserver has ended."""
    pservers = pserver_count(args)
    trainers = args.trainers or max(task.size - pservers, 1)
    if trainers + pservers != task.size:
        raise WrongCall(
            f"{trainers} trainers and {pservers} pservers are {trainers + pservers} tasks, but "
            f"{task.engine} started {task.size} ({task.size_variable})"
        )
    if args.restarts:
        raise WrongCall(f"--restarts cannot start {task.engine}'s tasks again: rerun {task.engine}")
    if getattr(args, "keep_going", False):
        raise WrongCall(f"--keep-going has no say in whether {task.engine} ends the other tasks")
    os.environ.pop("CLEAVE_PSERVERS", None)
    tasks = cleave.Cluster.from_environment()
    assert tasks.rendezvous is not None
    if tasks.token:
        os.environ["CLEAVE_TOKEN"] = tasks.token
    # Neighbouring tasks share a host, so the pservers are spaced evenly.
    serving = [index * task.size // pservers for index in range(pservers)]
    start_trace(args.trace, afresh=tasks.rank == 0)
    if tasks.rank not in serving:
        before = [place for place in serving if place < tasks.rank]
        on_this_host = sum(place >= tasks.rank - task.local_rank for place in before)
        os.environ.update(roles.trainer_variables(tasks.rendezvous, trainers, pservers))
        os.environ["CLEAVE_RANK"] = str(tasks.rank - len(before))
        os.environ["CLEAVE_LOCAL_RANK"] = str(task.local_rank - on_this_host)
        return True
    serve_until_stopped(
        index=serving.index(tasks.rank),
        pservers=pservers,
        rendezvous=tasks.rendezvous,
        memory_limit=args.memory_limit,
    )
    return False
