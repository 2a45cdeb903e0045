"""Gives an OpenCL driver a vendor's instructions, written in plain C from its manual.

These layouts owe nothing to the product's own table, so a slip in that one shows.
"""

import re
from dataclasses import replace

from support import running_engine

from gingham.targets.opencl.exchanges import Exchange

# By instruction: a team's threads and the steps; the thread and the half that hold the left
# factor's (m, k), and the right one's (k, n); and the m and n of total `i` in thread `t`.
_NVIDIA = (
    "m % 8 * 4 + k % 8 / 2, (m / 8 + k / 8 * 2) * 2 + k % 2",
    "n * 4 + k % 8 / 2, k / 8 * 2 + k % 2",
    "t / 4 + i / 2 * 8",
    "t % 4 * 2 + i % 2",
)
LAYOUTS = {
    "mma.m16n8k16": (32, 16, *_NVIDIA),
    "mma.m16n8k8": (32, 8, *_NVIDIA),
    "wmma": (32, 16, "m + t / 16 * 16, k", "n + t / 16 * 16, k", "i * 2 + t / 16", "t % 16"),
    "wmma.gfx12": (
        *(32, 16, "m + k / 8 * 16, k % 8", "n + k / 8 * 16, k % 8"),
        *("t / 16 * 8 + i", "t % 16"),
    ),
    "dpas.8": (8, 16, "k / 2, m * 2 + k % 2", "n, k", "i", "t"),
    "dpas.16": (16, 16, "k, m", "n, k", "i", "t"),
}
_SHARED = """
#ifndef EMULATED
#define EMULATED
#define OVERLOADED __attribute__((overloadable))
#define intel_reqd_sub_group_size(n)
#define as_half2 as_short2
#define as_half8 as_short8
#define as_half16 as_short16
float f16(short bits) { return vload_half(0, (half *)&bits); }
float bf16(short bits) { return as_float((int)bits << 16); }
#define __builtin_amdgcn_fdot2(a, b, c, _) (c + f16(a.x) * f16(b.x) + f16(a.y) * f16(b.y))
OVERLOADED short16 padded(short16 x) { return x; }
OVERLOADED short16 padded(short8 x) { return (short16)(x, x); }
OVERLOADED short16 padded(int8 x) { return as_short16(x); }
"""
_PRODUCT = """
#define HELD(side, thread, half) held[(team + (thread)) * 32 + side * 16 + (half)]
float8 emulated(local short *held, int is_bf16, int count, short16 a, short16 b, float8 c) {{
  int t = get_local_id(0) % {0}, team = get_local_id(0) - t;
  vstore16(a, 0, &HELD(0, t, 0));
  vstore16(b, 0, &HELD(1, t, 0));
  barrier(CLK_LOCAL_MEM_FENCE);
  float totals[8];
  vstore8(c, 0, totals);
  #pragma nounroll
  for (int at = 0; at < count * {1}; at++) {{
    int i = at / {1}, k = at % {1}, m = {4}, n = {5};
    short left = HELD(0, {2}), right = HELD(1, {3});
    totals[i] += is_bf16 ? bf16(left) * bf16(right) : f16(left) * f16(right);
  }}
  barrier(CLK_LOCAL_MEM_FENCE);
  return vload8(0, totals);
}}
#define PRODUCT(is_bf16, a, b, c) emulated(held, is_bf16, 8, padded(a), padded(b), c)
"""


def _for_mma(found):
    """Take the operands as the instruction's own text numbers them."""
    operands = re.findall(r'"\+?[fr]"\((.*?)\)', found["operands"])
    groups = re.findall(r"{(.*?)}", found["text"])
    sums, left, right, earlier = ([operands[int(n)] for n in re.findall(r"\d+", x)] for x in groups)
    a, b = (f"as_short16((int8)({', '.join((x * 8)[:8])}))" for x in (left, right))
    c, is_bf16 = f"(float8)({', '.join(earlier * 2)})", int("bf16" in found["text"])
    taken = " ".join(f"{name} = d.s{n};" for n, name in enumerate(sums))
    return f"float8 d = emulated(held, {is_bf16}, 4, {a}, {b}, {c}); {taken}"


def emulate(unit, fault=("", "")):
    """From now on, the running engine has the unit. `fault` is a change to the emulation's text."""
    driver = running_engine().driver
    driver.spec, source = driver.spec.with_matrix_unit(unit), driver.source
    driver.limits = driver.spec.limits
    product = _PRODUCT.format(*LAYOUTS[unit.name]) if unit.name in LAYOUTS else ""
    header = f"{_SHARED}{product}#endif\n".replace(*fault)

    def emulating(function):
        text = source(function)
        if not re.search(r"__asm__|__builtin_amdgcn|matrix_mad", text):
            return text
        text = re.sub(r"#pragma .*\n", "", text)
        text = re.sub(r'__asm__ volatile\("(?P<text>.*?)"(?P<operands>.*?)\);', _for_mma, text)
        text = re.sub(
            r"\w+_(bf16|f16)_(?:w32\w*|matrix_mad_k16)\(",
            lambda found: f"PRODUCT({int(found[1] == 'bf16')}, ",
            text,
        )
        scratch = f"local short held[{function.threads * 32}];" if product else ""
        return header + text.replace(") {\n", f") {{ {scratch}\n", 1)

    driver.source = emulating
    driver.identity += f" with {unit.name} {fault}"


def emulate_exchange(width, partner="^"):
    """From now on, the running engine's threads swap values, through local memory."""
    driver, wait = running_engine().driver, "barrier(CLK_LOCAL_MEM_FENCE);"
    put = f"swapped[get_local_id(0)] = {{value}}; {wait}"
    take = f"{{result}} = swapped[get_local_id(0) {partner} {{mask}}]; {wait}"
    driver.exchange, source = Exchange(width, put + take), driver.source
    driver.spec = replace(driver.spec, exchange_width=width)
    driver.source = lambda x: source(x).replace(") {\n", ") { local float swapped[256];\n", 1)
    driver.identity += f" with exchanges {partner}"
