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
        ("id", "name", "kind", "runs on", "memory", "driver"),
        (
            (
                device.id,
                device.name,
                device.kind,
                "gingham's engine" if device.runner == "engine" else "stock PyTorch",
                f"{device.memory_bytes / 2**30:.1f} GiB" if device.memory_bytes else "-",
                device.driver,
            )
            for device in found
        ),
    )
    for device in found:
        if device.same_as:
            print(f"{device.id} is the same device as {device.same_as}")
        if device.problem:
            print(f"{device.id} cannot be used: {device.problem}")
