"""Runs programs as they are."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from cleave import _core
from cleave._core import Program, Variable
from cleave._membership import Member
from cleave.cluster import Cluster, or_default

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

Feed = Mapping[Any, Any]
Fetch = Iterable[str | Variable] | str | Variable | None


class Executor(Member):
    """Keeps each program's values from one run to the next."""

    def __init__(
        self, cluster: Cluster | None = None, *, device: str = "cpu", precision: str = "float32"
    ) -> None:
        self._core = _core.Executor(or_default(cluster).compiled(), device, precision)
        super().__init__(self._core)

    def run(
        self, program: Program, feed: Feed | None = None, fetch: Fetch = None
    ) -> dict[str, Any]:
        """One step of a program as it was built, or of a plan's trainer program.

        A plan's pserver program serves at its address in the cluster until the job ends.
        """
        return self._core.run(program, {} if feed is None else feed, fetch)

    def read(
        self, program: Program, name: str | Variable, ids: ArrayLike | None = None
    ) -> NDArray[Any]:
        """A copy of a parameter or of optimizer state, or of some rows of it."""
        value: NDArray[Any] = self._core.read(program, name, ids)  # type: ignore[assignment]
        return value
