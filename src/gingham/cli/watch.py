"""`gingham watch`"""

import math
import re
from pathlib import Path
from typing import Annotated

import typer

# Linux counts a process's time in hundredths of a second, so a shorter load is mostly rounding.
SHORTEST_INTERVAL = 0.05
_UNITS = {"ms": 0.001, "": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


def _seconds(text: str, option: str) -> float:
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([a-z]*)", text.strip().lower())
    seconds = float(found[1]) * _UNITS.get(found[2], 0) if found else 0
    if not SHORTEST_INTERVAL <= seconds < math.inf:
        raise typer.BadParameter(
            f"{text!r} is not a time of {SHORTEST_INTERVAL} s or more; "
            "write it as 2, 500ms, 30s, 5m or 1h",
            param_hint=option,
        )
    return seconds


def _file(text: str | None, option: str) -> Path | None:
    if text is None:
        return None
    # With its name left out, the option takes the next option or the `--` for one.
    if not text.strip() or text.startswith("-"):
        raise typer.BadParameter(f"it needs a file's name, and got {text!r}", param_hint=option)
    try:
        return Path(text).expanduser()
    except RuntimeError as error:
        raise typer.BadParameter(
            f"{text!r} names no user's home; give the whole path", param_hint=option
        ) from error


def watch(
    command: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="COMMAND", help="What to run, after --. Default: watch the machine."
        ),
    ] = None,
    csv: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write every sample there, as it is taken.")
    ] = None,
    report: Annotated[
        str | None, typer.Option(metavar="FILE.html", help="Write a page of charts at the end.")
    ] = None,
    interval: Annotated[
        str, typer.Option(metavar="TIME", help="Between samples, as in 2, 500ms or 1m.")
    ] = "0.5s",
    duration: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Stop watching after this long. A command runs on."),
    ] = None,
) -> None:
    """Draw live curves of device memory, load and temperature, for the machine or a command."""
    from gingham.watch import session
    from gingham.watch.command import exit_as

    options = session.Options(
        command or (),
        _seconds(interval, "--interval"),
        math.inf if duration is None else _seconds(duration, "--duration"),
        _file(csv, "--csv"),
        _file(report, "--report"),
    )
    raise typer.Exit(exit_as(session.watch(options)))
