"""Starts the processes of a job on this host, or describes them to a cluster."""

from cleave._launcher.attempt import Losses
from cleave._launcher.console import Console
from cleave._launcher.crew import Lineup
from cleave._launcher.job import launch

__all__ = ["Console", "Lineup", "Losses", "launch"]
