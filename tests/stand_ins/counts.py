"""Prints the counted figures of docs/performance.md: `counts.py [--products] WORKLOAD...`."""

import argparse
import tempfile
from pathlib import Path

from stand_ins.compilers import fma_share_of_most, products_of, steps_of

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("workloads", nargs="+", help="such as bert, or bert:float16 for autocast")
parser.add_argument("--chips", default="gfx803,sm_86")
parser.add_argument("--products", action="store_true", help="list each product's kernel")
options = parser.parse_args()
with tempfile.TemporaryDirectory() as name:
    for chip in options.chips.split(","):
        for workload, (_, step) in steps_of(options.workloads, chip, Path(name)).items():
            products = products_of(step, chip, Path(name))
            print(
                f"{workload} on {chip}: {len(step)} launches, "
                f"{sum(launch['bytes'] for launch in step) / 1e6:,.0f} MB; FMAs are at least "
                f"{fma_share_of_most(products):.1%} of the inner loop in 90% of the work; "
                f"at most {max(result.registers for _, result in products)} registers"
            )
            kinds = {(launch["label"], result) for launch, result in products}
            for label, result in sorted(kinds) if options.products else ():
                print(f"  {label}: {result.fma_share:.1%}, {result.registers} registers")
