"""The table of coarse ops. Where several rows replace one op, the first that covers a call wins."""

from dataclasses import replace
from functools import partial
from typing import Any

from gingham.engine.torch_internals import is_tracing
from gingham.lowering.ops.nn.alignments import alignment_steps
from gingham.lowering.ops.nn.attention import attention_backward, plain_attention, with_dropout
from gingham.lowering.ops.nn.cells import CELLS
from gingham.lowering.ops.nn.normalization import frozen_batch_norm
from gingham.lowering.ops.nn.quantized import quantized_linear, take_rows
from gingham.lowering.ops.nn.recurrent import recurrence, recurrence_backward
from gingham.lowering.ops.tensor.fourier import fourier
from gingham.lowering.ops.tensor.matmul import linear, linear_backward
from gingham.torch_device.coarse_ops import (
    attention,
    layers,
    quantized,
    quick_attention,
    quick_recurrent,
    recurrent,
    signals,
)
from gingham.torch_device.coarse_ops.row import CoarseOp

_OPERANDS = "Tensor query, Tensor key, Tensor value, Tensor? mask"
_OPTIONS = "float scale, float chance, bool is_causal"
_ATTENDS = f"({_OPERANDS}, {_OPTIONS}, bool keeps) -> (Tensor, Tensor?, Tensor?, Tensor?, Tensor?)"
_DIFFERENTIATES = (
    f"({_OPERANDS}, Tensor grad, Tensor result, Tensor shifts, Tensor inverse_sums, Tensor? seed, "
    f"{_OPTIONS}, bool[] wanted) -> (Tensor?, Tensor?, Tensor?, Tensor?)"
)
_ATTENTION_GRADIENT = CoarseOp(
    f"gingham::attention_backward{_DIFFERENTIATES}",
    attention_backward,
    attention.backward_reference,
    quick_attention.attention_backward,
)
_ATTENTION = CoarseOp(
    f"gingham::attention{_ATTENDS}",
    plain_attention,
    attention.reference,
    quick_attention.attention,
    gradient=_ATTENTION_GRADIENT,
    condition=partial(attention.covers, False),
    replaces="scaled_dot_product_attention",
    rewrite=attention.rewrite,
)
# A row of its own, since only this one may draw from the generator.
_ATTENTION_WITH_DROPOUT = replace(
    _ATTENTION,
    schema=f"gingham::attention.dropout{_ATTENDS}",
    lowering=with_dropout,
    gradient=replace(
        _ATTENTION_GRADIENT,
        schema=f"gingham::attention_backward.dropout{_DIFFERENTIATES}",
        quick=None,
    ),
    condition=partial(attention.covers, True),
)

_LAYER = (
    "Tensor x, Tensor hidden, Tensor? memory, "
    "Tensor input_weight, Tensor hidden_weight, Tensor? input_bias, Tensor? hidden_bias"
)
_SETTINGS = "str kind, int length, bool reverse"
_RECURRENT_LAYERS = [
    CoarseOp(
        f"gingham::recurrence({_LAYER}, {_SETTINGS}, bool keeps) "
        "-> (Tensor, Tensor, Tensor?, Tensor?, Tensor?)",
        recurrence,
        recurrent.reference,
        quick_recurrent.recurrence,
        gradient=CoarseOp(
            f"gingham::recurrence_backward({_LAYER}, Tensor? grad_outputs, Tensor? grad_hidden, "
            f"Tensor? grad_memory, Tensor outputs, Tensor kept, {_SETTINGS}, bool[] wanted) "
            f"-> ({', '.join(['Tensor?'] * 7)})",
            recurrence_backward,
            recurrent.backward_reference,
            quick_recurrent.recurrence_backward,
        ),
        results=3,
        condition=partial(recurrent.covers, kind),
        replaces=f"{kind}.input",
        rewrite=partial(recurrent.rewrite, kind),
    )
    for kind in CELLS
]

COARSE_OPS = (
    _ATTENTION,
    _ATTENTION_WITH_DROPOUT,
    *_RECURRENT_LAYERS,
    # PyTorch has these two for no device but CUDA.
    CoarseOp("_thnn_fused_lstm_cell", reference=partial(recurrent.cell, "lstm")),
    CoarseOp("_thnn_fused_gru_cell", reference=partial(recurrent.cell, "gru")),
    # TorchScript's tracer would record those, and the trace would run on no CPU.
    *(
        CoarseOp(
            f"{kind}_cell",
            condition=lambda *arguments: is_tracing(),
            rewrite=partial(recurrent.cell_in_plain_ops, kind),
        )
        for kind in ("lstm", "gru")
    ),
    CoarseOp(
        "linear",
        linear,
        quick=layers.quick_linear,
        gradient=CoarseOp("linear_backward", linear_backward, layers.linear_backward),
        condition=layers.is_plain_linear,
    ),
    # In inference, PyTorch's own would make three empty tensors beside the result.
    CoarseOp("batch_norm", frozen_batch_norm, condition=layers.is_frozen_norm),
    # It replaces nothing. `quantized.linear` calls it, and has the gradient for every device.
    CoarseOp(
        "gingham::quantized_linear(Tensor x, Tensor codes, Tensor scales, bool is_float16, "
        "Tensor? experts) -> Tensor",
        quantized_linear,
        quantized.reference,
    ),
    CoarseOp(
        "gingham::take_rows(Tensor x, Tensor places) -> Tensor", take_rows, quantized.clamped_rows
    ),
    # `decompositions/` calls these two, below autograd.
    CoarseOp(
        "gingham::fourier(Tensor real, Tensor? imaginary, int length, bool is_inverse) "
        "-> (Tensor, Tensor)",
        fourier,
        signals.fourier,
    ),
    CoarseOp(
        "gingham::alignment_steps(Tensor previous, Tensor emissions, Tensor enters, "
        "Tensor may_skip, int steps) -> Tensor",
        alignment_steps,
        signals.alignment_steps,
    ),
)
# With the backward ops, and each op once.
BY_NAME = {op.name: op for row in COARSE_OPS for op in (row, row.gradient) if op}


def reference_of(overload: Any) -> Any:
    """What computes an op on the CPU: its row's reference if it has one, and else the op itself."""
    row = BY_NAME.get(overload.name().removeprefix("aten::"))
    return (row and row.reference) or overload
