import copy
import io

import pytest
import torch
from language_models import tiny
from support import assert_same
from torch import nn

import gingham
from gingham.llm import footprint
from gingham.llm.widths import HEAD, Form, Matrix, forms_of


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.attention = nn.Embedding(100, 48), nn.MultiheadAttention(48, 2)
        self.hidden, self.scores = nn.Linear(48, 48), nn.Linear(48, 100, bias=False)
        self.scores.weight = self.table.weight

    def forward(self, ids):
        x = self.table(ids)
        return self.scores(self.hidden(self.attention(x, x, x)[0]).relu())


def with_the_same_weights(stock, quantised):
    """The oracle: an ordinary model that holds what the codes stand for."""
    with torch.no_grad():
        for name, layer in quantised.named_modules():
            if hasattr(layer, "packed"):
                stock.get_submodule(name).weight.copy_(layer.weight.cpu())
    return stock


@pytest.mark.parametrize("bits", [4, 8])
def test_a_model_computes_with_its_rounded_weights_on_any_device(device, bits):
    stock, ids = Tagger(), torch.randint(100, (5, 3))
    original, model = stock(ids), copy.deepcopy(stock)
    assert gingham.quantize(model, bits) is model
    wanted = with_the_same_weights(stock, model)(ids)
    assert 0 < (wanted - original).norm() / original.norm() < 2.0 ** (2 - bits)
    assert_same(model(ids), wanted)
    assert_same(model.to(device)(ids.to(device)), wanted)
    assert not gingham.stats().fallbacks
    assert model.scores.packed is model.table.packed and isinstance(model.hidden, nn.Linear)


def test_the_weights_are_integers_of_the_promised_size(device):
    layer = gingham.quantize(nn.Linear(256, 128, bias=False).to(device))
    stored = layer.packed.codes, layer.packed.scales
    assert sum(x.nbytes for x in stored) == 256 * 128 * 4.5 / 8
    assert all(not x.is_floating_point() and x.device == device for x in stored)
    assert (layer.weight.shape, layer.weight.device) == ((128, 256), device)
    assert layer.bfloat16().weight.dtype is torch.bfloat16


def test_copies_and_checkpoints(device):
    model, ids, file = gingham.quantize(Tagger()), torch.randint(100, (5, 3)), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    other = gingham.quantize(Tagger())
    other.load_state_dict(model.state_dict())
    for twin in (copy.deepcopy(model), torch.load(file, weights_only=False), other):
        assert torch.equal(twin(ids), model(ids))


@pytest.mark.parametrize("wrong", [-1, 100])
def test_a_token_outside_the_table_is_an_error(device, wrong):
    table = gingham.quantize(nn.Embedding(100, 48)).to(device)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        table(torch.tensor([3, wrong], device=device)).cpu()


def test_what_cannot_be_done_is_refused_and_changes_nothing():
    model = Tagger()
    with pytest.raises(gingham.GinghamError, match="one of 4, 8, not 3"):
        gingham.quantize(model, 3)
    model.hidden.weight.data[0, 0] = torch.inf
    with pytest.raises(gingham.GinghamError, match=r"hidden\.weight holds NaN or infinity"):
        gingham.quantize(model)
    assert not any(hasattr(layer, "packed") for layer in model.modules())

    layer = gingham.quantize(nn.Linear(64, 64))
    with pytest.warns(UserWarning, match="quantised already"):
        gingham.quantize(layer, 8)
    with pytest.raises(RuntimeError, match="takes 64 floats"):
        layer(torch.ones(2, 60))
    for change in (lambda w: w.data.mul_(2), nn.init.zeros_, lambda w: w.__setitem__(0, 1)):
        with pytest.raises(gingham.GinghamError, match="cannot be changed"):
            change(layer.weight)


def test_lora_adapters_get_the_gradients_of_stock_pytorch(device):
    import peft

    quantised = gingham.quantize(tiny("llama"))
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    ids, gradients = torch.randint(200, (2, 9)), []
    for base, where in (
        (with_the_same_weights(tiny("llama"), quantised), "cpu"),
        (quantised, device),
    ):
        torch.manual_seed(1)
        model = peft.get_peft_model(base, config).to(where)
        model(ids.to(where), labels=ids.to(where)).loss.backward()
        gradients.append(
            torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
        )
    assert gradients[0].any() and not gingham.stats().fallbacks
    assert_same(*gradients[::-1])


@pytest.mark.parametrize("is_safe", [False, True])
@pytest.mark.parametrize(("family", "layer"), [("llama", "q_proj"), ("gpt2", "c_attn")])
@torch.no_grad()
def test_a_merged_adapter_keeps_a_change_smaller_than_a_4_bit_step(device, family, layer, is_safe):
    import peft

    base = gingham.quantize(tiny(family)).to(device)
    config = peft.LoraConfig(
        r=4,
        lora_alpha=0.2,
        target_modules=[layer],
        init_lora_weights=False,
        fan_in_fan_out=family == "gpt2",
    )
    target = next(module for name, module in base.named_modules() if name.endswith(layer))
    before, model = target.weight.cpu(), peft.get_peft_model(base, config)
    change = (
        next(x for x in model.modules() if hasattr(x, "lora_A")).get_delta_weight("default").cpu()
    )
    merged = model.merge_and_unload(safe_merge=is_safe)
    assert change.abs().mean() < before.abs().max() / 32
    assert (target.weight.cpu() - before - change).norm() < 0.3 * change.norm()
    gingham.quantize(tiny(family)).load_state_dict(merged.state_dict())


def test_the_spare_bytes_go_to_the_sensitive_weights():
    matrices = footprint.of_name("1B").matrices
    forms = forms_of(matrices, 4)
    allowed = sum(m.nbytes(Form(8 if m.role in (HEAD, "v_proj") else 4)) for m in matrices)
    assert 0.97 * allowed < sum(map(Matrix.nbytes, matrices, forms)) <= allowed
    bits = {m.role: form.bits for m, form in zip(matrices, forms, strict=True)}
    assert min(bits["v_proj"], bits[HEAD]) > bits["gate_proj"] == 4
