"""Finds each kernel's binary: in memory, on disk, or by compiling it."""

import hashlib
import time
from collections.abc import Sequence
from typing import Any

from gingham.errors import GinghamError
from gingham.loops.ir import Function, Launch
from gingham.runtime.disk_cache import DiskCache
from gingham.runtime.journal import Detail, Journal
from gingham.runtime.program import CompiledLaunch
from gingham.runtime.recent import Recent
from gingham.targets.driver import Driver

MAX_KERNELS = 4096


class KernelCache:
    def __init__(self, driver: Driver, disk: DiskCache, journal: Journal) -> None:
        self._driver, self._disk, self._journal = driver, disk, journal
        self._loaded: Recent[str, Any] = Recent(MAX_KERNELS)

    def compiled(self, launches: Sequence[Launch]) -> list[CompiledLaunch]:
        keys, kernels = [], {}
        missing: dict[str, tuple[Launch, str]] = {}
        for launch in launches:
            source = self._driver.source(launch.function)
            # The source may leave out the size of local memory, which a loaded kernel carries.
            key = self._key(f"{launch.function.local_bytes}\n{source}")
            keys.append(key)
            if key not in kernels:
                kernels[key] = self._loaded.get(key) or self._from_disk(key, launch, source)
                if kernels[key] is None:
                    missing[key] = launch, source
        is_batch = self._driver.builds_together and missing
        for batch in [missing] if is_batch else ({key: new} for key, new in missing.items()):
            kernels |= self._build(batch)
        return [
            CompiledLaunch(x.label, kernels[key], x.arguments, x.written, x.tasks, x.flops)
            for key, x in zip(keys, launches, strict=True)
        ]

    def _key(self, text: str) -> str:
        return hashlib.sha256(f"{self._driver.identity}\n{text}".encode()).hexdigest()

    def _load(self, key: str, binary: bytes | None, number: int, function: Function) -> Any:
        kernel = binary and self._driver.load(binary, number, function)
        return self._loaded.put(key, kernel) if kernel else None

    def _from_disk(self, key: str, launch: Launch, source: str) -> Any:
        journal, title = self._journal, _title(key, launch)
        if journal.shows(Detail.IR):
            journal.tell(Detail.IR, f"loop IR of {title}\n{launch.function}")
        journal.tell(Detail.SOURCE, f"source of {title}\n{source}")
        if journal.shows(Detail.ASSEMBLY):
            journal.tell(Detail.ASSEMBLY, f"assembly of {title}\n{self._driver.assembly(source)}")
        binary, number = self._disk.read(key), "0"
        if binary and self._driver.builds_together:
            # The entry says where the kernel is, in a binary that it shares with others.
            shared, number = binary.decode().split()
            binary = self._disk.read(shared)
        return self._load(key, binary, int(number), launch.function)

    def _build(self, batch: dict[str, tuple[Launch, str]]) -> dict[str, Any]:
        start = time.perf_counter()
        binary = self._driver.compile([source for _, source in batch.values()])
        self._journal.compiles += len(batch)
        elapsed = (time.perf_counter() - start) * 1e3
        titles = ", ".join(_title(key, launch) for key, (launch, _) in batch.items())
        self._journal.tell(Detail.EVENTS, f"compile {titles} in {elapsed:.0f} ms: not in the cache")
        if self._driver.builds_together:
            self._disk.write(shared := self._key(" ".join(batch)), binary)
        kernels = {}
        for number, (key, (launch, _)) in enumerate(batch.items()):
            entry = f"{shared} {number}".encode() if self._driver.builds_together else binary
            self._disk.write(key, entry)
            kernels[key] = self._load(key, binary, number, launch.function)
            if kernels[key] is None:
                raise GinghamError("the device's driver refuses what it compiled; update it")
        return kernels


def _title(key: str, launch: Launch) -> str:
    return f"{launch.label} [{key[:8]}]"
