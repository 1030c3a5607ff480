import functools

import pytest
import torch
from stacks import needs

import vlfix
from vlfix._lab.case import gap
from vlfix._lab.families import MAIN, present
from vlfix._lab.models import build, enable_checkpointing, rollout
from vlfix._lab.samples import padded, two_prompts

FAMILIES = [*present(*MAIN), "outside"]


def flags(model):
    return [(module.training, vars(module).get("gradient_checkpointing", "absent")) for module in model.modules()]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_cache_stays_on_where_the_config_turned_it_off(patched, family):
    model, batch, lengths = build(family), padded(two_prompts(family)), []
    right = rollout(model, batch)[1]
    enable_checkpointing(model)
    model.config.use_cache = model.generation_config.use_cache = False
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: lengths.append(inputs[0].shape[1]))
    assert gap(rollout(model, batch)[1], right) == 0
    assert lengths[-3:] == [1, 1, 1]
    assert model.config.use_cache is False and model.generation_config.use_cache is False


def test_the_model_is_as_it_was_after_an_exception(patched):
    model = build("llava")
    enable_checkpointing(model)
    before = flags(model)
    model.get_output_embeddings().register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        rollout(model, padded(two_prompts("llava")))
    assert flags(model) == before


def test_dropout_stays_on(patched):
    model, batch = build("llava"), padded(two_prompts("llava"))
    for module in model.modules():
        if hasattr(module, "attention_dropout"):
            module.attention_dropout = 0.5
    torch.manual_seed(0)
    right = rollout(model, batch)[1]
    enable_checkpointing(model)
    torch.manual_seed(0)
    assert gap(rollout(model, batch)[1], right) == 0
    assert gap(rollout(model, batch)[1], right) > 0.01


def host_reads(model, batch, tokens):
    """Calls that would make a GPU wait for the host. Dispatch modes miss `tolist`, so this watches the Python API."""
    reads, names = (
        [],
        {"item", "tolist", "__bool__", "__int__", "__index__", "__float__", "cpu", "numpy", "nonzero", "equal"},
    )

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            reads.extend({getattr(function, "__name__", "")} & names)
            return function(*args, **(kwargs or {}))

    with Watch():
        rollout(model, batch, tokens)
    return len(reads)


@pytest.mark.parametrize("family", FAMILIES)
def test_no_host_read_is_added_to_a_decode_step(family):
    reads = functools.partial(host_reads, build(family), padded(two_prompts(family)))
    reads(2)
    stock = reads(6) - reads(2)
    vlfix.apply()
    assert 0 < reads(6) - reads(2) <= stock


@needs(trl=">=0.20,<1.14.2")
def test_the_users_stop_tokens_win_over_the_checkpoints(patched):
    from vlfix._lab.steps.written import WrittenStep, script

    declared, chosen = script(7)[1:3]
    step = WrittenStep("llava", stops=(2, declared), generation_kwargs={"eos_token_id": [2, chosen]}).run()
    ids, mask = (step.batch[f"completion_{part}"][-1] for part in ("ids", "mask"))
    assert ids[mask.bool()].tolist() == script(7)[:3]
