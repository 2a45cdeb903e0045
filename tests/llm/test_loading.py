import gc
import json

import pytest
import torch
from language_models import save, tiny
from support import assert_same

import gingham
from gingham.llm import footprint
from gingham.llm.decoding import Decoder, decoder_for
from gingham.torch_device.step_replay import StepReplayer


@pytest.mark.parametrize("family", ["llama", "qwen2", "glm", "gpt2", "mixtral"])
def test_loading_gives_what_quantising_the_whole_model_does(device, tmp_path, family):
    stock = tiny(family)
    loaded = gingham.load_model(save(stock, tmp_path), 4, device)
    wanted = gingham.quantize(stock).state_dict()
    torch.testing.assert_close(loaded.state_dict(), wanted, rtol=0, atol=0, check_device=False)
    assert loaded.device == device and not loaded.training
    stored = sum(x.nbytes for name, x in wanted.items() if not name.endswith(".sizes"))
    assert footprint.of_name(str(tmp_path)).need(4, 1).weights == stored


@pytest.mark.parametrize(("bits", "dtype"), [(32, torch.float32), (16, torch.bfloat16)])
def test_plain_floats(tmp_path, bits, dtype):
    stock = tiny("llama")
    loaded = gingham.load_model(f" {save(stock, tmp_path)} ", bits, "cpu")
    torch.testing.assert_close(loaded.state_dict(), stock.to(dtype).state_dict(), rtol=0, atol=0)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


@pytest.fixture
def repeats(monkeypatch):
    """A list that grows by one for each step that runs with no Python of the model's."""
    seen, stock = [], StepReplayer._replay
    monkeypatch.setattr(StepReplayer, "_replay", lambda *args: seen.append(0) or stock(*args))

    def on_collection(phase, info):
        """As JAX has one. It is no part of a step."""

    gc.callbacks.append(on_collection)
    yield seen
    gc.callbacks.remove(on_collection)


@pytest.mark.parametrize("family", ["glm", "mistral", "mamba"])
@torch.no_grad()
def test_decoding_gives_the_logits_of_one_whole_pass(device, family, repeats, monkeypatch):
    monkeypatch.setattr("gingham.llm.decoding.WINDOW_STEP", 64)
    model, ids = gingham.quantize(tiny(family), 8), torch.randint(200, (1, 72))
    wanted, decoder = model(ids).logits[0], decoder_for(model.to(device), 72)
    # Padded chunks, single tokens into a wider window, a step back, and the context's last place.
    for length in (3, 4, 5, 2) if family == "mamba" else (*range(58, 70), 10, 72):
        assert_same(decoder.logits_after(ids[0, :length].tolist()), wanted[length - 1])
    assert bool(repeats) is (family != "mamba")
    if repeats:
        with pytest.raises(IndexError):
            decoder.logits_after([*ids[0, :69].tolist(), 200])
        assert_same(decoder.logits_after(ids[0, :5].tolist()), wanted[4])


@pytest.mark.parametrize("kind", [decoder_for, lambda model, context: Decoder(model)])
@torch.no_grad()
def test_long_rope_gives_the_logits_of_one_whole_pass(device, kind):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    limit = {"original_max_position_embeddings": 48}
    model = tiny("phi3", rope_parameters=rope | limit, initializer_range=0.3, **limit)
    ids, lengths = torch.randint(200, (1, 70)), (20, 46, 47, 48, 49, 50, 70, 40)
    wanted = [model(ids[:, :length]).logits[0, -1] for length in lengths]
    decoder = kind(model.to(device), 128)
    assert_same([decoder.logits_after(ids[0, :length].tolist()) for length in lengths], wanted)


def test_generate_repeats_its_step_unless_a_hook_of_the_users_runs(device, repeats):
    model, ids = (
        gingham.quantize(tiny("qwen2", initializer_range=0.2)),
        torch.randint(3, 200, (2, 6)),
    )
    mask = (torch.arange(6) >= torch.tensor([[0], [2]])).long()
    options = {"max_new_tokens": 16, "min_new_tokens": 16, "do_sample": False}
    wanted, calls = model.generate(ids, attention_mask=mask, **options), []
    options["attention_mask"] = mask.to(device)
    assert torch.equal(model.to(device).generate(ids.to(device), **options).cpu(), wanted)
    assert len(repeats) >= 12 and len(wanted[0, 6:].unique()) > 4
    model.model.norm.register_forward_hook(lambda *_: calls.append(0))
    assert torch.equal(model.generate(ids.to(device), **options).cpu(), wanted)
    assert len(calls) == 16


def _cut_off(folder):
    shard = min(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-9])


def _stating(**changes):
    def change(folder):
        file = folder / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))

    return change


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_cut_off, r"00001-of-\d+\.safetensors is cut off or damaged"),
        (lambda folder: min(folder.glob("*.safetensors")).unlink(), "has no model-00001"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "cannot be read"),
        (_stating(num_hidden_layers=3), "do not match its configuration: model.layers.2"),
        (_stating(intermediate_size=96), "do not match its configuration"),
        (_stating(model_type="vit"), "not a causal language model"),
        (_stating(model_type="novel"), "does not know .* 'novel'"),
        (_stating(quantization_config={}), "quantised already"),
    ],
)
def test_a_damaged_checkpoint_is_named(tmp_path, damage, message):
    damage(save(tiny("llama"), tmp_path))
    with pytest.raises(gingham.GinghamError, match=message):
        gingham.load_model(tmp_path, 32, "cpu")


def test_a_repositorys_own_code_runs_only_if_asked(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    folder, witness = save(tiny("llama"), tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(
        "import pathlib\nimport transformers as t\n"
        f"pathlib.Path({str(witness)!r}).touch()\n"
        "class Config(t.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(t.LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    _stating(model_type="own", auto_map=classes)(folder)
    with pytest.raises(gingham.GinghamError, match="--trust-remote-code"):
        gingham.load_model(folder, 32, "cpu")
    assert footprint.of_name(str(folder)).is_guessed and not witness.exists()
    assert type(gingham.load_model(folder, 32, "cpu", trust_remote_code=True)).__name__ == "Model"
