"""Finds each kernel's binary: in memory, on disk, or by compiling it."""

import hashlib
import time
from typing import Any

from gingham.loops.ir import Launch
from gingham.runtime.disk_cache import DiskCache
from gingham.runtime.journal import Detail, Journal
from gingham.runtime.recent import Recent
from gingham.targets.driver import Driver

MAX_KERNELS = 4096


class KernelCache:
    def __init__(self, driver: Driver, disk: DiskCache, journal: Journal) -> None:
        self._driver, self._disk, self._journal = driver, disk, journal
        self._loaded: Recent[str, Any] = Recent(MAX_KERNELS)

    def get(self, launch: Launch) -> Any:
        driver, journal = self._driver, self._journal
        source = driver.source(launch.function)
        # The source leaves out the size of local memory, which a loaded kernel carries.
        described = f"{driver.identity}\n{launch.function.local_bytes}\n{source}"
        key = hashlib.sha256(described.encode()).hexdigest()
        if kernel := self._loaded.get(key):
            return kernel
        title = f"{launch.label} [{key[:8]}]"
        if journal.shows(Detail.IR):
            journal.tell(Detail.IR, f"loop IR of {title}\n{launch.function}")
        journal.tell(Detail.SOURCE, f"source of {title}\n{source}")
        if journal.shows(Detail.ASSEMBLY):
            journal.tell(Detail.ASSEMBLY, f"assembly of {title}\n{driver.assembly(source)}")
        binary = self._disk.read(key)
        if binary is None:
            start = time.perf_counter()
            binary = driver.compile(source)
            journal.compiles += 1
            elapsed = (time.perf_counter() - start) * 1e3
            journal.tell(Detail.EVENTS, f"compile {title} in {elapsed:.0f} ms: not in the cache")
            self._disk.write(key, binary)
        return self._loaded.put(key, driver.load(binary, launch.function))
