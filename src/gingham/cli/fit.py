"""`gingham fit`"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer

import gingham
from gingham.cli.common import ContextOption, JsonOption, print_json, print_table

if TYPE_CHECKING:
    from collections.abc import Sequence

    from gingham.llm.footprint import Need


def fit(
    model: Annotated[str, typer.Argument(help="A model as `chat` takes it, or a size such as 6B.")],
    context: ContextOption = None,
    memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Ask about a card with this much memory, such as 4GB."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Tell whether a language model fits, and how fast it could be, before it is downloaded."""
    from gingham.llm import footprint, placement
    from gingham.llm.widths import ALL_BITS

    card = None if memory is None else placement.parse_memory(memory)
    found = footprint.of_name(model)
    context = found.context(context)
    needs = {bits: found.need(bits, context) for bits in ALL_BITS}
    if card:
        name = f"a card of {placement.amount(card)}"
        rows = [_verdicts("card", name, placement.room_on_card(card), None, ALL_BITS, needs)]
    else:
        rows = [_of_device(device, needs) for device in gingham.devices() if not device.problem]
    report = {
        "model": found.name,
        "parameters": found.parameters,
        "is_guessed": found.is_guessed,
        "context": context,
        "needs": [
            {"bits": bits, **{f"{part}_bytes": getattr(need, part) for part in _PARTS}}
            for bits, need in needs.items()
        ],
        "devices": rows,
    }
    if as_json:
        print_json(report)
    else:
        _print_report(report)


_PARTS = ("weights", "cache", "activations", "total")


def _of_device(device: gingham.DeviceInfo, needs: dict[int, Need]) -> dict[str, Any]:
    from gingham.llm.bandwidth import bandwidth_of
    from gingham.llm.placement import bits_of, room_on

    room, speed = room_on(device), None if device.kind == "software" else bandwidth_of(device)
    return _verdicts(device.id, device.name, room, speed, bits_of(device), needs)


def _verdicts(
    device_id: str,
    name: str,
    room: int | None,
    bandwidth: float | None,
    offered: Sequence[int],
    needs: dict[int, Need],
) -> dict[str, Any]:
    widths = [
        {
            "bits": bits,
            "fits": None if room is None else need.total <= room,
            "has_kernels": bits in offered,
            "tokens_per_second": bandwidth / need.read if bandwidth and bits in offered else None,
        }
        for bits, need in needs.items()
    ]
    facts = {"room_bytes": room, "bytes_per_second": bandwidth}
    return {"id": device_id, "name": name, **facts, "widths": widths}


def _cell(width: dict[str, Any]) -> str:
    if not width["has_kernels"]:
        return "-"
    verdict = {True: "fits", False: "too large", None: "unknown"}[width["fits"]]
    rate = width["tokens_per_second"]
    return (
        f"{verdict}, {rate:.{rate < 10:d}f}/s" if rate and width["fits"] is not False else verdict
    )


def _print_report(report: dict[str, Any]) -> None:
    from gingham.llm.placement import amount

    count, needs = report["parameters"], report["needs"]
    size = f"{count / 1e9:.2f}B" if count >= 1e9 else f"{count / 1e6:.0f}M"
    guess = ", with the layers of a usual model" if report["is_guessed"] else ""
    print(f"{report['model']}: {size} parameters{guess}; {report['context']} tokens of context\n")
    widths = [f"{need['bits']} bits" for need in needs]
    print_table(
        ("", *widths), ([part, *(amount(n[f"{part}_bytes"]) for n in needs)] for part in _PARTS)
    )
    print()
    print_table(
        ("device", "room", "bandwidth", *widths),
        (
            (
                row["name"] if row["id"] == "card" else row["id"],
                "unknown" if row["room_bytes"] is None else amount(row["room_bytes"]),
                f"{speed / 1e9:.0f} GB/s" if (speed := row["bytes_per_second"]) else "unknown",
                *map(_cell, row["widths"]),
            )
            for row in report["devices"]
        ),
    )
    if any(row["bytes_per_second"] for row in report["devices"]):
        print("\nA rate is the most tokens a second that the bandwidth allows.")
