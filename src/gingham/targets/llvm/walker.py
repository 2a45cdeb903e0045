"""The native loop that runs a whole program. Every thread of a team calls it with the same table.

Threads claim a launch's tasks from a counter, then wait until its tasks are done, not until the
other threads arrive. So a thread that wakes late, or never, holds nobody up.
"""

from enum import IntEnum

WALKER_NAME = "walk"
# In int64s. The two counters of a row have a cache line each.
ROW_LENGTH = 24
# A few hundred microseconds of waiting, after which the awaited thread may need this core.
SPINS_BEFORE_YIELD = 4000

_PAUSE = ("call void @llvm.x86.sse2.pause()", "declare void @llvm.x86.sse2.pause()")
_YIELD = ("call void @llvm.aarch64.hint(i32 1)", "declare void @llvm.aarch64.hint(i32)")
_SPIN_HINTS = {"x86_64": _PAUSE, "aarch64": _YIELD, "arm64": _YIELD}


class Header(IntEnum):
    """Row 0 of the table."""

    FIRST_ROW = 0
    END_ROW = 1
    LOCAL_MEMORY = 2
    LOCAL_BYTES = 3
    YIELD_FUNCTION = 4
    FAILED_ROW = 5
    THREADS_SEEN = 8


class Row(IntEnum):
    """Each later row is a launch."""

    KERNEL = 0
    ARGUMENTS = 1
    TASKS = 2
    # The address of the argument that points to a check's flag, or 0.
    FLAG = 3
    CLAIMED = 8
    DONE = 16


def walker_source(triple: str) -> str:
    relax, declaration = _SPIN_HINTS.get(triple.split("-")[0], ("", ""))

    def fields(base: str, kinds: dict[Header, str] | dict[Row, str]) -> str:
        lines = []
        for field, kind in kinds.items():
            name = field.name.lower()
            lines.append(f"%{name}.at = getelementptr i64, ptr {base}, i64 {field.value}")
            if kind:
                lines.append(f"%{name} = load {kind}, ptr %{name}.at")
        return "\n  ".join(lines)

    header = {
        Header.FIRST_ROW: "i64",
        Header.END_ROW: "i64",
        Header.LOCAL_MEMORY: "ptr",
        Header.LOCAL_BYTES: "i64",
        Header.YIELD_FUNCTION: "ptr",
        Header.FAILED_ROW: "",
        Header.THREADS_SEEN: "",
    }
    row = {
        Row.KERNEL: "ptr",
        Row.ARGUMENTS: "ptr",
        Row.TASKS: "i64",
        Row.FLAG: "ptr",
        Row.CLAIMED: "",
        Row.DONE: "",
    }
    return f"""
define void @{WALKER_NAME}(ptr %table) nounwind {{
entry:
  {fields("%table", header)}
  %thread = atomicrmw add ptr %threads_seen.at, i64 1 monotonic
  %local.offset = mul i64 %thread, %local_bytes
  %local = getelementptr i8, ptr %local_memory, i64 %local.offset
  br label %next_launch
next_launch:
  %number = phi i64 [%first_row, %entry], [%following, %finished], [%following, %check]
  %more = icmp slt i64 %number, %end_row
  br i1 %more, label %launch, label %exit
launch:
  %row = getelementptr [{ROW_LENGTH} x i64], ptr %table, i64 %number
  %following = add i64 %number, 1
  {fields("%row", row)}
  store i64 -1, ptr %local
  br label %claim
claim:
  %task = atomicrmw add ptr %claimed.at, i64 1 monotonic
  %is_task = icmp slt i64 %task, %tasks
  br i1 %is_task, label %work, label %wait
work:
  call void %kernel(ptr %arguments, i64 %task, ptr %local)
  %counted = atomicrmw add ptr %done.at, i64 1 release
  br label %claim
wait:
  %spins = phi i64 [0, %claim], [%more_spins, %spin], [%spins, %give_way]
  %done = load atomic i64, ptr %done.at acquire, align 8
  %is_done = icmp sge i64 %done, %tasks
  br i1 %is_done, label %finished, label %idle
idle:
  %is_patient = icmp slt i64 %spins, {SPINS_BEFORE_YIELD}
  br i1 %is_patient, label %spin, label %give_way
spin:
  %more_spins = add i64 %spins, 1
  {relax}
  br label %wait
give_way:
  %ignored = call i32 %yield_function()
  br label %wait
finished:
  %is_check = icmp ne ptr %flag, null
  br i1 %is_check, label %check, label %next_launch
check:
  %flag.buffer = load ptr, ptr %flag
  %flag.value = load i8, ptr %flag.buffer
  %failed = icmp ne i8 %flag.value, 0
  br i1 %failed, label %fail, label %next_launch
fail:
  store atomic i64 %number, ptr %failed_row.at monotonic, align 8
  br label %exit
exit:
  ret void
}}
{declaration}
"""
