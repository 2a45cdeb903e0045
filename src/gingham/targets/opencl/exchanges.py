"""How neighbouring threads swap a float32 without local memory. OpenCL 1.2 has no common way."""

from typing import Any, NamedTuple


class Exchange(NamedTuple):
    # This many threads with consecutive numbers are always in one subgroup.
    width: int
    # Sets `{result}` to the `{value}` of the thread whose number differs by the bits `{mask}`.
    statement: str


EXCHANGES = {
    "nvidia": Exchange(
        32,
        '__asm__ volatile("shfl.sync.bfly.b32 %0, %1, {mask}, 31, -1;" '
        ': "=f"({result}) : "f"({value}));',
    ),
    "amd": Exchange(
        32, "{result} = as_float(__builtin_amdgcn_ds_swizzle(as_int({value}), {mask} << 10 | 31));"
    ),
    "intel": Exchange(8, "{result} = intel_sub_group_shuffle_xor({value}, {mask});"),
}


def exchange_of(device: Any) -> Exchange | None:
    extensions = device.extensions.split()
    has = {
        "nvidia": "cl_nv_device_attribute_query" in extensions,
        # Only drivers that are built on LLVM name a chip so.
        "amd": device.name.startswith("gfx"),
        # Its driver for processors has narrower subgroups.
        "intel": {"cl_intel_subgroups", "cl_intel_required_subgroup_size"} <= set(extensions)
        and min(device.sub_group_sizes_intel) >= 8,
    }
    return next((EXCHANGES[vendor] for vendor in EXCHANGES if has[vendor]), None)
