"""Optimizers and learning-rate schedules.

Every optimizer takes the rate first, and these by keyword:

- `weight_decay`: adds that multiple of the weight to its gradient, after clipping.
- `clip_norm`: scales the gradients of one `minimize` so that their joint norm is at most this.
- `clip_value`: then brings each element within this distance of 0.
- `schedule`: a factor on the rate, or a list of them to multiply.
"""

from cleave._core import (
    FTRL,
    SGD,
    Adagrad,
    Adam,
    AdamW,
    Momentum,
    Optimizer,
    RMSProp,
    RowWiseAdagrad,
    Schedule,
)

__all__ = [
    "FTRL",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Momentum",
    "Optimizer",
    "RMSProp",
    "RowWiseAdagrad",
    "Schedule",
    "cosine",
    "exponential",
    "piecewise",
    "warmup",
]

warmup = Schedule.warmup
exponential = Schedule.exponential
piecewise = Schedule.piecewise
cosine = Schedule.cosine
