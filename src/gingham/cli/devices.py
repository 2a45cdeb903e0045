"""`gingham devices`"""

from dataclasses import asdict

import gingham
from gingham.cli.common import JsonOption, print_json, print_table


def devices(as_json: JsonOption = False) -> None:
    """List the devices of this machine, the most promising first."""
    found = gingham.devices()
    if as_json:
        print_json([asdict(device) for device in found])
        return
    print_table(
        ("id", "name", "runs on", "memory", "driver"),
        (
            (
                device.id,
                device.name,
                "gingham's engine" if device.runner == "engine" else "stock PyTorch",
                f"{device.memory_bytes / 2**30:.1f} GiB",
                device.driver,
            )
            for device in found
        ),
    )
    for device in found:
        if device.problem:
            print(f"{device.id} cannot be used: {device.problem}")
