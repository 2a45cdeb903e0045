import copy
import io

import pytest
import torch
from language_models import save, tiny
from support import assert_same

import gingham
from gingham.llm.decoding import decoder_for
from gingham.llm.experts import STACKS

FAMILIES = ["mixtral", "qwen3_moe", "gpt_oss"]


@torch.no_grad()
def quantised_and_oracle(family, **changes):
    """The oracle is transformers' own code, with the weights that the codes stand for."""
    stock = tiny(family, **changes)
    for name, bias in stock.named_parameters():
        bias += torch.randn_like(bias) * name.endswith("proj_bias")
    model = gingham.quantize(copy.deepcopy(stock))
    stock.set_experts_implementation("eager")
    for name, module in model.named_modules():
        if hasattr(module, "packed"):
            stock.get_submodule(name).weight.copy_(module.weight)
        for stack, holder in STACKS.items():
            if matrix := getattr(module, holder, None):
                floats = matrix.floats().mT if module.is_transposed else matrix.floats()
                stock.get_submodule(name).get_parameter(stack).copy_(floats)
    return model, stock


# Each choice alone, and dealt into groups.
@pytest.mark.parametrize("tokens", [1, 45])
@pytest.mark.parametrize("family", FAMILIES)
def test_experts_give_stock_results_and_gradients(device, family, tokens):
    model, stock = quantised_and_oracle(family, initializer_range=0.2)
    ours, theirs = (m.model.layers[0].mlp for m in (model.to(device), stock))
    x = torch.randn(1, tokens, 64, requires_grad=True)
    results = [y if torch.is_tensor(y) else y[0] for y in (ours(x.to(device)), theirs(x))]
    assert_same(*([y, *torch.autograd.grad(y.square().sum(), x)] for y in results))
    assert not gingham.stats().fallbacks
    assert not any(p.dim() == 3 for p in model.parameters())


@torch.no_grad()
def test_a_mixture_decodes_in_repeated_steps(device):
    (model, stock), ids = quantised_and_oracle("qwen3_moe"), torch.randint(200, (1, 44))
    decoder, wanted = decoder_for(model.to(device), 64), stock(ids).logits[0]
    for length in range(38, 44):
        plans = gingham.stats().plans
        assert_same(decoder.logits_after(ids[0, :length].tolist()), wanted[length - 1])
    assert gingham.stats().plans == plans


@pytest.mark.parametrize("family", FAMILIES)
def test_experts_are_packed_as_they_are_read_and_saved_as_they_are(device, tmp_path, family):
    wanted = gingham.quantize(tiny(family)).state_dict()
    loaded = gingham.load_model(save(tiny(family), tmp_path / "floats"), 4, device)
    loaded.save_pretrained(tmp_path / "packed")
    file = io.BytesIO()
    torch.save(loaded, file)
    file.seek(0)
    for model in (
        loaded,
        gingham.load_model(tmp_path / "packed", 4, device),
        torch.load(file, weights_only=False),
    ):
        torch.testing.assert_close(model.state_dict(), wanted, rtol=0, atol=0, check_device=False)


def test_a_state_dict_with_experts_in_floats_loads_whole():
    """Format 1 did not quantise them."""
    stock, model = tiny("mixtral"), gingham.quantize(tiny("mixtral"))
    floats = {name: x for name, x in stock.state_dict().items() if ".experts." in name}
    others = {name: x for name, x in model.state_dict().items() if ".experts." not in name}
    model.load_state_dict(floats | {name: x for name, x in others.items() if "sizes" not in name})
    torch.testing.assert_close(model.state_dict(), floats | others, rtol=0, atol=0)
    assert type(model.model.layers[0].mlp.experts) is type(stock.model.layers[0].mlp.experts)
