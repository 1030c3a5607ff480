"""Models that stock gets right, through what users do to any model."""

import copy
import functools
import resource
import tempfile

import pytest
import torch
import transformers
from architectures import class_names, inputs_for, tiny
from sampling import sampled
from side_by_side import Seen, assert_unharmed, in_a_fork, see, stock_and_patched
from stacks import needs

from vlfix._lab import shrinking
from vlfix._lab.steps.plan import noise_image

SAMPLE = ("llama", "gpt2", "mixtral", "gemma2", "t5", "bert", "esm", "vit", "whisper", "wav2vec2-conformer")


def _logits(model, dtype=torch.float32):
    batch = {name: value.to(dtype) if value.is_floating_point() else value for name, value in inputs_for(model).items()}
    return model(**batch).logits


def forward(model):
    return _logits(model.eval())


def _gradients(model, reentrant):
    if model.supports_gradient_checkpointing and reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    transformers.set_seed(0)  # audio models mask their input with numpy
    _logits(model.train()).square().mean().backward()
    return torch.cat([(weight * 0 if weight.grad is None else weight.grad).flatten() for weight in model.parameters()])


def backward(model):
    return _gradients(model, reentrant=False)


def reentrant_backward(model):
    """Stock gets this wrong for most models with cross-attention, so it also says whether it is right."""
    right, found = _gradients(copy.deepcopy(model), None), _gradients(model, reentrant=True)
    return found, bool((found - right).norm() <= 1e-5 * right.norm())


def generate(model):
    if not model.can_generate():
        return None
    return model.eval().generate(**inputs_for(model), max_new_tokens=3, do_sample=True, pad_token_id=0)


def _reloaded(model, **options):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return type(model).from_pretrained(folder, **options)


def save_and_load(model):
    for value in model.state_dict().values():  # so that a value made anew cannot pass for a loaded one
        if value.is_floating_point():
            value.copy_(value.half())
    loaded = _reloaded(model)
    return loaded.state_dict(), _logits(loaded)


def cast(model):
    return _logits(model.eval().bfloat16(), torch.bfloat16)


def cast_with_loaded_frequencies(model):
    """A cast is wrong where it rounds frequencies that loading in bf16 leaves exact. This is then the right answer."""
    loaded = dict(_reloaded(model, torch_dtype=torch.bfloat16).named_buffers())
    for name, value in model.eval().bfloat16().named_buffers():
        if name.endswith("inv_freq"):
            value.data = loaded[name]
    return _logits(model, torch.bfloat16)


STEPS = (forward, backward, reentrant_backward, generate, save_and_load, cast, cast_with_loaded_frequencies)


def _apart(look):
    """On WavLM, stock's reentrant backward pass uses up all memory."""
    try:
        return in_a_fork(look)
    except EOFError:
        return Seen(None, "the process died", (), ())


def _life_of(kind):
    resource.setrlimit(resource.RLIMIT_DATA, (6 << 30, -1))  # a size that was not shrunk then fails, on both sides
    built = []
    seen = {"build": see(lambda: built.append(tiny(kind)) or built[0].state_dict())}
    for step in STEPS if built else ():
        look = functools.partial(see, lambda step=step: step(copy.deepcopy(built[0])))
        seen[step.__name__] = _apart(look) if step is reentrant_backward else look()
    return seen


def _is_right(seen):
    return seen is not None and seen.error is None and seen.value[1]


def _compare(kinds):
    """The steps that differ, and the architectures that stock took through every step."""
    stock, patched = stock_and_patched(lambda: {kind: _life_of(kind) for kind in kinds})
    harmed, complete = [], []
    for kind in kinds:
        exact = stock[kind].pop("cast_with_loaded_frequencies", None)
        if exact and not exact.error and patched[kind].get("cast") and patched[kind]["cast"].value == exact.value:
            del stock[kind]["cast"]
        if _is_right(patched[kind].get("reentrant_backward")) and not _is_right(stock[kind]["reentrant_backward"]):
            del stock[kind]["reentrant_backward"]
        harmed += [f"{kind}: {step}" for step, seen in stock[kind].items() if patched[kind].get(step) != seen]
        complete += [kind] * all(seen.error is None for step, seen in stock[kind].items() if "reentrant" not in step)
    return harmed, complete


def test_a_sample():
    harmed, complete = _compare(SAMPLE)
    assert harmed == []
    assert complete == list(SAMPLE)


@pytest.mark.slow
def test_every_architecture_that_can_be_shrunk():
    kinds = sorted(class_names())
    batches = [_compare(kinds[start : start + 10]) for start in range(0, len(kinds), 10)]
    harmed, complete = (functools.reduce(list.__add__, lists) for lists in zip(*batches, strict=True))
    print(f"{len(complete)} of {len(kinds)} architectures took every step: {' '.join(complete)}")
    assert not harmed, ", ".join(harmed)
    assert len(complete) >= 100


def _life_of_a_vlm(family):
    """Two rows with an image each."""
    model, processor = shrinking.tiny(family)
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hi"}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)
    images = [[noise_image(seed, (64, 64))] for seed in (0, 1)]
    batch = processor(text=[text, text], images=images, add_special_tokens=False, return_tensors="pt")
    tokens = model.generate(**batch, max_new_tokens=3, do_sample=False)
    logits = _reloaded(model)(**batch).logits
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.train()(**batch, use_cache=False).logits.square().mean().backward()
    return tokens, logits, [weight.grad for weight in model.parameters()]


VLMS = ("llava", "llava_next", "qwen2_5_vl", "qwen3_vl", "gemma3", "internvl", "mistral3", "aya_vision")


@pytest.mark.parametrize("family", sampled([(name,) for name in VLMS if name in shrinking.architectures()], 4))
@needs(transformers=">=4.57")
def test_a_vlm(family):
    assert_unharmed(_life_of_a_vlm, family)
