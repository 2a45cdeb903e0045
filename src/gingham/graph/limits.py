"""What the graph passes and the runtime need to know about a target."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass

from gingham.graph import index as ix
from gingham.graph.dtypes import DType
from gingham.graph.expr import Expr
from gingham.graph.kernel import Buffer
from gingham.graph.values import Value


@dataclass(frozen=True)
class AttentionLimits:
    """Which problems suit a target's kernel for attention. Ordinary kernels take the others."""

    # With fewer, most lanes or threads would be idle.
    fewest_queries: int
    # The longest query or value.
    widest: int = sys.maxsize
    # The most keys that a query meets, and the most queries that meet a key.
    longest: int = sys.maxsize
    # How many queries, or keys, keep the device busy.
    busy_rows: int = 0
    takes_float64: bool = True
    # True if it reads and writes half types itself.
    takes_halves: bool = False


@dataclass(frozen=True)
class Limits:
    # How many neighbouring float32 elements are best read together.
    lanes: int
    # The most arrays that one kernel may read and write, counting each page of a large one.
    max_buffers: int
    # Every buffer starts at a multiple of this many bytes.
    alignment: int
    # The most run-time scalars that one kernel may take.
    max_scalars: int = sys.maxsize
    # Temporaries share a block of memory only within this many bytes of its start.
    max_block_bytes: int = sys.maxsize
    # A larger array takes a place among a kernel's buffers for each page of this size.
    page_bytes: int = sys.maxsize
    has_float64: bool = True
    has_half_types: bool = True
    # True if the host reads and writes the device's memory in place.
    shares_host_memory: bool = True
    # A 3x3 convolution with this many channels on each side may take Winograd's method.
    winograd_channels: int = 128
    # True if Winograd's method writes its transformed arrays to memory, and not just to a cache.
    stores_transforms: bool = True
    # How many tiles times filters keep the device busy, if it has a form that stores none.
    fused_winograd_work: int | None = None
    # The half types for which a matrix unit is quicker than Winograd's method.
    matrix_factors: tuple[DType, ...] = ()
    # None if the target has no kernel for the whole of attention.
    attention: AttentionLimits | None = None
    # The half types in which its contractions take their factors.
    narrow_factors: tuple[DType, ...] = ()
    # How many operations take as long as moving a byte, where that decides between two methods.
    flops_per_byte: int = 0
    # A program that stores less than this is not worth slowing for its memory.
    roomy_bytes: int = 256 << 20

    def pages(self, array: Value | Buffer) -> int:
        return max(-(-ix.hint(array.numel) * array.dtype.size // self.page_bytes), 1)

    def admits(self, arrays: Iterable[Value | Buffer], nodes: Iterable[Expr] = ()) -> bool:
        scalars = sum(node.op == "scalar" for node in nodes)
        return sum(map(self.pages, arrays)) <= self.max_buffers and scalars <= self.max_scalars
