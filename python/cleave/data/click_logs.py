"""Made-up data with a known best result."""

import os

from cleave import _core


def write_click_logs(path: str | os.PathLike[str], rows: int, seed: int = 0) -> float:
    """Writes click logs in Criteo's layout, gzipped if the path ends in .gz.

    Every seed has the same planted signal, so one file can test a model trained on another.
    Returns the AUC of the true click probabilities on the file, which no model can expect to beat.
    """
    return _core.write_click_logs(os.fspath(path), rows, seed)
