"""Places a named model on a device, and refuses one that cannot fit before it is downloaded."""

from dataclasses import dataclass
from os import PathLike
from typing import Any

from gingham.choice import DeviceInfo, open_device
from gingham.llm import footprint
from gingham.llm.architecture import skeleton
from gingham.llm.finding import find_model
from gingham.llm.placement import place
from gingham.llm.sources import ModelSource
from gingham.llm.widths import QUANTIZED_BITS, require_bits


@dataclass(frozen=True)
class Placed:
    source: ModelSource
    skeleton: Any
    device: DeviceInfo
    bits: int
    context: int
    # Its bits, in words.
    width: str

    @classmethod
    def find(
        cls,
        name: str | PathLike[str],
        bits: int | None,
        device: str | None,
        context: int | None,
        trust_remote_code: bool,
    ) -> "Placed":
        if bits is not None:
            require_bits(bits)
        source = find_model(name)
        model = skeleton(source, trust_remote_code)
        size = footprint.of_model(source, model)
        context = size.context(context)
        where, bits = place(size, context, bits, device)
        is_kept = size.is_quantized and bits in QUANTIZED_BITS
        return cls(
            source,
            model,
            where,
            bits,
            context,
            "as it was quantised" if is_kept else f"at {bits} bits",
        )

    def load(self) -> Any:
        from gingham.llm.loading import load

        return load(self.source, self.skeleton, self.bits, open_device(self.device))
