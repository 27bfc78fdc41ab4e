"""Makes the compiled module answer an argument of the wrong type with a `cleave.Error`."""

import functools
import re
from collections.abc import Callable
from typing import Any

from cleave import _core

_MISMATCH = "(): incompatible function arguments"


class ArgumentError(_core.Error, TypeError):
    """The arguments of a call do not fit the function."""


def _explain(name: str, complaint: str) -> str:
    complaint = re.sub(r"\b(cleave\._core|collections\.abc)\.", "", complaint)
    forms = re.findall(r"^ +\d+\. \w+(\(.*\)) -> ", complaint, re.MULTILINE)
    given = complaint.rpartition("Invoked with types: ")[2]
    return f"{name}: expected {' or '.join(forms)}, got ({given})"


def _wrap(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except TypeError as error:
            # A TypeError from the user's own callback or iterator passes through.
            if not str(error).startswith(function.__name__ + _MISMATCH):
                raise
            name = function.__qualname__.removesuffix(".__init__")
            raise ArgumentError(_explain(name, str(error))) from None

    return call


def _wrap_members(owner: object) -> None:
    for name, member in list(vars(owner).items()):
        kind = type(member).__name__
        if kind == "nb_func" and isinstance(owner, type):
            setattr(owner, name, staticmethod(_wrap(member)))
        elif kind in ("nb_func", "nb_method"):
            setattr(owner, name, _wrap(member))
        elif isinstance(member, type) and member.__module__ == _core.__name__:
            _wrap_members(member)


_wrap_members(_core)
