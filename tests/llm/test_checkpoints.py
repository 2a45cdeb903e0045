"""Checkpoints that are quantised already, and the cache of what gingham has quantised."""

import json

import gguf
import numpy as np
import pytest
import torch
from gguf_models import small_llama, write_gguf
from language_models import save, tiny
from safetensors.torch import save_file
from support import assert_same, invoke

import gingham
from gingham.llm.checkpoints.gguf_blocks import KINDS
from gingham.torch_device.coarse_ops import low_bit

IDS = torch.arange(3, 40)[None]


def weights_of(model):
    layers = model.named_modules()
    return {f"{name}.weight": x.weight.float().cpu() for name, x in layers if hasattr(x, "weight")}


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_block_is_what_gguf_says(name):
    kind, generator = gguf.GGMLQuantizationType[name], np.random.default_rng(0)
    raw = generator.integers(0, 256, (70, 3, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    scales = generator.normal(0, 1e-3, (70, 3, 2)).astype(np.float16).view(np.uint8)
    if name == "Q6_K":
        raw[..., -2:] = scales[..., :2]
    else:
        raw[..., : 2 + 2 * KINDS[name].form.has_offsets] = scales[
            ..., : 2 + 2 * KINDS[name].form.has_offsets
        ]
    wanted = torch.from_numpy(gguf.dequantize(raw.reshape(70, -1), kind))
    found = low_bit.dequantize(*low_bit.packed(KINDS[name].convert(torch.from_numpy(raw))))[:70]
    # A float16's rounding of a scale or an offset, in the kinds that have to make those.
    error = 0 if name.endswith("_0") else 2**-10 * wanted.abs().max()
    assert (found - wanted).abs().max() <= error


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0"])
@torch.no_grad()
def test_a_gguf_file_loads_with_no_loss_at_its_own_size(device, tmp_path, kind):
    stock, file = small_llama(), tmp_path / "Model.GGUF"
    rounded = write_gguf(file, stock, kind)
    stock.load_state_dict(rounded, strict=False)
    model = gingham.load_model(f" {file} ", device=device)
    torch.testing.assert_close(weights_of(model), weights_of(stock), rtol=0, atol=0)
    assert_same(model(IDS.to(device)).logits, stock(IDS).logits)
    assert_same(gingham.load_model(tmp_path, 32, "cpu")(IDS).logits, stock(IDS).logits)
    report = json.loads(invoke("fit", file, "--memory", "1GB", "--json").stdout)
    stored = sum(x.nbytes for name, x in model.state_dict().items() if "sizes" not in name)
    assert report["needs"][-1]["weights_bytes"] == stored
    assert model.lm_head.packed.codes.shape[2] == int(kind[1])


def test_chat_takes_its_tokenizer_from_the_file_and_keeps_the_codes(device, device_id, tmp_path):
    write_gguf(tmp_path / "m.gguf", small_llama(), "Q4_0")
    options = ("--device", device_id, "--max-tokens", 3, "--prompt", "hello")
    done = invoke("chat", tmp_path / "m.gguf", *options)
    assert done.exit_code == 0 and "as it was quantised" in done.stderr


@torch.no_grad()
def test_llama_3s_scaling_of_positions_is_restored(tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    stock = small_llama(rope_parameters=rope, max_position_embeddings=1 << 17)
    scaled = stock.model.rotary_emb.inv_freq
    factors = 5e5 ** -(torch.arange(8) / 8) / scaled
    write_gguf(tmp_path / "a.gguf", stock, "F32", extra={"rope_freqs.weight": factors})
    found = gingham.load_model(tmp_path / "a.gguf", 32, "cpu").model.rotary_emb.inv_freq
    torch.testing.assert_close(found, scaled, rtol=1e-5, atol=0)
    write_gguf(tmp_path / "b.gguf", stock, "F32", extra={"rope_freqs.weight": factors.flip(0)})
    with pytest.raises(gingham.GinghamError, match="scales positions"):
        gingham.load_model(tmp_path / "b.gguf", 32, "cpu")


def _with_kind(number):
    def change(whole):
        # After a matrix's name come its rank and its two sizes.
        place = whole.index(b"blk.0.ffn_up.weight") + len(b"blk.0.ffn_up.weight") + 20
        return whole[:place] + number.to_bytes(4, "little") + whole[place + 4 :]

    return change


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (lambda whole: whole[:-100], {}, "cut off or damaged"),
        (lambda whole: whole[:300], {}, "cut off or damaged"),
        (lambda whole: whole[:6], {}, "cut off or damaged"),
        (lambda whole: whole[:8] + b"\xff" * 16 + whole[24:], {}, "cut off or damaged"),
        (lambda whole: b"", {}, "is not a GGUF file"),
        (lambda whole: b"<html>Not found</html>", {}, "is not a GGUF file"),
        (_with_kind(99), {}, "the kind number 99"),
        (_with_kind(gguf.GGMLQuantizationType.I8), {}, "the kind I8"),
        (bytes, {"architecture": "stable-diffusion"}, "architecture 'stable-diffusion'"),
        (bytes, {"extra": {"blk.0.novel.weight": np.ones(4, "f")}}, "would ignore, blk.0.novel"),
    ],
)
def test_a_cut_off_or_foreign_file_is_named(tmp_path, damage, options, message):
    write_gguf(file := tmp_path / "m.gguf", small_llama(), **options)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(gingham.GinghamError, match=message):
        gingham.load_model(file, 32, "cpu")


def _words(codes, bits):
    """Along the first dimension, lowest first."""
    fields = codes.long().unflatten(0, (-1, 32 // bits))
    return (fields << torch.arange(0, 32, bits)[:, None]).sum(1).int().contiguous()


def save_grouped(folder, stock, stated, group):
    """Writes random codes for each linear layer, and gives the model the weights that they mean."""
    stock.config.quantization_config, bits, state = stated, stated["bits"], stock.state_dict()
    for name in [name.removesuffix(".weight") for name in state if "_proj.weight" in name]:
        outputs, inputs = state[f"{name}.weight"].shape
        codes, scales = (
            torch.randint(1 << bits, (inputs, outputs)),
            torch.rand(inputs // group, outputs),
        )
        zeros = torch.randint(1, 1 << bits, scales.shape)
        zeros, scales = (
            zeros.fill_(1 << bits - 1) if stated.get("sym") else zeros,
            (scales / 10 / 2**bits).half(),
        )
        groups = (
            torch.randperm(inputs) if stated.get("desc_act") else torch.arange(inputs)
        ) // group
        state.pop(f"{name}.weight").copy_(((codes - zeros[groups]) * scales[groups].float()).T)
        if stated["quant_method"] == "awq":
            order = torch.arange(outputs).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
            parts = {"qweight": _words(codes.T[order], 4).T, "qzeros": _words(zeros.T[order], 4).T}
        else:
            zeros -= int(stated.get("checkpoint_format") != "gptq_v2")
            parts = {
                "qweight": _words(codes, bits),
                "qzeros": _words(zeros.T, bits).T,
                "g_idx": groups.int(),
            }
        state |= {
            f"{name}.{key}": x.contiguous() for key, x in (parts | {"scales": scales}).items()
        }
    stock.config.save_pretrained(folder)
    save_file(state, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("stated", "group", "error"),
    [
        ({"quant_method": "gptq", "bits": 4, "sym": True}, 32, 0),
        ({"quant_method": "gptq", "bits": 4, "sym": True, "desc_act": True}, 32, 0),
        (
            {"quant_method": "gptq", "bits": 8, "sym": False, "checkpoint_format": "gptq_v2"},
            64,
            2**-10,
        ),
        ({"quant_method": "awq", "bits": 4, "version": "GEMM"}, 64, 2**-10),
        # Groups smaller than a block are rounded again, to 8 bits.
        ({"quant_method": "gptq", "bits": 4, "sym": False}, 16, 2**-7),
    ],
)
@torch.no_grad()
def test_gptq_and_awq(device, tmp_path, stated, group, error):
    stock = tiny("qwen2", intermediate_size=128)
    save_grouped(tmp_path, stock, stated, group)
    assert_same(gingham.load_model(tmp_path, 32, "cpu")(IDS).logits, stock(IDS).logits)
    layer = gingham.load_model(tmp_path, 4, device).model.layers[1].mlp.down_proj
    wanted, x = stock.model.layers[1].mlp.down_proj.weight, torch.randn(3, 128)
    assert (layer.weight.cpu() - wanted).abs().max() <= error * wanted.abs().max()
    assert_same(layer(x.to(device)), x @ layer.weight.cpu().T)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@torch.no_grad()
def test_what_save_pretrained_wrote_opens(device, tmp_path, family):
    model = gingham.quantize(tiny(family))
    save(model, tmp_path)
    loaded = gingham.load_model(tmp_path, 8, device)
    torch.testing.assert_close(
        loaded.state_dict(), model.state_dict(), rtol=0, atol=0, check_device=False
    )
    assert_same(gingham.load_model(tmp_path, 32, "cpu")(IDS).logits, model(IDS).logits)


def test_a_model_is_quantised_once_until_it_changes(device, tmp_path, monkeypatch):
    monkeypatch.setattr("gingham.llm.loading.LEAST_FREE_BYTES", 0)
    calls, stock = [], low_bit.rounded
    monkeypatch.setattr(low_bit, "rounded", lambda *given: calls.append(0) or stock(*given))
    first = weights_of(gingham.load_model(save(tiny("llama"), tmp_path), 4, device))
    count = len(calls)
    torch.testing.assert_close(
        weights_of(gingham.load_model(tmp_path, 4, device)), first, rtol=0, atol=0
    )
    assert len(calls) == count > 0
    changed = tiny("llama", initializer_range=0.1)
    found = weights_of(gingham.load_model(save(changed, tmp_path), 4, device))
    torch.testing.assert_close(found, weights_of(gingham.quantize(changed)), rtol=0, atol=0)
