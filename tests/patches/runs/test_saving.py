"""What is saved loads without vlfix, and gives the trained model's logits."""

import inspect

import peft
import pytest
import torch
from stacks import needs

import vlfix
from vlfix._lab.case import TOLERANCE, gap
from vlfix._lab.models import build, logits, noise
from vlfix._lab.samples import ImageGrid, sample
from vlfix._lab.shrinking import randomise, tiny
from vlfix.patches.runs.tied_merge_probe import with_a_tied_head

BATCH = sample("qwen2_vl", [2, ImageGrid(), 3]).inputs
ADAPTERS = {
    "layers": {"target_modules": ["v_proj"]},
    "both ends": {"target_modules": ["embed_tokens", "lm_head"]},
    "both saved": {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
    "embeddings saved": {"target_modules": ["lm_head"], "modules_to_save": ["embed_tokens"]},
    "kept tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "saved and kept tied": {
        "target_modules": ["v_proj"],
        "modules_to_save": ["embed_tokens"],
        "ensure_weight_tying": True,
    },
}


@pytest.mark.parametrize("is_merged", [False, True])
@pytest.mark.parametrize("adapter", ADAPTERS)
@torch.no_grad()
def test_an_adapter_on_a_tied_model(patched, tmp_path, adapter, is_merged):
    if not ADAPTERS[adapter].keys() <= inspect.signature(peft.LoraConfig).parameters.keys():
        pytest.skip("this PEFT lacks the option")
    base = with_a_tied_head("qwen2_vl")
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, **ADAPTERS[adapter])).eval()
    for name, weight in model.named_parameters():
        weight += 0.1 * noise(*weight.shape, seed=name) * weight.requires_grad
    trained = logits(model, BATCH)
    (model.merge_and_unload() if is_merged else model).save_pretrained(tmp_path)
    vlfix.undo()
    if is_merged:
        loaded = base.from_pretrained(tmp_path)
    else:
        loaded = peft.PeftModel.from_pretrained(with_a_tied_head("qwen2_vl"), str(tmp_path))
    vlfix.apply()  # for the forward, so that only the load is stock's
    assert gap(logits(loaded.eval(), BATCH), trained) < TOLERANCE


@pytest.mark.parametrize("make", [lambda: build("idefics3"), lambda: with_a_tied_head("qwen2_vl")])
def test_a_right_save_keeps_its_bytes(tmp_path, make):
    make().save_pretrained(tmp_path / "stock")
    vlfix.apply(only=["tied-merge"], strict=True)
    make().save_pretrained(tmp_path / "patched")
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / "stock" / name).read_bytes() == (tmp_path / "patched" / name).read_bytes()


@needs(transformers=">=5.5")
@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], r".*\.[qv]_proj"])
def test_an_adapter_on_gemma_4s_bare_names_loads_without_vlfix(patched, tmp_path, targets):
    model = randomise(peft.get_peft_model(tiny("gemma4")[0], peft.LoraConfig(r=2, target_modules=targets)), "lora_")
    model.save_pretrained(tmp_path)
    vlfix.undo()
    loaded = peft.PeftModel.from_pretrained(tiny("gemma4")[0], str(tmp_path)).state_dict()
    assert any("vision" in name and "lora_" in name for name in loaded)
    assert loaded.keys() == model.state_dict().keys() and all(
        map(torch.equal, loaded.values(), model.state_dict().values())
    )
