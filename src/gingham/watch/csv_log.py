"""The CSV: a row for each device at each sample, on disk at once. An empty cell is unknown."""

import contextlib
import csv
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

from gingham.errors import GinghamError
from gingham.watch.history import QUANTITIES
from gingham.watch.readings import Reading

COLUMNS = ("time", "seconds", "device", "kind", "scope", *(q.attribute for q in QUANTITIES))
_FORMULA_STARTS = ("=", "+", "-", "@")


class CsvLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        # Why it stopped. A full disk must not end the command that is being watched.
        self.failure: str | None = None
        try:
            self._file = path.open("w", encoding="utf-8", newline="")
        except OSError as error:
            raise GinghamError(
                f"{path} cannot be written: {error.strerror}; give --csv another file"
            ) from error
        self._write([COLUMNS])
        if self.failure:
            raise GinghamError(f"{self.failure}; give --csv another file")

    def add(self, seconds: float, readings: Iterable[Reading]) -> None:
        time = datetime.now().astimezone().isoformat(timespec="milliseconds")
        self._write((time, f"{seconds:.3f}", *_cells(reading)) for reading in readings)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()

    def _write(self, rows: Iterable[Iterable[str]]) -> None:
        if self.failure:
            return
        try:
            csv.writer(self._file, lineterminator="\n").writerows(rows)
            self._file.flush()
        except OSError as error:
            self.failure = f"{self._path} cannot be written: {error.strerror}"
            self.close()


def _cells(reading: Reading) -> list[str]:
    # A spreadsheet takes what follows an apostrophe as text.
    name = "'" * reading.device.startswith(_FORMULA_STARTS) + reading.device
    values = (getattr(reading, quantity.attribute) for quantity in QUANTITIES)
    return [name, reading.kind, reading.scope, *("" if v is None else f"{v:.1f}" for v in values)]
