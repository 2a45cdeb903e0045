"""How many bits each weight gets, and the bytes that it then takes. It does not import torch."""

import heapq
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from gingham.errors import GinghamError
from gingham.graph.quantized import BLOCK, PACKINGS, PANEL

ALL_BITS = (32, 16, 8, 4)
QUANTIZED_BITS = (4, 8)
SCALE_BYTES = 2
HEAD, TABLE = "head", "table"

# By the names of a layer: how far SmolLM2-135M's predictions move, in nats, when only such layers
# have 4 bits. A joined layer has the sum of its parts'. Its table is tied, so that one is a guess.
_SENSITIVITIES = {
    "q_proj": 0.012,
    "k_proj": 0.012,
    "v_proj": 0.048,
    "qkv_proj c_attn query_key_value": 0.072,
    "o_proj out_proj dense": 0.010,
    "gate_proj": 0.016,
    "up_proj c_fc fc1 dense_h_to_4h": 0.036,
    "gate_up_proj": 0.052,
    "down_proj c_proj fc2 dense_4h_to_h": 0.068,
    HEAD: 0.086,
    TABLE: 0.010,
}
_BY_ROLE = {role: nats for roles, nats in _SENSITIVITIES.items() for role in roles.split()}
_USUAL_SENSITIVITY = 0.02
# The share of that which is left at each width.
_ERRORS = {4: 1, 5: 0.25, 6: 0.047, 8: 0.004}
# A model of 4 bits may spend this share of the bytes that these would take to have 8.
_ALLOWED_FOR, ALLOWED_SHARE = (HEAD, "v_proj"), 0.8


class Form(NamedTuple):
    bits: int
    has_offsets: bool = False


class Matrix(NamedTuple):
    outputs: int
    inputs: int
    # The last part of its layer's name, or `HEAD` or `TABLE`.
    role: str = ""
    # For a stack of experts, how many there are.
    experts: int = 1
    # Its form in a checkpoint that is quantized already.
    stored: Form | None = None

    def nbytes(self, form: Form) -> int:
        packing = PACKINGS[form.bits]
        blocks = -(-self.inputs // BLOCK) * BLOCK // packing.block
        each = 4 * packing.words + SCALE_BYTES * (1 + form.has_offsets)
        return self.experts * -(-self.outputs // PANEL) * PANEL * blocks * each


def require_bits(bits: object, allowed: tuple[int, ...] = ALL_BITS) -> None:
    if not isinstance(bits, int) or bits not in allowed:
        raise GinghamError(f"bits must be one of {', '.join(map(str, allowed))}, not {bits!r}")


def forms_of(matrices: Sequence[Matrix], bits: int) -> list[Form]:
    """Spend the bytes beyond `bits` a weight where each removes the most error."""
    forms = [matrix.stored or Form(bits) for matrix in matrices]
    free = {n: matrix for n, matrix in enumerate(matrices) if not matrix.stored}
    spare = ALLOWED_SHARE * sum(
        m.nbytes(Form(8)) - m.nbytes(Form(bits)) for m in free.values() if m.role in _ALLOWED_FOR
    )
    counts = Counter(matrix.role for matrix in matrices)
    offers: list[tuple[float, int, int, Form]] = []

    def offer(number: int) -> None:
        matrix, now = matrices[number], forms[number]
        if wider := next((Form(width) for width in _ERRORS if width > now.bits), None):
            nats = _BY_ROLE.get(matrix.role, _USUAL_SENSITIVITY) / counts[matrix.role]
            gain, cost = (
                nats * (_ERRORS[now.bits] - _ERRORS[wider.bits]),
                matrix.nbytes(wider) - matrix.nbytes(now),
            )
            heapq.heappush(offers, (-gain / cost, number, cost, wider))

    for number in free:
        offer(number)
    while offers:
        _, number, cost, wider = heapq.heappop(offers)
        if cost <= spare:
            spare, forms[number] = spare - cost, wider
            offer(number)
    return forms


def float_bytes(bits: int) -> int:
    """The bytes of one element of the activations, the cache and the unquantized weights."""
    return 2 if bits == 16 else 4
