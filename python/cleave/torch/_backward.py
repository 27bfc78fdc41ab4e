"""Runs something when a backward pass ends."""

from collections.abc import Callable

import torch


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """For a hook of that pass. PyTorch has no public way; its own DDP takes this one."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def current_pass() -> int:
    """Differs between backward passes."""
    return int(torch._C._current_graph_task_id())
