"""Which device takes a model, and at how many bits."""

import re
from collections.abc import Iterator

import psutil

from gingham import startup
from gingham.choice import DeviceInfo, choose, devices
from gingham.choice.results import results_for
from gingham.errors import GinghamError, warn
from gingham.llm.footprint import Footprint
from gingham.llm.widths import ALL_BITS, QUANTIZED_BITS
from gingham.settings import read_settings

# The bytes of a card's memory that are left for its driver and the desktop.
CARD_RESERVE = 256 << 20
# Those of the host's, for the compiler and the piece of a shard that is being quantized.
HOST_RESERVE = 512 << 20
# A card whose size is unknown gets the bits that would suit this one, and refuses nothing.
UNKNOWN_CARD = 2 << 30
_MEMORY = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([mgt])(?:i?b)?)?", re.IGNORECASE)


def parse_memory(typed: str) -> int:
    """Read an amount such as 4GB as bytes. A card that is sold as 4 GB has 4 GiB."""
    found = _MEMORY.fullmatch(typed.strip())
    if not (found and found[2] and float(found[1])):
        raise GinghamError(f"{typed!r} is not an amount of memory; write it as 4GB or 512MB")
    return int(float(found[1]) * (1 << {"m": 20, "g": 30, "t": 40}[found[2].lower()]))


def room_on_card(memory_bytes: int) -> int:
    return memory_bytes - min(CARD_RESERVE, memory_bytes // 16)


def room_on(device: DeviceInfo) -> int | None:
    """The bytes that a model may take, or None where the driver does not tell."""
    if device.kind in ("discrete", "unknown"):
        twins = (other for other in devices() if other.id == device.same_as)
        memory = device.memory_bytes or next((other.memory_bytes for other in twins), 0)
        return room_on_card(memory) or None
    free = max(int(psutil.virtual_memory().available) - HOST_RESERVE, 0)
    return min(free, device.memory_bytes or free)


def bits_of(device: DeviceInfo) -> list[int]:
    """The widths that a device runs well. Only the engine has kernels for quantized weights."""
    return [bits for bits in ALL_BITS if device.runner == "engine" or bits not in QUANTIZED_BITS]


def _in_order_of_speed() -> Iterator[DeviceInfo]:
    yield (first := choose(None))
    if startup.running_device():
        return
    listed = devices()
    for device in listed:
        is_usable = device.id != first.id and not device.problem and device.kind != "software"
        if is_usable and not results_for([device], listed)[0].failure:
            yield device


def amount(nbytes: int) -> str:
    return f"{nbytes / 2**30:.2f} GiB" if nbytes >= 1 << 30 else f"{nbytes / 2**20:.0f} MiB"


def place(
    model: Footprint, context: int, bits: int | None, requested: str | None
) -> tuple[DeviceInfo, int]:
    """The fastest device on which the model fits at all, and the most bits that fit there."""
    is_named = bool(requested or read_settings().device)
    for device in [choose(requested)] if is_named else _in_order_of_speed():
        room, offered = room_on(device), bits_of(device)
        if bits and bits not in offered and not is_named:
            continue
        if model.is_quantized and not bits:
            offered = [width for width in offered if width in QUANTIZED_BITS] or offered
        widths = [bits] if bits else offered
        limit = room_on_card(UNKNOWN_CARD) if room is None else room
        fitting = [width for width in widths if model.need(width, context).total <= limit]
        if fitting or room is None:
            chosen = fitting[0] if fitting else widths[-1]
            if chosen not in offered:
                warn(f"{device.id} has no kernel for {chosen} bits and is slow at them; try llvm:0")
            return device, chosen
    raise GinghamError(_refusal(model, context, bits or min(ALL_BITS), requested))


def _refusal(model: Footprint, context: int, bits: int, requested: str | None) -> str:
    usable = (device for device in devices() if not device.problem and device.kind != "software")
    rooms = {device: room for device in usable if (room := room_on(device)) is not None}
    where = choose(requested).id if requested or read_settings().device else "any device here"
    need = model.need(bits, context).total
    problem = f"{model.name} needs {amount(need)} at {bits} bits, and does not fit on {where}"
    for length in dict.fromkeys([context, min(context, 1024), min(context, 256)]):
        for device, room in rooms.items():
            for width in bits_of(device):
                if (less := model.need(width, length).total) <= room:
                    shorter = f" --context {length}" if length < context else ""
                    options = f"--device {device.id} --bits {width}{shorter}"
                    return f"{problem}; it would fit, in {amount(less)}, with: {options}"
    most = max(rooms.values(), default=0)
    size = model.parameters * most / model.need(min(ALL_BITS), context).total
    return (
        f"{problem}. The most room is {amount(most)}, which would fit a model of about "
        f"{size / 1e9:.1f}B parameters at {min(ALL_BITS)} bits"
    )
