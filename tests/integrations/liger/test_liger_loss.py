"""Liger's GRPO loss, run eagerly, against the ordinary loss."""

import functools

import pytest
import torch
from heads import with_head
from stacks import needs

import vlfix
from vlfix._lab.case import relative_gap
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.models import build
from vlfix._lab.ranks import on_two_ranks
from vlfix._lab.steps.written import WrittenStep, dataset

HAS_LIGERS_LOSS = needs(trl="<1.14")  # on later ones the switch only patches the model's layers
SWITCH = "use_liger_kernel" if has_trl(">=0.25") else "use_liger_loss"


def gradient_gap(family, counts, loss_type, ranks, _rank=0):
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8 // ranks, "loss_type": loss_type}
    settings["liger_kernel_config"] = dict.fromkeys(("rope", "rms_norm", "layer_norm", "swiglu", "geglu"), False)
    with torch.compiler.set_stance("force_eager"):
        runs = [WrittenStep(family, dataset(counts), **{SWITCH: is_on}, **settings).run() for is_on in (True, False)]
    return relative_gap(*(run.gradients[0] for run in runs))


@pytest.mark.parametrize(("family", "loss_type"), [("qwen2_5_vl", "dapo"), ("idefics3", "grpo"), ("gemma3", "grpo")])
def test_text_only_micro_batches(patched, family, loss_type):
    assert gradient_gap(family, (1, 0, 2, 0), loss_type, 1) < 1e-4


def test_a_rank_with_no_image(patched):
    assert max(on_two_ranks(functools.partial(gradient_gap, "qwen2_5_vl", (1, 1, 0, 0), "dapo", 2))) < 1e-4


def gap_with_a_head(transform):
    with with_head(type(build("qwen2_5_vl")), transform):
        return gradient_gap("qwen2_5_vl", (1, 1, 1, 1), "grpo", 1)


@HAS_LIGERS_LOSS
def test_a_scaled_head():
    assert gap_with_a_head(lambda logits: logits / 4) > 0.1
    vlfix.apply(strict=True)
    assert gap_with_a_head(lambda logits: logits / 4) < 1e-4


@HAS_LIGERS_LOSS
def test_a_capped_head_is_refused():
    vlfix.apply(skip=["head-scale"], strict=True)  # so flat a policy samples image markers, on which stock crashes
    assert gap_with_a_head(torch.tanh) > 0.1
    vlfix.apply(only=["head-scale"], strict=True)
    with pytest.raises(ValueError, match="Turn Liger's loss off"):
        gap_with_a_head(torch.tanh)
