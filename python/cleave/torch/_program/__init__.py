"""From a PyTorch module to a program, and its weights back."""

from cleave.torch._program.conversion import to_program
from cleave.torch._program.weights import read_into

__all__ = ["read_into", "to_program"]
