"""Keeps what comes from the pservers out of a trace, which would hold it as a constant."""

import torch

from cleave._core import Error

_KEYS = torch._C._TorchDispatchModeKey


def refuse_tracing(what: str, advice: str = "") -> None:
    if torch.compiler.is_dynamo_compiling():  # which runs what it cannot trace
        return
    if torch.jit.is_tracing() or any(map(torch._C._get_dispatch_mode, (_KEYS.PROXY, _KEYS.FAKE))):
        raise Error(f"{what} needs the pservers, and cannot be traced or exported{advice}")
