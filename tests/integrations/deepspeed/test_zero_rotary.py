"""Qwen2.5-VL in bf16 under Trainer and DeepSpeed. On 4.49 its tower runs flash-attn's own rotary kernel."""

import functools

import pytest
import torch
import transformers
import zero
from stacks import has

import vlfix
from vlfix._lab.models import build
from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.samples import ImageGrid, sample
from vlfix.patches.positions.rotary_precision_probe import frequencies

FAMILY = "qwen2_5_vl"
OPTIONS = {"torch_dtype": torch.bfloat16, "attn_implementation": "flash_attention_2"}


def batch():
    inputs = sample(FAMILY, [400, ImageGrid(), 4]).inputs
    return inputs | {"labels": inputs["input_ids"], "use_cache": False}


def train(model_class, folder, stage, buffers, rank):
    settings = {"max_steps": 2, "per_device_train_batch_size": 1, "optim": "adamw_torch", "learning_rate": 1e-3}
    settings |= {"report_to": "none", "save_strategy": "no", "bf16": True, "remove_unused_columns": False}
    arguments = transformers.TrainingArguments(folder, deepspeed=zero.config(stage, bf16=True), **settings)
    model, logits = model_class.from_pretrained(folder, **OPTIONS), []  # under ZeRO-3 this runs inside zero.Init
    model.lm_head.register_forward_hook(lambda _, __, output: logits.append(output.detach().float().tolist()))

    class SetByHand(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            for name, value in buffers.items():
                model.get_buffer(name).data = value

    options = {"data_collator": lambda _: batch(), "train_dataset": [0] * 4, "callbacks": [SetByHand()]}
    transformers.Trainer(model, arguments, **options).train()
    return logits, frequencies(model).tolist()


@pytest.mark.parametrize("stage", [pytest.param(2, marks=pytest.mark.slow), 3])
def test_training_matches_a_model_with_exact_frequencies(stage, tmp_path):
    source = build(FAMILY)
    source.save_pretrained(tmp_path)
    run = functools.partial(train, type(source), str(tmp_path), stage)
    right = on_two_ranks(functools.partial(run, dict(source.named_buffers())))
    if has(transformers=">=4.49,<4.50"):
        # Older releases of flash-attn refuse the rounded frequencies. 2.8.3 takes them.
        assert on_two_ranks(functools.partial(run, {})) != right
    vlfix.apply()
    assert on_two_ranks(functools.partial(run, {})) == right
    (first, second), exact = right[0]
    assert exact == frequencies(source).tolist() and first != second
