"""Initializers, for the `init=` of parameters, tables and layers.

A weight is [fan_in, fan_out]. What is drawn depends only on the program's seed, the variable's
name, and the element's index or the row's id.
"""

from cleave._core import Initializer

__all__ = [
    "Initializer",
    "constant",
    "he_normal",
    "he_uniform",
    "normal",
    "uniform",
    "xavier_normal",
    "xavier_uniform",
]

constant = Initializer.constant
normal = Initializer.normal
uniform = Initializer.uniform
xavier_normal = Initializer.xavier_normal
xavier_uniform = Initializer.xavier_uniform
he_normal = Initializer.he_normal
he_uniform = Initializer.he_uniform
