"""The backward pass that is running. PyTorch has no public way to it; DDP takes this one too."""

import threading
import weakref
from collections.abc import Callable

import torch

from cleave._core import Error


class Pass:
    """An outermost call of `backward`, with the passes that reentrant checkpoints nest in it.

    Only autograd holds it, so a pass that raises is gone without having ended.
    """

    def __init__(self) -> None:
        self.holds_tables = False
        self.scalers: set[torch.amp.GradScaler] = set()  # that scaled its loss
        self.ended = False
        self._endings: dict[int, Callable[[], None]] = {}
        self._await_end()

    def at_end(self, place: int, ending: Callable[[], None]) -> None:
        """Endings wait for other workers, so all run them in the order of their places."""
        self._endings.setdefault(place, ending)

    def _await_end(self) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(self._on_end)

    def _on_end(self) -> None:
        if (outer_node := torch._C._current_autograd_node()) is not None:
            self._await_end_after(outer_node)
            return
        self.ended = True
        errors = []
        for _, ending in sorted(self._endings.items()):  # the other workers count on each of them
            try:
                ending()
            except Error as error:
                errors.append(error)
        self._endings.clear()
        if errors:
            raise errors[0]

    def _await_end_after(self, node: torch.autograd.graph.Node) -> None:
        def in_outer_pass(_: object) -> None:
            for hook in hooks:
                hook.remove()
            self._await_end()

        hooks = [each.register_prehook(in_outer_pass) for each, _ in node.next_functions if each]


# Autograd has a thread for each device, so a model on several runs its hooks at once.
in_hook = threading.RLock()
_running: Callable[[], Pass | None] = lambda: None  # noqa: E731


def current_pass() -> Pass:
    """For a hook of a backward pass, which holds `in_hook`."""
    global _running
    running = _running()
    if running is None or running.ended:
        running = Pass()
        _running = weakref.ref(running)
    return running
