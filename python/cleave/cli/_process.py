"""Settings for a process that runs one command and then ends."""

import atexit
import gc
import os


def trim_start_and_exit(*, runs_user_code: bool) -> None:
    """Spares the process work that is a noticeable part of a short job."""
    # What is loaded by now lives to the end, so the collector need never look at it.
    gc.freeze()
    atexit.register(gc.freeze)
    # NumPy's threads would spin for a while once it is loaded, and no command gives them work.
    if not runs_user_code:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
