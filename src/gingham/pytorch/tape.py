"""The ops that have been recorded and not yet run."""

import struct
from collections.abc import Collection, Sequence
from typing import NamedTuple

from gingham.lowering.trace import Trace
from gingham.pytorch.payload import Payload
from gingham.pytorch.signatures import Signature

MAX_OPS = 4096


class Entry(NamedTuple):
    signature: Signature
    # The operands, then the results.
    payloads: list[Payload]
    scalars: list[float]

    @property
    def operands(self) -> list[Payload]:
        return self.payloads[: self.signature.call.operand_count]

    @property
    def results(self) -> list[Payload]:
        return self.payloads[self.signature.call.operand_count :]

    @property
    def written(self) -> list[Payload]:
        return [self.payloads[position] for position in self.signature.call.written]


def trace_of(entries: Sequence[Entry], keep: Collection[Payload]) -> tuple[Trace, list[Payload]]:
    """The trace, and the payload of each slot. A dead storage is computed only if in `keep`."""
    slots: dict[Payload, int] = {}
    used = [slots.setdefault(p, len(slots)) for entry in entries for p in entry.payloads]
    trace = Trace(
        tuple([entry.signature.call for entry in entries]),
        tuple(used),
        tuple([payload.allocation is not None for payload in slots]),
        tuple([p.is_pending and (p.owner() is not None or p in keep) for p in slots]),
    )
    return trace, list(slots)


def scalars_of(entries: Sequence[Entry]) -> bytes:
    layout = "".join([entry.signature.scalar_format for entry in entries])
    return struct.pack(layout, *[number for entry in entries for number in entry.scalars])


def after_failure(failed: Entry, later: Sequence[Entry]) -> tuple[list[Entry], set[Payload]]:
    """The later ops that can still run, and the storages that are left with no contents.

    In stock PyTorch an exception would have kept all of them from running. So nothing that
    existed is written, but what is new and does not depend on the failure is still made: an
    optimizer's first step keeps the state that it creates.
    """
    surviving: list[Entry] = []
    lost: set[Payload] = set()
    made: set[Payload] = set()
    for entry in [failed, *later]:
        new = [p for p in entry.written if p.allocation is None]
        if entry is not failed and lost.isdisjoint(entry.operands) and new == entry.written:
            surviving.append(entry)
            made.update(new, entry.results)
        else:
            lost.update(set(new) - made, entry.results)
    return surviving, lost
