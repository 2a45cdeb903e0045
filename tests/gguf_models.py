"""A tiny Llama as a GGUF file, laid out as llama.cpp's converter does."""

import gguf
import numpy as np
from language_models import TEMPLATE, tiny
from transformers.convert_slow_tokenizer import bytes_to_unicode

TOKENS = ["<pad>", "<s>", "</s>", *bytes_to_unicode().values(), "he"]


def small_llama(**changes):
    return tiny("llama", vocab_size=len(TOKENS), intermediate_size=96, **changes)


def write_gguf(path, model, kind="Q8_0", architecture="llama", extra=None):
    """Returns the model's state, as the file rounds it."""
    config, writer, rounded = model.config, gguf.GGUFWriter(path, architecture), {}
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(TOKENS)
    writer.add_token_types([3] * 3 + [1] * (len(TOKENS) - 3))
    writer.add_token_merges(["h e"])
    writer.add_eos_token_id(2)
    writer.add_chat_template(TEMPLATE)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        own = gguf.GGMLQuantizationType[kind if parameter.dim() == 2 else "F32"]
        stored = gguf.quantize(parameter.detach().numpy(), own)
        rounded[name] = parameter.new_tensor(gguf.dequantize(stored, own))
        if "q_proj" in name or "k_proj" in name:
            # The two halves of each head are interleaved.
            halves = stored.reshape(-1, 2, config.head_dim // 2, stored.shape[1])
            stored = halves.swapaxes(1, 2).reshape(stored.shape)
        writer.add_tensor(names.get_name(name, (".weight",)), stored, raw_dtype=own)
    for name, values in (extra or {}).items():
        writer.add_tensor(name, np.asarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return rounded
