"""The kinds of checkpoint. Each gives its tensors, unread, under transformers' names."""

from typing import Any

from gingham.llm.checkpoints import grouped, shards
from gingham.llm.checkpoints.stored import Stored, with_experts_stacked
from gingham.llm.sources import ModelSource


def tensors_of(source: ModelSource, skeleton: Any) -> dict[str, Stored]:
    """The checkpoint's tensors, after any download."""
    if source.gguf:
        from gingham.llm.checkpoints.gguf_tensors import tensors_in

        return tensors_in(source, skeleton)
    found = shards.with_packed_matrices(shards.tensors_in(source.shards()))
    if method := grouped.method_of(source):
        found = grouped.with_grouped_matrices(found, method)
    return with_experts_stacked(found, skeleton)
