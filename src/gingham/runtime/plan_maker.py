"""Makes a plan: fuses a trace's graph, schedules its kernels, and compiles them."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from gingham.disk_cache import DiskCache
from gingham.graph import expr as ex
from gingham.graph.dtypes import int32
from gingham.graph.index import Index
from gingham.graph.kernel import Buffer, Kernel, PauseMarker, Store
from gingham.graph.passes.pipeline import Fused, fuse_graph
from gingham.graph.values import Graph
from gingham.loops.ir import Launch
from gingham.runtime.autotuner import DeviceAutotuner, Untuned
from gingham.runtime.counters import Counters, Detail
from gingham.runtime.kernel_cache import KernelCache
from gingham.runtime.origins import origins_of
from gingham.runtime.program import Plan, PlannedGraph
from gingham.runtime.sizes import SizePattern
from gingham.runtime.stored_plans import StoredPlans
from gingham.schedule.trial import Autotuner
from gingham.settings import Settings
from gingham.targets.driver import Driver, UnfitKernelError

# A step of fewer ops is planned in a few hundredths of a second.
LEAST_STORED_OPS = 16


class Traced(Protocol):
    """What a program is made from: a `Trace`. Equal ones are one program."""

    def __hash__(self) -> int: ...

    @property
    def structure(self) -> Hashable: ...

    @property
    def numbers(self) -> list[int]: ...

    @property
    def descriptions(self) -> list[str]:
        """One for each op and each pause, and the same in every process."""

    def graph(self, numbers: Sequence[Index]) -> Graph: ...


class _Scheduled(NamedTuple):
    launches: list[Launch]
    status: Buffer | None
    pauses: list[tuple[int, dict[int, Buffer]]]


class PlanMaker:
    def __init__(self, driver: Driver, settings: Settings, counters: Counters) -> None:
        self.driver, self.counters, self._fusion = driver, counters, settings.fusion
        self.disk = DiskCache(settings.cache_dir)
        self._kernels = KernelCache(driver, self.disk, counters)
        self._autotuner = DeviceAutotuner(driver, self.disk, counters, settings.tuning_seconds)
        self.stored = StoredPlans(self.disk, self._kernels)
        # Whether each plan keeps the graph that it was made from.
        self.keeps_graphs = False

    def key(self, source: Traced, pattern: SizePattern) -> str:
        """Name a plan alike in every process."""
        driver = self.driver
        settings = f"{driver.identity} {driver.schedule_settings()} {self._fusion}"
        return self.stored.key(f"{settings} {source.descriptions} {pattern.description}")

    @property
    def can_unpack(self) -> bool:
        """False if a plan must be made in this process, to be shown or checked."""
        return not (self.keeps_graphs or self.counters.shows(Detail.IR))

    def stored_or_new(self, source: Traced, pattern: SizePattern) -> Plan:
        # Another process may have more time to tune.
        is_storable = self.can_unpack and not self.driver.is_tuned
        if not is_storable or len(source.descriptions) < LEAST_STORED_OPS:
            return self.new(source, pattern)
        if (plan := self.stored.read(key := self.key(source, pattern), pattern)) is None:
            self.stored.write(key, plan := self.new(source, pattern), pattern)
        return plan

    def new(self, source: Traced, pattern: SizePattern) -> Plan:
        return self._plans([source.graph(pattern.numbers)], self._autotuner)[0]

    def untuned(self, graphs: Sequence[Graph]) -> list[Plan]:
        """Plan with each template's first choice, and build all the kernels together."""
        return self._plans(graphs, Untuned(self._autotuner))

    def _plans(self, graphs: Sequence[Graph], autotuner: Autotuner) -> list[Plan]:
        all_fused = [fuse_graph(graph, self.driver.limits, self._fusion) for graph in graphs]
        if self.counters.shows(Detail.IR):
            for kernel in (kernel for fused in all_fused for kernel in fused.kernels):
                self.counters.log(Detail.IR, f"fused kernel\n{kernel}")
        while True:
            scheduled = [self._schedule(fused, autotuner) for fused in all_fused]
            try:
                compiled = iter(self._kernels.compiled([x for s in scheduled for x in s.launches]))
                break
            except UnfitKernelError as error:
                self.counters.log(Detail.EVENTS, f"schedule again: {error}")
                error.avoid()
        plans = []
        for graph, fused, found in zip(graphs, all_fused, scheduled, strict=True):
            kept = PlannedGraph(fused.arrays, graph.ends) if self.keeps_graphs else None
            own = [next(compiled) for _ in found.launches]
            origins = origins_of(found.launches, fused, graph)
            plans.append(
                Plan(own, fused.outputs, fused.checks, found.status, found.pauses, kept, origins)
            )
        return plans

    def _schedule(self, fused: Fused, autotuner: Autotuner) -> _Scheduled:
        """Schedule all kernels in one call, since the driver may track what a buffer holds.

        A marker stands at each pause, so that the kernels on its two sides are not joined.
        """
        kernels, markers = list(fused.kernels), {}
        for end, shown in reversed(fused.pauses):
            marker: Buffer = PauseMarker(int32, 1)
            markers[marker] = shown
            kernels.insert(end, Kernel((), None, (Store(marker, (0,), ex.const(0, int32)),)))
        scheduled, status = self.driver.schedule(replace(fused, kernels=kernels), autotuner)
        launches: list[Launch] = []
        pauses = []
        for launch in scheduled:
            if ends := [markers[buffer] for buffer in launch.written if buffer in markers]:
                pauses.append((len(launches), ends[0]))
            else:
                launches.append(launch)
        assert len(pauses) == len(fused.pauses)
        return _Scheduled(launches, status, pauses)
