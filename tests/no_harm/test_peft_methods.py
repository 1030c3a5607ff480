"""Every method of the installed PEFT, through save, resume and load-best, in a plain `Trainer`."""

import dataclasses
import itertools
import tempfile

import pytest
import torch
import transformers

pytest.importorskip("trl")  # resume-weights is bound only beside it

import peft
from architectures import llama
from sampling import sampled

import vlfix
from vlfix._lab.case import TOLERANCE, gap
from vlfix._lab.models import build, in_tower
from vlfix._lab.samples import ImageGrid, sample

CONFIGS = {kind.value.lower(): config for kind, config in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items()}
# Sizes that a tiny model can take, for whichever config has the field.
SMALL = {"task_type": "CAUSAL_LM", "r": 2, "num_virtual_tokens": 4, "encoder_hidden_size": 16, "total_step": 4}
SMALL |= {"vector_length": 8, "num_vectors": 4, "n_frequency": 8, "block_size": 4, "adapter_len": 2}
SMALL |= {"adapter_layers": 1, "token_indices": [20, 21], "theta_d_length": 16, "num_A": 2, "num_B": 2, "k": 1}
OWN = {
    "road": {"group_size": 8},
    "oft": {"r": 0, "oft_block_size": 4},
    "ia3": {"feedforward_modules": []},
    "trainable_tokens": {"target_modules": ["embed_tokens"]},
    "ln_tuning": {"target_modules": ["input_layernorm"]},
    "adaption_prompt": {"target_modules": "self_attn"},
}


def adapted(method, family):
    transformers.set_seed(0)
    model = llama() if family == "llama" else build(family)
    layers = [name for name, _ in model.named_modules() if name.endswith("q_proj") and not in_tower(name)]
    fields = {each.name for each in dataclasses.fields(CONFIGS[method])}
    settings = {name: value for name, value in (SMALL | {"target_modules": layers}).items() if name in fields}
    return peft.get_peft_model(model, CONFIGS[method](**settings | OWN.get(method, {})))


def inputs_for(method, family):
    inputs = (
        {"input_ids": torch.arange(20, 28)[None]} if family == "llama" else sample(family, [2, ImageGrid(), 3]).inputs
    )
    inputs |= {"task_ids": torch.tensor([0])} if method in ("multitask_prompt_tuning", "poly") else {}
    return inputs | {"labels": inputs["input_ids"], "attention_mask": torch.ones_like(inputs["input_ids"])}


class StepAsAMetric(transformers.TrainerCallback):
    """By it the first checkpoint is the best one, whether the loss falls or rises."""

    def on_evaluate(self, _, state, *__, metrics, **___):
        metrics["eval_step"] = state.global_step


def trained(method, family, folder, start=None, **settings):
    """The logits after two steps."""
    model, inputs = adapted(method, family), inputs_for(method, family)
    settings = {"max_steps": 2, "save_steps": 1, "learning_rate": 1e-2, "lr_scheduler_type": "constant"} | settings
    settings |= {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "label_names": ["labels"]}
    arguments = transformers.TrainingArguments(folder, prediction_loss_only=True, **settings)
    trainer = transformers.Trainer(model, arguments, lambda _: dict(inputs), [{}] * 2, [{}], callbacks=[StepAsAMetric])
    loss = trainer.train(resume_from_checkpoint=start).training_loss
    assert loss > 0, "it trains nothing, so any resume is right"
    with torch.no_grad():
        return model.eval()(**inputs).logits


def loaded_and_right(method, family, way):
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 1}
        best |= {"metric_for_best_model": "step", "greater_is_better": False}
        right = trained(method, family, first, max_steps=2 if way == "resume" else 1)
        try:
            if way == "resume":
                return trained(method, family, second, f"{first}/checkpoint-1"), right
            return trained(method, family, second, **best), right
        except Exception as error:
            return error, right


ALWAYS = [("prompt_tuning", "llama", "resume"), ("prefix_tuning", "llama", "best"), ("lora", "llava", "resume")]
CASES = itertools.product(CONFIGS, ["llama", "llava"], ["resume", "best"])


@pytest.mark.parametrize(("method", "family", "way"), sampled(CASES, 8, always=ALWAYS))
def test_a_method(method, family, way):
    try:
        stock, right = loaded_and_right(method, family, way)
    except Exception as error:
        assert (method, family, way) not in ALWAYS
        pytest.skip(f"stock cannot train this model with it: {error!r}"[:200])
    vlfix.apply(strict=True)
    patched, _ = loaded_and_right(method, family, way)
    if torch.is_tensor(stock) and gap(stock, right) < TOLERANCE:
        assert torch.is_tensor(patched) and patched.equal(stock), patched
    elif isinstance(patched, Exception):
        assert isinstance(stock, Exception) or str(patched).startswith("vlfix: "), patched
    else:
        assert gap(patched, right) < TOLERANCE
