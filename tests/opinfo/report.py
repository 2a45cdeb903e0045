"""Runs every OpInfo entry on each device, and writes docs/operators.md."""

import argparse
import multiprocessing
import os
import sys
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from opinfo.reasons import reason_for
from support import ROOT

import gingham
from gingham.survey.opinfo import COMPILED, DIFFERS, FALLS_BACK, RAISES, WRONG, entries, judge

PAGE = """\
# Operators

`make operators` writes this page. It runs the entries of OpInfo, the database that
PyTorch {version} tests its own operators with, beside the CPU. An entry *matches* if results and
gradients agree to 1e-4 of their scale in every sample tried: its first, and a seeded choice of the
rest. Random results are compared by shape and type, and their distributions in other tests.

| Device | Type | Entries | Most samples | Matches | With no fallback | Differs | Raises | Wrong |
|---|---|---|---|---|---|---|---|---|
{totals}

## Entries that are not compiled

All others are, forward and backward. One that *falls back* matches, but runs on the host.

| Outcome | Why | Entries |
|---|---|---|
{reasons}
"""


def _judge_on(device_id, dtype, most_samples, name):
    torch.set_num_threads(1)
    return judge(name, gingham.device(device_id), most_samples, dtype=dtype)


def _totals(device_id, type_name, most_samples, verdicts):
    counts = Counter(verdict.outcome for verdict in verdicts.values())
    shares = [
        f"{n} ({n / len(verdicts):.1%})"
        for n in (counts[COMPILED] + counts[FALLS_BACK], counts[COMPILED])
    ]
    cells = [
        f"`{device_id}`",
        type_name,
        len(verdicts),
        most_samples,
        *shares,
        *(counts[kind] for kind in (DIFFERS, RAISES, WRONG)),
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "runs",
        nargs="*",
        metavar="DEVICE,TYPE,SAMPLES",
        default=[
            *("llvm:0,float32,100", "opencl:0,float32,3", "webgpu:0,float32,3"),
            *("llvm:0,complex64,10", "opencl:0,complex64,1", "webgpu:0,complex64,1"),
        ],
    )
    totals, groups = [], defaultdict(set)
    context = multiprocessing.get_context("spawn")
    os.environ.update(GINGHAM_TUNING="0", GINGHAM_TIER="compiled")
    for run in parser.parse_args().runs:
        device_id, type_name, samples = run.split(",")
        dtype, most_samples = getattr(torch, type_name), int(samples)
        names = sorted(entries(dtype))
        # A process has one device. If an entry crashes it, the run ends.
        with ProcessPoolExecutor(min(os.cpu_count(), 8), context) as pool:
            verdicts = dict(
                zip(
                    names,
                    pool.map(partial(_judge_on, device_id, dtype, most_samples), names),
                    strict=True,
                )
            )
        totals.append(_totals(device_id, type_name, most_samples, verdicts))
        print(totals[-1], flush=True)
        for name, (outcome, detail) in verdicts.items():
            if outcome != COMPILED:
                reason = reason_for(name, outcome, dtype.is_complex)
                groups[outcome, reason or ""].add(name)
                if not reason:
                    print(f"{device_id}: {name} {outcome}, with no reason: {detail}", flush=True)
    rows = [
        f"| {outcome.capitalize()} | {reason or 'Unexplained'} | `{'`, `'.join(sorted(group))}` |"
        for (outcome, reason), group in sorted(groups.items())
    ]
    version = torch.__version__.partition("+")[0]
    page = PAGE.format(version=version, totals="\n".join(totals), reasons="\n".join(rows))
    (ROOT / "docs" / "operators.md").write_text(page, encoding="utf-8")
    sys.exit(not all(reason for _, reason in groups))


if __name__ == "__main__":
    main()
