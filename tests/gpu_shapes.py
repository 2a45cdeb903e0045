"""Gives the running GPU engine the tile shapes and limits of another kind of GPU."""

from dataclasses import replace

from support import running_engine

from gingham.schedule.gpu.spec import describe_gpu

# The profile, the most threads in a group, and the bytes of local memory.
GPUS = {
    "discrete": ("nvidia", 1024, 48 << 10),
    "integrated": ("intel", 128, 16 << 10),
    "apple": ("apple", 256, 32 << 10),
}


def imitate(kind):
    """From now on, a kernel that breaks those limits fails the test."""
    driver, (profile, threads, local_bytes) = running_engine().driver, GPUS[kind]
    threads = min(threads, driver.spec.threads)
    local_bytes = min(local_bytes, driver.spec.local_bytes)
    other = describe_gpu(profile, threads, local_bytes, None, driver.limits)
    driver.limits, printer = other.limits, driver.spec
    driver.spec = replace(other, writes_lanes=printer.writes_lanes, conversions=printer.conversions)
    source = driver.source

    def checked_source(function):
        assert function.threads <= threads and function.local_bytes <= local_bytes
        return source(function)

    driver.source = checked_source
