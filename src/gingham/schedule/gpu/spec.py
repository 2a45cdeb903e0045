"""What the GPU schedules need to know about a device, and a table of it by vendor."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from gingham.errors import GinghamError
from gingham.graph.dtypes import bfloat16, float16
from gingham.graph.limits import AttentionLimits, Limits
from gingham.schedule.gpu.matrix_unit import MatrixUnit


class Tile(NamedTuple):
    """A workgroup's share of a contraction, its steps between barriers, and a thread's share."""

    rows: int
    columns: int
    depth: int
    thread_rows: int
    thread_columns: int

    @property
    def threads(self) -> int:
        return self.rows // self.thread_rows * (self.columns // self.thread_columns)

    def __str__(self) -> str:
        return "tile:{}x{}x{}/{}x{}".format(*self)


def _both_ways(*tiles: tuple[int, int, int, int, int]) -> tuple[Tile, ...]:
    turned = [(n, m, depth, tn, tm) for m, n, depth, tm, tn in tiles]
    return tuple(Tile(*tile) for tile in dict.fromkeys([*tiles, *turned]))


_SMALL = _both_ways((32, 32, 16, 4, 4), (64, 16, 16, 4, 4), (16, 16, 16, 2, 2), (8, 8, 8, 2, 2))
_MEDIUM = _both_ways((64, 64, 16, 4, 4), (64, 32, 16, 4, 4), (128, 16, 16, 4, 2))
_LARGE = _both_ways((128, 64, 16, 8, 4), (128, 32, 16, 8, 4), (64, 64, 16, 8, 4))
_HUGE = _both_ways((128, 128, 8, 8, 8), (128, 128, 16, 8, 8), (128, 64, 8, 8, 8), (64, 64, 8, 8, 8))
# Where every read of memory is slow, fewer threads hold more each.
_DEEP = _both_ways((128, 64, 4, 16, 16), (128, 32, 4, 16, 16), (64, 64, 8, 8, 8), (64, 32, 8, 8, 8))
_DEEP += _both_ways((32, 32, 8, 8, 8), (64, 16, 8, 8, 8), (16, 16, 8, 4, 4), (8, 8, 8, 2, 2))


@dataclass(frozen=True)
class Profile:
    tiles: tuple[Tile, ...]
    # How many threads keep busy each of what the vendor's driver calls compute units.
    threads_per_unit: int
    # For drivers that do not tell.
    usual_units: int
    # How many operations take as long as moving a byte: 24 on an RX 580, 35 on an RTX 3060.
    flops_per_byte: int = 32


# Starting points, from the shapes that CLBlast, dlprimitives and MLX use. Timing refines them.
PROFILES = {
    "nvidia": Profile(_HUGE + _LARGE + _MEDIUM + _SMALL, 512, 40),
    "amd": Profile(_HUGE + _LARGE + _MEDIUM + _SMALL, 512, 20),
    "intel": Profile(_LARGE + _MEDIUM + _SMALL, 56, 96),
    "apple": Profile(_LARGE + _MEDIUM + _SMALL, 768, 10),
    "other": Profile(_MEDIUM + _SMALL, 256, 8),
    # A GPU's interface on a processor: its threads are the lanes of vectors.
    "emulated": Profile(_DEEP, 64, 8, flops_per_byte=0),
    # A driver that runs each thread by itself, and gives it the processor's vectors.
    "cpu": Profile((), 8, 8, flops_per_byte=0),
}
GPU_LANES = 4
# More gain nothing, and many devices allow no more.
MOST_THREADS = 256


@dataclass(frozen=True)
class GPUSpec:
    profile: str
    # The size of a group, a power of two.
    threads: int
    local_bytes: int
    # How many threads keep the device busy.
    fill: int
    # The widest vector that a thread should use.
    lanes: int
    limits: Limits
    # True if the target has `group_sum`, which adds within subgroups first.
    has_subgroups: bool = False
    # How many neighbouring threads can `exchange` a float32.
    exchange_width: int = 1
    # True if a thread may write one lane of a vector, or half of a word, that others share.
    writes_lanes: bool = True
    # Which of `from_float16` and `to_float16` the target has as instructions.
    conversions: tuple[str, ...] = ()
    matrix_unit: MatrixUnit | None = None

    @property
    def is_cpu(self) -> bool:
        return self.profile == "cpu"

    @property
    def is_software(self) -> bool:
        """True if a processor does the work, whose caches make a saved byte worth little."""
        return not self.limits.flops_per_byte

    @property
    def tiles(self) -> tuple[Tile, ...]:
        return PROFILES[self.profile].tiles

    def with_matrix_unit(self, unit: MatrixUnit) -> "GPUSpec":
        limits = replace(self.limits, matrix_factors=unit.halves)
        return replace(self, matrix_unit=unit, limits=limits)

    def with_fused_winograd(self) -> "GPUSpec":
        """For a device that stays busy while each thread holds about 160 registers."""
        # A thread finishes four tiles of one filter.
        return replace(self, limits=replace(self.limits, fused_winograd_work=4 * self.fill))

    @property
    def busy_groups(self) -> int:
        """How many large groups run side by side, so that fewer would end no sooner."""
        return max(self.fill // MOST_THREADS, 1)

    @property
    def most_totals(self) -> int:
        """How many totals of a product a thread can hold."""
        return max(tile.thread_rows * tile.thread_columns for tile in self.tiles)


def describe_gpu(
    profile: str, max_threads: int, local_bytes: int, units: int | None, limits: Limits
) -> GPUSpec:
    if profile not in PROFILES:
        choices = ", ".join(PROFILES)
        raise GinghamError(f"GINGHAM_GPU is {profile!r}; set it to one of {choices}, or unset it")
    known = PROFILES[profile]
    threads = power_below(min(max_threads, MOST_THREADS))
    fill = known.threads_per_unit * (units or known.usual_units)
    lanes = limits.lanes if profile == "cpu" else GPU_LANES
    narrow = () if profile == "cpu" else (float16, bfloat16)
    # A row has four threads. Wider heads would not fit in their registers, and a longer walk
    # would bring one workgroup near Windows' watchdog.
    attention = AttentionLimits(12, 128, 1 << 15, fill // 4, takes_float64=False, takes_halves=True)
    limits = replace(
        limits,
        narrow_factors=narrow,
        flops_per_byte=known.flops_per_byte,
        # The kernel saves bytes with more arithmetic, which does not pay on a processor.
        attention=attention if known.flops_per_byte and threads >= 64 else None,
    )
    return GPUSpec(profile, threads, local_bytes, fill, lanes, limits)


def power_below(number: int) -> int:
    """The largest power of two that is no more than `number`, or 1."""
    return 1 << max(number.bit_length() - 1, 0) if number > 0 else 1


def power_above(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()
