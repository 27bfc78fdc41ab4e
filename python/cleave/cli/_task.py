"""Shares a job's roles among the tasks that srun, MPI or torchrun started."""

import argparse
import os
import sys

import cleave
from cleave import _core
from cleave._launcher import keeper, roles
from cleave.cli._arguments import WrongCall, copy_count, pserver_count
from cleave.cli._serving import serve_until_stopped
from cleave.cli._trace import start_trace


def find_task() -> _core.Task | None:
    """None where the command is to start all the job's processes itself."""
    task = None if os.environ.get("CLEAVE_RANK") else _core.find_task()
    return task if task and task.size > 1 else None


def become_trainer_or_serve(args: argparse.Namespace, task: _core.Task) -> bool:
    """True with a trainer's variables set, or False once this task's pserver has ended.

    Under Slurm, a job with copies does that in a child process, which can be replaced.
    """
    pservers, copies = pserver_count(args), copy_count(args)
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
    for of_the_job in ("CLEAVE_PSERVERS", "CLEAVE_COPIES"):
        os.environ.pop(of_the_job, None)
    tasks = cleave.Cluster.from_environment()
    assert tasks.rendezvous is not None
    # Neighbouring tasks share a host, so the pservers are spaced evenly.
    serving = [index * task.size // pservers for index in range(pservers)]
    before = {place for place in serving if place < tasks.rank}
    is_pserver, rank = tasks.rank in serving, tasks.rank - len(before)
    start_trace(args.trace, afresh=tasks.rank == 0 and not keeper.is_kept())
    if task.engine == "srun" and copies > 1 and not keeper.is_kept():
        name = f"pserver {len(before)}" if is_pserver else f"trainer {rank}"
        # The child does not inherit CLEAVE_COPIES, which was removed above.
        sys.exit(keeper.Keeper(name, [*args.words[:1], "--copies=2", *args.words[1:]]).run())
    if not is_pserver:
        os.environ.update(roles.trainer_variables(tasks.rendezvous, trainers, pservers, copies))
        if args.max_pservers:
            os.environ["CLEAVE_MAX_PSERVERS"] = str(args.max_pservers)
        os.environ["CLEAVE_RANK"] = str(rank)
        os.environ.pop("CLEAVE_LOCAL_RANK", None)
        if (neighbours := _earlier_on_this_host(task, tasks.rank)) is not None:
            os.environ["CLEAVE_LOCAL_RANK"] = str(len(neighbours - before))
        if tasks.token and pservers:  # colocated trainers find mpirun's secret by themselves
            os.environ["CLEAVE_TOKEN"] = tasks.token
        return True
    serve_until_stopped(
        index=len(before),
        pservers=pservers,
        rendezvous=tasks.rendezvous,
        memory_limit=args.memory_limit,
        spill=args.spill,
        cluster=cleave.Cluster(token=tasks.token),
    )
    return False


def _earlier_on_this_host(task: _core.Task, rank: int) -> set[int] | None:
    """The tasks' ranks, or None if the engine does not tell: MPI may deal them out in any order."""
    if task.engine == "srun" and (listed := os.environ.get("SLURM_GTIDS")):
        return {place for place in map(int, listed.split(",")) if place < rank}
    consecutive = task.engine in ("srun", "torchrun") or task.local_rank in (0, rank)
    if task.local_rank is None or not consecutive:
        return None
    return set(range(rank - task.local_rank, rank))
