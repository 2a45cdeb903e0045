"""Where the tape is cut, besides at reads and after an optimizer's step.

A loop must be cut at the same places on every turn, or it would never meet a cached program.
"""

from collections.abc import Sequence
from typing import Any

import torch

from gingham.pytorch.core import Engine
from gingham.pytorch.payload import is_ours, payload_of
from gingham.pytorch.signatures import Signature

# Work outside autograd is cut past this many ops, as soon as it comes round to its first op.
LOOP_OPS = 128
MAX_OPS = 4096
# The tape keeps the batches that were uploaded for it.
MAX_UPLOADED_BYTES = 256 << 20
# Fewer ops than this are not a batch's worth of inference.
BATCH_OPS = 8


def cut_before_op(engine: Engine, signature: Signature, arguments: Sequence[Any]) -> None:
    """Called only when the tape holds a backward pass, or `LOOP_OPS` ops."""
    tape = engine.tape
    if len(tape) >= MAX_OPS:
        engine.cut("the tape is full")
    if engine.backward_depth or not tape:
        return
    tracked = []
    if torch.is_grad_enabled():
        tracked = [x for x in arguments if isinstance(x, torch.Tensor) and x.requires_grad]
    if engine.tape_has_backward:
        # A weight is older than the tape; the last step's loss is not.
        if any(is_ours(x) and payload_of(x).allocation is not None for x in tracked):
            engine.cut("the next forward pass begins")
    elif not tracked and signature is tape[0].signature:
        engine.cut("a loop came round")


def cut_before_upload(engine: Engine, nbytes: int) -> None:
    is_inference = not (
        torch.is_grad_enabled() or engine.tape_has_backward or engine.backward_depth
    )
    if is_inference and len(engine.tape) >= BATCH_OPS:
        engine.cut("the next batch arrives")
    elif engine.uploaded_bytes > MAX_UPLOADED_BYTES:
        engine.cut("the tape holds too much data")
    engine.uploaded_bytes += nbytes
