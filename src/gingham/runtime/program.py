"""A plan is a graph's compiled launches. A program is a plan with its sizes known."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gingham.graph import index as ix
from gingham.graph.dtypes import int32
from gingham.graph.index import Index, Symbol
from gingham.graph.kernel import Buffer
from gingham.graph.passes.memory import Lifetime, plan_memory
from gingham.graph.passes.placement import Array
from gingham.graph.values import Value
from gingham.loops.ir import Argument, Function, ScalarArgument
from gingham.runtime.counters import Counters, Detail
from gingham.runtime.origins import Origin
from gingham.runtime.pool import Allocation, Pool
from gingham.targets.driver import Address, BoundLaunch, Bytes, Driver, Executable, Memory


@dataclass(frozen=True)
class CompiledLaunch:
    label: str
    kernel: Any
    arguments: tuple[Argument, ...]
    written: tuple[Buffer, ...]
    tasks: Index
    flops: Index
    # The kernel's key in the caches, and its function without the body.
    key: str
    header: Function


class PlannedGraph(NamedTuple):
    """What `--check` needs to test a plan's kernels: `Fused.arrays` and `Graph.ends`."""

    arrays: dict[Value, Array]
    ends: list[int]


@dataclass(frozen=True)
class Plan:
    launches: list[CompiledLaunch]
    outputs: dict[int, Buffer] = field(default_factory=dict)
    checks: dict[Buffer, int] = field(default_factory=dict)
    # Where a device that does not stop at a failed check tells of it.
    status: Buffer | None = None
    # For each pause: how many launches come before it, and by slot what the host reads there.
    pauses: list[tuple[int, dict[int, Buffer]]] = field(default_factory=list)
    graph: PlannedGraph | None = None
    origins: list[Origin] = field(default_factory=list)


class Workspace(NamedTuple):
    """All of a run's memory besides its inputs. The next program to run takes the arenas over."""

    fresh: list[Allocation]
    arenas: list[Memory]
    pool: Pool


class CheckFailedError(Exception):
    """The op at `position` on the tape met bad data. No storage has been changed."""

    def __init__(self, position: int) -> None:
        super().__init__(position)
        self.position = position


