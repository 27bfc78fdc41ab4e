"""Runs the processes of a job on this host."""

from cleave._launcher.job import Console, launch

__all__ = ["Console", "launch"]
