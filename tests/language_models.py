"""Tiny language models with random weights, as checkpoints."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WORDS = ["<pad>", "<s>", "</s>", "user", "assistant", *(f"w{n}" for n in range(195))]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)
_SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ATTENTION = {"num_attention_heads": 4, "max_position_embeddings": 320}
_GATED = _ATTENTION | {"intermediate_size": 80, "num_key_value_heads": 2, "head_dim": 16}
_FAMILIES = {
    "llama": _GATED | {"tie_word_embeddings": True},
    "qwen2": _GATED,
    "glm": _GATED,
    "mistral": _GATED | {"sliding_window": 16},
    "mixtral": _GATED | {"num_local_experts": 2, "num_experts_per_tok": 1},
    "qwen3_moe": _GATED | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
    "gpt_oss": _GATED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "phi3": _ATTENTION | {"intermediate_size": 80},
    "gpt2": _ATTENTION,
    "mamba": {"state_size": 4},
}


def tiny(family, **changes):
    torch.manual_seed(0)
    config = transformers.CONFIG_MAPPING[family](**_SIZES | _FAMILIES[family] | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save(model, folder, shard="60KB"):
    model.save_pretrained(folder, max_shard_size=shard)
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer, words.decoder = pre_tokenizers.WhitespaceSplit(), decoders.WordPiece()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder
