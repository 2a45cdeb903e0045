"""Asks Vulkan, Windows and macOS how large each GPU is, which WebGPU does not tell.

A driver's own refusal is no limit: many go on in the host's memory, and then on disk.
"""

import ctypes
import itertools
import re
import struct
import subprocess
import sys
from typing import Any, NamedTuple

from gingham.targets.webgpu import com


class CardSize(NamedTuple):
    """Either is 0 if it is unknown."""

    memory_bytes: int = 0
    compute_units: int = 0


# By PCI vendor and device. Metal gives zeros for both.
Sizes = dict[tuple[int, int], CardSize]

_MOST_CARDS = 64
# Places in VkPhysicalDeviceProperties and VkPhysicalDeviceMemoryProperties.
_VULKAN_IDS, _HEAP_COUNT, _HEAPS = 8, 260, 264
_INSTANCE_CREATE_INFO = _IS_DEVICE_LOCAL = 1
_VULKAN_1_1, _PROPERTIES_2 = 1 << 22 | 1 << 12, 1000059001
# By vendor: the type of the structure that has its count of compute units, and the count's place.
# They belong to VK_AMD_shader_core_properties2 and VK_NV_shader_sm_builtins.
_UNIT_COUNTS = {0x1002: (1000227000, 20), 0x10DE: (1000154001, 16)}
_DXGI_FACTORY = "770aae78-f26f-4dba-a829-253c83d1b387"
# Two methods' places, and that of the vendor in DXGI_ADAPTER_DESC.
_ENUM_ADAPTERS, _GET_DESC, _DXGI_IDS = 7, 8, 256


def card_sizes(interface: str) -> Sizes:
    return {"Vulkan": _from_vulkan, "DX12": _from_dxgi, "Metal": _from_ioreg}.get(interface, dict)()


def _from_vulkan() -> Sizes:
    vulkan = ctypes.CDLL("vulkan-1" if sys.platform == "win32" else "libvulkan.so.1")
    application = ctypes.create_string_buffer(struct.pack("44xI", _VULKAN_1_1))
    request = struct.pack("I20xP32x", _INSTANCE_CREATE_INFO, ctypes.addressof(application))
    instance = ctypes.c_void_p(com.made_by(vulkan.vkCreateInstance, request, None))
    if not instance:
        return {}
    count, cards = ctypes.c_uint32(_MOST_CARDS), (ctypes.c_void_p * _MOST_CARDS)()
    vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), cards)
    sizes, answer = {}, ctypes.create_string_buffer(4096)
    for card in map(ctypes.c_void_p, filter(None, cards)):
        vulkan.vkGetPhysicalDeviceProperties(card, answer)
        vendor, device = struct.unpack_from("II", answer, _VULKAN_IDS)
        vulkan.vkGetPhysicalDeviceMemoryProperties(card, answer)
        (heap_count,) = struct.unpack_from("I", answer, _HEAP_COUNT)
        heaps = struct.iter_unpack("QI4x", answer.raw[_HEAPS : _HEAPS + 16 * heap_count])
        memory = max(size for size, flags in heaps if flags & _IS_DEVICE_LOCAL)
        units = _compute_units(vulkan, card, *_UNIT_COUNTS[vendor]) if vendor in _UNIT_COUNTS else 0
        sizes[vendor, device] = CardSize(memory, units)
    return sizes


def _compute_units(vulkan: Any, card: ctypes.c_void_p, kind: int, place: int) -> int:
    """A driver that does not know the structure leaves its zeros."""
    own = ctypes.create_string_buffer(struct.pack("I", kind), 64)
    request = ctypes.create_string_buffer(
        struct.pack("IP", _PROPERTIES_2, ctypes.addressof(own)), 4096
    )
    vulkan.vkGetPhysicalDeviceProperties2(card, request)
    return int(struct.unpack_from("I", own, place)[0])


def _from_ioreg() -> Sizes:
    command = ["/usr/sbin/ioreg", "-r", "-d", "1", "-c", "AGXAccelerator"]
    listing = subprocess.run(command, capture_output=True, check=False).stdout
    cores = re.search(rb'"gpu-core-count" = (\d+)', listing)
    return {(0, 0): CardSize(compute_units=int(cores[1]))} if cores else {}


def _from_dxgi() -> Sizes:
    factory = com.made_by(ctypes.CDLL("dxgi").CreateDXGIFactory1, com.guid(_DXGI_FACTORY))
    adapters = (com.made_by(com.call, factory, _ENUM_ADAPTERS, n) for n in itertools.count())
    sizes, answer = {}, ctypes.create_string_buffer(512)
    for adapter in itertools.takewhile(bool, adapters if factory else ()):
        com.call(adapter, _GET_DESC, answer)
        vendor, device, size = struct.unpack_from("II8xQ", answer, _DXGI_IDS)
        sizes[vendor, device] = CardSize(size)
    return sizes
