"""What people do with transformers and peft, on a tiny GPT-2."""

import copy

import pytest
import torch
from support import assert_same

import gingham

WORDS = 300
PROMPTS = torch.tensor([[0, 0, 17, 5, 99], [4, 81, 250, 7, 33]])


@pytest.fixture
def transformers():
    import transformers

    return transformers


@pytest.fixture
def stock(transformers, device):
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
    special = {"bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": WORDS}
    config = transformers.GPT2Config(**sizes, **special, **no_dropout, initializer_range=0.3)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.fixture
def ours(stock, device):
    return copy.deepcopy(stock).to(device)


def logits(model):
    return model(PROMPTS.to(model.device)).logits


def generate(model, count, **options):
    prompts = PROMPTS.to(model.device)
    return model.generate(
        prompts, attention_mask=prompts != 0, min_new_tokens=count, max_new_tokens=count, **options
    )


@pytest.mark.parametrize("cache", [{}, {"cache_implementation": "dynamic"}])
def test_generation_stops_planning_as_the_cache_grows(ours, stock, cache):
    work = []

    def note(tokens, scores):
        work.append((gingham.stats().plans, gingham.stats().compiles))
        return scores

    assert_same(generate(ours, 70, logits_processor=[note], **cache), generate(stock, 70))
    # The step that fills a fixed cache has no mask to pad.
    assert work[10] == work[-1 if cache else -2] and not gingham.stats().fallbacks


def test_beams_and_sampling(ours, stock):
    beams = {"num_beams": 3, "repetition_penalty": 1.3}
    assert_same(generate(ours, 3, **beams), generate(stock, 3, **beams))
    # So small a nucleus holds only the likeliest token.
    sampled = generate(ours, 3, do_sample=True, top_k=20, top_p=0.01, temperature=0.7)
    assert_same(sampled, generate(stock, 3))
    assert not gingham.stats().fallbacks


def test_saving_and_loading(transformers, ours, stock, device, tmp_path):
    from safetensors.torch import load_file

    ours.save_pretrained(tmp_path)
    load = transformers.AutoModelForCausalLM.from_pretrained
    for place in (device, "gingham", {"": "gingham:0"}, "auto"):
        loaded = load(tmp_path, device_map=place)
        assert loaded.device == device and loaded.lm_head.weight is loaded.transformer.wte.weight
        assert_same(logits(loaded), logits(stock))
    assert_same(logits(load(tmp_path)), logits(stock))
    weights = load_file(tmp_path / "model.safetensors", device="gingham:0")
    assert {weight.device for weight in weights.values()} == {device}


def test_a_pipeline(transformers, stock, device):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer, texts = transformers.PreTrainedTokenizerFast(tokenizer_object=words), []
    for where in (device, "cpu"):
        writer = transformers.pipeline(
            "text-generation", copy.deepcopy(stock), tokenizer=tokenizer, device=where
        )
        assert writer.model.device == torch.device(where)
        texts.append(writer("w5 w17 w40", do_sample=False, max_new_tokens=3))
    assert texts[0] == texts[1]


def train(transformers, model, folder, **options):
    torch.manual_seed(3)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(2, WORDS, (12, 9))]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=3,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        logging_steps=1,
        report_to=[],
        **options,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return torch.tensor([*losses, trainer.evaluate()["eval_loss"]]), trainer


def test_the_trainer_takes_the_device_unless_asked_for_the_cpu(
    transformers, stock, device, tmp_path
):
    ours = copy.deepcopy(stock)
    found, trainer = train(transformers, ours, tmp_path, save_steps=2)
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_same(found, train(transformers, stock, tmp_path, use_cpu=True)[0])
    assert (ours.device, stock.device.type) == (device, "cpu")
    assert not gingham.stats().fallbacks


def test_lora_is_trained_saved_and_loaded_again(stock, device, tmp_path):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    tuned = peft.get_peft_model(copy.deepcopy(stock), config)
    ours = copy.deepcopy(tuned).to(device)
    for model in (ours, tuned):
        prompts = PROMPTS.to(model.device)
        model(prompts, labels=prompts).loss.backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
    assert not torch.allclose(logits(tuned), logits(stock))
    ours.save_pretrained(tmp_path)
    for where in (device, "cpu"):
        loaded = peft.PeftModel.from_pretrained(copy.deepcopy(stock).to(where), tmp_path)
        assert_same(logits(loaded), logits(tuned))
        assert_same(logits(loaded.merge_and_unload()), logits(tuned))
    assert not gingham.stats().fallbacks
