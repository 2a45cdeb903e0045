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
            inner = f"FMAs are at least {fma_share_of_most(products):.1%} in 90% of the work"
            if any("matrices:" in launch["label"] for launch in step):
                inner = "a matrix unit is used"
            print(
                f"{workload} on {chip}: {len(step)} launches, "
                f"{sum(launch['bytes'] for launch in step) / 1e6:,.0f} MB; "
                f"at most {max(result.registers for _, result in products)} registers; {inner}"
            )
            kinds = {(launch["label"], result) for launch, result in products}
            for label, result in sorted(kinds) if options.products else ():
                share = f"{result.fma_share:.1%}"
                if "matrices:" in label:
                    share = "{} matrix instructions in {}".format(*result.matrix_loop)
                print(f"  {label}: {share}, {result.registers} registers")
