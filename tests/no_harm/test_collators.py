"""TRL's own batches for SFT and DPO, packed and not, and text-only GRPO, all with checkpointing on."""

import dataclasses
import itertools
import tempfile

import pytest
from stacks import has

if not has(trl=">=0.20"):
    pytest.skip("needs TRL 0.20", allow_module_level=True)

import datasets
import torch
import transformers
import trl
from architectures import llama
from sampling import sampled

import vlfix
from vlfix._lab.case import TOLERANCE, relative_gap
from vlfix._lab.families import present, processor
from vlfix._lab.models import build, gradients, in_tower
from vlfix._lab.steps.written import small_image

TEXTS = ["Why?", "Tell me more.", "And this?", "Name one thing."]
LAYOUTS = {
    "padded": {},
    "padding-free": {"padding_free": True},
    "packed": {"packing": True, "max_length": 64},
    "images": {},
}


def rows_for(kind, layout):
    if layout != "images":
        pairs = {"prompt": TEXTS, "chosen": TEXTS[::-1], "rejected": ["No."] * 4}
        return {"SFT": {"text": TEXTS}, "DPO": pairs, "GRPO": {"prompt": TEXTS}}[kind]

    def turns(role, texts):
        media = [{"type": "image", "text": None}] * (role == "user")
        return [[{"role": role, "content": [*media, {"type": "text", "text": text}]}] for text in texts]

    rows = {"images": [[small_image(row)] for row in range(4)], "prompt": turns("user", TEXTS)}
    if kind == "SFT":
        return rows | {"completion": turns("assistant", TEXTS[::-1])}
    return rows | {"chosen": turns("assistant", TEXTS[::-1]), "rejected": turns("assistant", ["No."] * 4)}


def gradient(kind, family, layout, checkpointing, takes_a_mean=False):
    """Of one step on four rows. `checkpointing` is None, or whether it is reentrant."""
    found = []

    class Recorder(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            found.append(gradients(model))
            has_seen = any(weight.grad is not None for name, weight in model.named_parameters() if in_tower(name))
            assert has_seen or layout != "images", "the step never saw its images"

    def model():
        transformers.set_seed(0)
        return llama() if family == "llama" else build(family)

    config, own = (
        getattr(trl, f"{kind}Config"),
        processor({"llama": "llava", "qwen3_5": "qwen2_5_vl"}.get(family, family)),
    )
    settings = {"report_to": "none", "save_strategy": "no", "use_cpu": True, "bf16": False, "disable_tqdm": True}
    settings |= {"max_steps": 1, "max_grad_norm": 0.0, "per_device_train_batch_size": 4, "max_length": None}
    settings |= {"num_generations": 2, "max_completion_length": 6 if kind == "GRPO" else None}
    settings |= {"generation_kwargs": {"suppress_tokens": list(range(3, 16))}} | LAYOUTS[layout]
    settings |= {"gradient_checkpointing": checkpointing is not None}
    settings |= {"gradient_checkpointing_kwargs": {"use_reentrant": bool(checkpointing)}}
    fields = {each.name for each in dataclasses.fields(config)}
    parts = {
        "processing_class": own if layout == "images" or (kind == "DPO" and family != "llama") else own.tokenizer,
        "callbacks": [Recorder()],
    }
    parts |= {"ref_model": model()} if kind == "DPO" else {}
    parts |= (
        {"reward_funcs": lambda completion_ids, **_: [float(sum(i) % 5) for i in completion_ids]}
        if kind == "GRPO"
        else {}
    )
    with tempfile.TemporaryDirectory() as folder:
        arguments = config(folder, **{name: value for name, value in settings.items() if name in fields})
        data = datasets.Dataset.from_dict(rows_for(kind, layout))
        trainer = getattr(trl, f"{kind}Trainer")(model=model(), args=arguments, train_dataset=data, **parts)
        trainer.model_accepts_loss_kwargs &= not takes_a_mean
        trainer.train()
    return found[0]


def attempt(*arguments):
    try:
        return gradient(*arguments)
    except Exception as error:
        return error


def is_possible(kind, family, layout, _):
    if layout == "images":
        return kind != "GRPO" and family not in ("llama", "qwen3_5")
    return layout in {"SFT": LAYOUTS, "DPO": ("padded", "padding-free"), "GRPO": ("padded",)}[kind]


FAMILIES = ["llama", *present("llava", "qwen2_5_vl", "gemma3", "qwen3_5")]
CASES = [
    case for case in itertools.product(["SFT", "DPO", "GRPO"], FAMILIES, LAYOUTS, [False, True]) if is_possible(*case)
]
ALWAYS = [("GRPO", "llama", "padded", False), ("SFT", "qwen2_5_vl", "packed", False)]


@pytest.mark.parametrize(("kind", "family", "layout", "is_reentrant"), sampled(CASES, 4, always=ALWAYS))
def test_a_step(kind, family, layout, is_reentrant):
    """The reference is stock, with padded rows and checkpointing off. SFT's is a mean over the predicted tokens."""
    unpacked = (kind, family, "images" if layout == "images" else "padded", None)
    right = attempt(*unpacked, kind == "SFT")
    if isinstance(right, Exception):
        assert (kind, family, layout, is_reentrant) not in ALWAYS, right
        pytest.skip(f"stock cannot give a reference: {right!r}"[:200])
    # Older releases divide by a count that has each row's first label too. vlfix leaves a text model alone.
    keeps_the_count = kind == "SFT" and family == "llama"
    references = [right, gradient(*unpacked)] if keeps_the_count else [right]

    def is_right(found):
        return torch.is_tensor(found) and any(relative_gap(found, each) < TOLERANCE for each in references)

    stock = attempt(kind, family, layout, is_reentrant)
    vlfix.apply(strict=True)
    patched = attempt(kind, family, layout, is_reentrant)
    if is_right(stock):
        assert torch.is_tensor(patched) and patched.equal(stock), patched
    elif isinstance(patched, Exception):
        assert isinstance(stock, Exception) or str(patched).startswith("vlfix: "), patched
    else:
        assert is_right(patched), relative_gap(patched, right)
