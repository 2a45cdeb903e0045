"""The program cache. In the steady state a trace is looked up here, and nothing else happens."""

import time
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

from gingham.graph.index import Index
from gingham.graph.passes import fuse_graph
from gingham.graph.values import Graph
from gingham.runtime.costs import PLANS
from gingham.runtime.journal import Detail, Journal
from gingham.runtime.kernels import KernelCache
from gingham.runtime.program import Plan, Program
from gingham.runtime.recent import Recent
from gingham.runtime.sizes import SizePattern
from gingham.schedule.trial import Judge
from gingham.targets.driver import Driver, UnfitKernelError

MAX_PROGRAMS = 256
MAX_STRUCTURES = 256
MAX_PLANS_PER_STRUCTURE = 16


class Source(Protocol):
    """What a program is made from. Equal sources are one program."""

    def __hash__(self) -> int: ...

    @property
    def structure(self) -> Hashable: ...

    @property
    def numbers(self) -> list[int]: ...

    def graph(self, numbers: Sequence[Index]) -> Graph: ...


@dataclass(frozen=True)
class _Variant:
    numbers: list[int]
    pattern: SizePattern
    plan: Plan


class ProgramCache:
    def __init__(
        self, driver: Driver, kernels: KernelCache, judge: Judge, journal: Journal, fusion: bool
    ) -> None:
        self._driver, self._kernels, self._journal, self._fusion = driver, kernels, journal, fusion
        self._judge = judge
        self._programs: Recent[Hashable, Program] = Recent(MAX_PROGRAMS)
        self._families: Recent[Hashable, deque[_Variant]] = Recent(MAX_STRUCTURES)

    def get(self, source: Source) -> Program:
        key = (source, self._driver.tuning())
        return self._programs.get(key) or self._programs.put(key, self._bind(source))

    def _bind(self, source: Source) -> Program:
        key, numbers = (source.structure, self._driver.tuning()), source.numbers
        # The plans of one structure, the most specialised first.
        variants = self._families.get(key) or deque(maxlen=MAX_PLANS_PER_STRUCTURE)
        for variant in variants:
            if (sizes := variant.pattern.match(numbers)) is not None:
                return Program(variant.plan, sizes, self._driver)

        start = time.perf_counter()
        pattern = SizePattern([*(variant.numbers for variant in variants), numbers])
        cause = (
            f"sizes changed; {pattern.symbol_count} are now arguments" if variants else "new ops"
        )
        self._journal.tell(Detail.EVENTS, f"plan: {cause}")
        variants.append(_Variant(numbers, pattern, self._plan(source.graph(pattern.numbers))))
        self._families.put(key, variants)
        if self._journal.costs:
            self._journal.costs.add(PLANS, time.perf_counter() - start)
        sizes = pattern.match(numbers)
        assert sizes is not None
        return Program(variants[-1].plan, sizes, self._driver)

    def _plan(self, graph: Graph) -> Plan:
        fused = fuse_graph(graph, self._driver.limits, self._fusion)
        if self._journal.shows(Detail.IR):
            for kernel in fused.kernels:
                self._journal.tell(Detail.IR, f"fused kernel\n{kernel}")
        while True:
            launches, status = self._driver.schedule(fused, self._judge)
            try:
                compiled = self._kernels.compiled(launches)
            except UnfitKernelError as error:
                self._journal.tell(Detail.EVENTS, f"schedule again: {error}")
                error.avoid()
                continue
            self._journal.plans += 1
            return Plan(compiled, fused.outputs, fused.checks, status)
