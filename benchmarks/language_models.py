"""The figures of docs/chat.md. Run it with --help."""

import argparse
import itertools
import json
import math
import resource
import statistics
import sys
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import gingham
from gingham.llm import footprint
from gingham.llm.conversation import load_tokenizer
from gingham.llm.decoding import decoder_for
from gingham.llm.finding import find_model
from gingham.settings import compile_everything

_SMALL = {
    "num_hidden_layers": 12,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "vocab_size": 32000,
}
SHAPES = {
    # Llama 3.2 1B's.
    "1b": transformers.LlamaConfig(
        num_hidden_layers=16,
        hidden_size=2048,
        intermediate_size=8192,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
        tie_word_embeddings=True,
    ),
    # ChatGLM2-6B's.
    "6b": transformers.GlmConfig(
        num_hidden_layers=28,
        hidden_size=4096,
        intermediate_size=13696,
        num_attention_heads=32,
        num_key_value_heads=2,
        vocab_size=65024,
        pad_token_id=0,
        eos_token_id=2,
    ),
    # A mixture of experts, and a dense model of its active size.
    "mixture": transformers.Qwen3MoeConfig(
        **_SMALL, num_experts=32, num_experts_per_tok=4, moe_intermediate_size=768
    ),
    "active": transformers.Qwen3Config(**_SMALL, intermediate_size=4 * 768),
}
SHARD_BYTES = 2 << 30
MIB = 1 << 20


def make(options):
    """Writes shards of random weights in bfloat16."""
    folder, config = Path(options.folder), SHAPES[options.shape]
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    noise = torch.randn(1 << 24).mul_(0.02).bfloat16()
    groups, index = [{}], {}
    for name, parameter in model.named_parameters():
        if sum(p.numel() for p in groups[-1].values()) * 2 > SHARD_BYTES:
            groups.append({})
        groups[-1][name] = parameter
    for number, group in enumerate(groups):
        shard = {}
        for name, parameter in group.items():
            count = parameter.numel()
            values = noise.roll(len(index)).repeat(count // len(noise) + 1)[:count].clone()
            shard[name] = values.view(parameter.shape).add_("norm" in name)
            index[name] = f"model-{number}.safetensors"
        save_file(shard, folder / f"model-{number}.safetensors")
    text = json.dumps({"metadata": {}, "weight_map": index})
    (folder / "model.safetensors.index.json").write_text(text)


def process_peak():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def decode(options):
    """Feeds a prompt and generates, and sets the memory beside `fit`'s estimate."""
    start = time.perf_counter()
    model = gingham.load_model(options.model, options.bits, options.device)
    seconds, size = time.perf_counter() - start, footprint.of_name(options.model)
    need = size.need(options.bits, options.context)
    print(f"{8 * need.weights / size.parameters:.2f} bits a weight")
    print(f"loaded in {seconds:.1f} s; weights {need.weights / MIB:.0f} MiB")
    print(f"process peak beyond the weights {(process_peak() - need.weights) / MIB:.0f} MiB")
    decoder, tokens, waits = decoder_for(model, options.context), [*range(options.prompt)], []
    for _ in range(options.tokens):
        start = time.perf_counter()
        tokens.append(int(decoder.logits_after(tokens).numpy().argmax()))
        waits.append(time.perf_counter() - start)
    step = statistics.median(waits[1:])
    print(f"first prompt {waits[0]:.1f} s, slowest token {max(waits[1:]):.1f} s")
    for first in (1, 2, 3):
        start = time.perf_counter()
        decoder.logits_after([*range(first, first + options.prompt)])
        print(f"another prompt at {options.prompt / (time.perf_counter() - start):.0f} tokens/s")
    print(f"{1 / step:.1f} tokens/s, reading weights at {need.read / step / 1e9:.1f} GB/s")
    peak = torch.gingham.max_memory_allocated()
    print(f"device peak {peak / MIB:.0f} MiB; fit said {need.total / MIB:.0f} MiB")
    print(f"process peak {process_peak() / MIB:.0f} MiB; fallbacks {gingham.stats().fallbacks}")


def stock(options):
    """transformers' own `generate`, in float32 on stock PyTorch."""
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    moments = []

    def note(tokens, scores):
        moments.append(time.perf_counter())
        return scores

    counts = {"min_new_tokens": options.tokens, "max_new_tokens": options.tokens}
    model.generate(torch.arange(options.prompt)[None], logits_processor=[note], **counts)
    waits = [later - earlier for earlier, later in itertools.pairwise(moments)]
    print(f"{1 / statistics.median(waits):.1f} tokens/s")


@torch.no_grad()
def perplexity(options):
    """Over windows of 512 tokens of a text file. Like llama.cpp, it scores their second halves."""
    text = Path(options.text).read_text(encoding="utf-8")
    tokenizer = load_tokenizer(find_model(options.model), trust_remote_code=False)
    windows = torch.tensor(tokenizer.encode(text)[: options.windows * 512]).view(-1, 1, 512)
    model, losses = gingham.load_model(options.model, options.bits, options.device), []
    for ids in windows.to(model.device):
        logits = model(ids, logits_to_keep=256).logits[0, :-1]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[0, 257:]).item())
    size = sum(x.nbytes for x in model.state_dict().values())
    print(f"{math.exp(statistics.mean(losses)):.3f}, with {size / MIB:.1f} MiB of weights")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for command in (make, decode, stock, perplexity):
        own = commands.add_parser(command.__name__, help=command.__doc__)
        own.set_defaults(command=command)
        if command is make:
            own.add_argument("shape", choices=SHAPES)
            own.add_argument("folder")
            continue
        own.add_argument("model")
        if command is perplexity:
            own.add_argument("text")
            own.add_argument("--windows", type=int, default=32)
        own.add_argument("--device", default="llvm:0")
        for name, default in (("bits", 4), ("context", 2048), ("prompt", 32), ("tokens", 64)):
            own.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    compile_everything()
    options.command(options)


if __name__ == "__main__":
    main()
