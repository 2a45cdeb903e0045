"""Runs a script as `python` would."""

import runpy
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path


def run_script(script: str, arguments: Sequence[str], finish: Callable[[], None]) -> int:
    """Returns the exit status. `finish` runs after a script that ends well, and may raise too."""
    sys.argv = [script, *arguments]
    sys.path[0] = str(Path(script).resolve().parent)
    try:
        runpy.run_path(script, run_name="__main__")
        finish()
    except (Exception, KeyboardInterrupt) as error:
        # The traceback starts at the script, as the user expects.
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0
