"""Options and output that the commands share."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer

DeviceOption = Annotated[
    str | None,
    typer.Option(
        metavar="ID", help="An id from `gingham devices`. Default: GINGHAM_DEVICE, or the best."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]

_PIPE_WIDTH = 200


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2, allow_nan=False))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(text, overflow="fold") for text in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    console.print(table)
