"""Starts the processes of a job on this host, or describes them to a cluster."""

from cleave._launcher.job import Console, launch

__all__ = ["Console", "launch"]