class LaunchError(Exception):
    """The driver failed in the middle of a program, whose writes may be half made."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(cause)
        self.cause = cause


class Verdict:
    """The outcome of the checks of a program that may still be running."""

    def __init__(self, driver: Driver, status: Memory, counters: Counters) -> None:
        self._driver, self._status, self._counters = driver, status, counters

    def wait(self) -> None:
        self._counters.bytes_to_host += int32.size
        try:
            status = int(self._driver.fetch(self._status, 0, int32.size)().view("int32")[0])
        except Exception as error:
            raise LaunchError(error) from error
        if status:
            raise CheckFailedError(status - 1)


class Program:
    """A plan bound to sizes, with every buffer given a place in a region of memory.

    The regions are the inputs, then the outputs that need new memory, then the arenas.
    """

    def __init__(self, plan: Plan, sizes: Mapping[Symbol, int] | None, driver: Driver) -> None:
        self.plan, self.sizes, self._driver = plan, sizes, driver
        lifetimes = self._lifetimes()
        kept = {*plan.outputs.values(), plan.status}
        kept.update(buffer for _, shown in plan.pauses for buffer in shown.values())
        inputs = {buffer: buffer.slot for buffer in lifetimes if buffer.slot is not None}
        fresh = [buffer for buffer in lifetimes if buffer in kept and buffer not in inputs]
        temporaries = [b for b in lifetimes if b not in kept and b not in inputs]
        memory = plan_memory(
            [lifetimes[buffer] for buffer in temporaries],
            [lifetimes[buffer] for buffer in fresh],
            driver.limits.alignment,
            driver.limits.max_block_bytes,
        )
        places = {buffer: (region, 0) for region, buffer in enumerate([*inputs, *fresh])}
        for buffer, (host, offset) in zip(temporaries, memory.places, strict=True):
            places[buffer] = len(inputs) + host, offset
        addresses = {b: Address(*place, lifetimes[b].nbytes) for b, place in places.items()}

        self._addresses = addresses if plan.graph else {}
        self.input_slots = list(inputs.values())
        self._fresh_bytes = [lifetimes[buffer].nbytes for buffer in fresh]
        self._arena_bytes = memory.arena_bytes
        self._outputs = [(slot, addresses[b].region) for slot, b in plan.outputs.items()]
        self._status = plan.status and addresses[plan.status]
        self._launches = [self._bind(launch, addresses) for launch in plan.launches]
        ends = [0, *(end for end, _ in plan.pauses), len(plan.launches)]
        self._phases = list(itertools.starmap(slice, itertools.pairwise(ends)))
        self._shown = [
            {slot: addresses[buffer].region - len(inputs) for slot, buffer in shown.items()}
            for _, shown in plan.pauses
        ]
        self._executables: list[Executable] = []

    def _bytes(self, buffer: Buffer) -> int:
        return ix.evaluate(buffer.numel, self.sizes) * buffer.dtype.size

    def _lifetimes(self) -> dict[Buffer, Lifetime]:
        spans: dict[Buffer, tuple[int, int]] = {}
        for number, launch in enumerate(self.plan.launches):
            for buffer in (item for item in launch.arguments if isinstance(item, Buffer)):
                # A thread may read a flag long after the others have moved on.
                last = len(self.plan.launches) if buffer in self.plan.checks else number
                spans[buffer] = (spans.get(buffer, (number,))[0], last)
        return {buffer: Lifetime(self._bytes(buffer), *span) for buffer, span in spans.items()}

    def _flag_of(self, launch: CompiledLaunch) -> Buffer | None:
        return next((buffer for buffer in launch.written if buffer in self.plan.checks), None)

    def _bind(self, launch: CompiledLaunch, addresses: dict[Buffer, Address]) -> BoundLaunch:
        def bound(argument: Argument) -> Address | ScalarArgument | int:
            if isinstance(argument, Buffer):
                return addresses[argument]
            if isinstance(argument, ScalarArgument):
                return argument
            return ix.evaluate(argument.size, self.sizes)

        flag = self._flag_of(launch)
        return BoundLaunch(
            launch.kernel,
            tuple(map(bound, launch.arguments)),
            ix.evaluate(launch.tasks, self.sizes),
            ix.evaluate(launch.flops, self.sizes),
            launch.arguments.index(flag) if flag else None,
        )

    def run(
        self, inputs: Sequence[Allocation], scalars: bytes, pool: Pool, counters: Counters
    ) -> tuple[list[tuple[int, Allocation]], Verdict | None]:
        """Allocate all memory, launch, and return the memory of each wanted slot."""
        return self.finish(0, inputs, scalars, self.reserve(pool), counters)

    def reserve(self, pool: Pool) -> Workspace:
        fresh = list(map(pool.allocate, self._fresh_bytes))
        workspace = Workspace(fresh, pool.arenas(self._arena_bytes), pool)
        if not self._executables:
            # Only now, since work too large for the memory could be too large to lay out.
            regions = len(self.input_slots) + len(fresh) + len(workspace.arenas)
            phases = (self._launches[span] for span in self._phases)
            self._executables = [self._driver.link(launches, regions) for launches in phases]
        return workspace

    def new_outputs(self, workspace: Workspace) -> list[tuple[int, Allocation]]:
        """The wanted slots that will not be written in place, each with its memory."""
        first = len(self.input_slots)
        return [(slot, workspace.fresh[n - first]) for slot, n in self._outputs if n >= first]

    def advance(
        self,
        phase: int,
        inputs: Sequence[Allocation | None],
        scalars: bytes,
        workspace: Workspace,
        counters: Counters,
        may_fail: bool,
    ) -> dict[int, Allocation]:
        """Run a phase that ends in a pause, and return by slot what the host may read there.

        It needs no input or scalar that only later ops have. `may_fail` is false if the host has
        made all its checks already.
        """
        unknown = self._driver.allocate(0)
        regions = [item.memory if item else unknown for item in (*inputs, *workspace.fresh)]
        self._launch(phase, regions + workspace.arenas, scalars, workspace.pool, counters)
        done = self.plan.launches[: self._phases[phase].stop]
        if self._status and may_fail and any(self.plan.status in x.written for x in done):
            Verdict(self._driver, regions[self._status.region], counters).wait()
        return {slot: workspace.fresh[number] for slot, number in self._shown[phase].items()}

    def finish(
        self,
        first_phase: int,
        inputs: Sequence[Allocation],
        scalars: bytes,
        workspace: Workspace,
        counters: Counters,
    ) -> tuple[list[tuple[int, Allocation]], Verdict | None]:
        allocations = [*inputs, *workspace.fresh]
        regions = [item.memory for item in allocations] + workspace.arenas
        for phase in range(first_phase, len(self._phases)):
            self._launch(phase, regions, scalars, workspace.pool, counters)
        status = self._status
        verdict = Verdict(self._driver, regions[status.region], counters) if status else None
        return [(slot, allocations[number]) for slot, number in self._outputs], verdict

    def launch_by_launch(
        self, inputs: Sequence[Allocation], scalars: bytes, pool: Pool
    ) -> Iterator[Callable[[Buffer], Bytes]]:
        """Run, and stop after each launch with a function that reads a buffer."""
        workspace = self.reserve(pool)
        regions = [item.memory for item in (*inputs, *workspace.fresh)] + workspace.arenas

        def read(buffer: Buffer) -> Bytes:
            at = self._addresses[buffer]
            return self._driver.fetch(regions[at.region], at.offset, at.offset + at.nbytes)()

        for launch in self._launches:
            self._driver.link([launch], len(regions)).run(regions, scalars)
            yield read

    def _launch(
        self, phase: int, regions: list[Memory], scalars: bytes, pool: Pool, counters: Counters
    ) -> None:
        span = self._phases[phase]
        times: list[float] | None = [] if counters.shows(Detail.PROFILE) else None
        try:
            if counters.tracer:
                failed = self._traced(span, regions, scalars, counters)
            else:
                failed = self._executables[phase].run(regions, scalars, times)
        except MemoryError as error:
            # An OpenCL driver finds a buffer's memory only when a kernel first uses it.
            raise LaunchError(pool.refusal("run its kernels", error)) from error
        except Exception as error:
            raise LaunchError(error) from error
        counters.launches += span.stop - span.start if failed is None else failed + 1
        if times:
            counters.log(Detail.PROFILE, self._profile(self.plan.launches[span], times))
        if failed is not None:
            flag = self._flag_of(self.plan.launches[span.start + failed])
            assert flag
            raise CheckFailedError(self.plan.checks[flag])

    def _traced(
        self, span: slice, regions: list[Memory], scalars: bytes, counters: Counters
    ) -> int | None:
        """Run each launch alone, and wait for it within a profiler's range."""
        assert counters.tracer
        for number in range(span.start, span.stop):
            (op, position), label = self.plan.origins[number], self.plan.launches[number].label
            alone = self._driver.link([self._launches[number]], len(regions))
            with counters.tracer(op, counters.first_position + position, label):
                failed = alone.run(regions, scalars)
                self._driver.finish()
            if failed is not None:
                return int(number - span.start)
        return None

    def _profile(self, launches: list[CompiledLaunch], times: list[float]) -> str:
        lines = [
            f"{len(times)} launches in {sum(times) * 1e3:.3f} ms",
            f"{'ms':>10}{'GFLOP/s':>10}{'GB/s':>8}  kernel",
        ]
        for launch, seconds in zip(launches, times, strict=False):
            buffers = [item for item in launch.arguments if isinstance(item, Buffer)]
            updated = [buffer for buffer in launch.written if buffer.slot is not None]
            traffic = sum(map(self._bytes, buffers + updated)) / seconds / 1e9
            rate = ix.evaluate(launch.flops, self.sizes) / seconds / 1e9
            lines.append(f"{seconds * 1e3:10.3f}{rate:10.1f}{traffic:8.1f}  {launch.label}")
        return "\n".join(lines)
