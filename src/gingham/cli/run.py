"""`gingham run`"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from gingham.choice import choose, open_device
from gingham.cli.common import DeviceOption
from gingham.launch.script import run_script


def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="The Python file to run.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGS]...", help="Passed to the script.")
    ] = None,
    device: DeviceOption = None,
) -> None:
    """Run a script, sending its "cuda", "mps" and torch.accelerator to the chosen device."""
    if not Path(script).is_file():
        raise typer.BadParameter(
            f"there is no file {script!r} in {Path.cwd()}", param_hint="SCRIPT"
        )
    chosen = choose(device)
    target = open_device(chosen)

    import torch

    from gingham.launch.redirect import redirect_to

    redirect_to(target)
    print(f"gingham: running on {chosen.id} ({chosen.name}; {chosen.driver})", file=sys.stderr)
    # An error in ops that are still pending must not go unseen.
    finish = torch.get_device_module(target.type).synchronize
    raise typer.Exit(run_script(script, arguments or [], finish))
