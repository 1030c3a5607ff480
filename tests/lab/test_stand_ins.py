"""The stand-in for several GPUs keeps CUDA's rules, and lays a model out as accelerate does."""

import gc
import itertools
import threading

import pytest
import torch
import transformers
from stacks import needs

from vlfix._lab.models import build
from vlfix._lab.stand_ins.cards import LAYOUTS, Cards, device_map, on_cards


def test_what_cuda_refuses_and_what_it_allows():
    with Cards():
        host, first, second = (torch.arange(3, device=device) for device in ("cpu", "cpu:0", "cpu:1"))
        for action in (lambda: first + host, lambda: first + second, lambda: first[second], lambda: host[first]):
            with pytest.raises(RuntimeError, match="on the same device"):
                action()
        with pytest.raises(TypeError, match="to numpy"):
            first.numpy()
        allowed = first[host] + host.sum() + second.to(first.device) + torch.vmap(torch.neg)(first)
        assert allowed.device == first.device and allowed.cpu().numpy().tolist() == [3, 4, 5]


def test_a_card_outlives_a_cycle_that_held_its_storage():
    with Cards():
        tensor = torch.ones(3, device="cpu:1")
        cycle = [tensor.untyped_storage()]
        cycle.append(cycle)
        del cycle
        gc.collect()
        assert tensor.device.index == 1


def test_the_backward_pass_is_on_another_thread_and_keeps_the_rules():
    model, threads = build("llava"), []
    with on_cards(model):
        weight = model.get_input_embeddings().weight
        weight.register_hook(lambda _: threads.append(threading.current_thread()))
        weight.sum().backward()
        assert threads and threading.current_thread() not in threads
        weight.register_hook(lambda gradient: gradient + weight + torch.zeros(weight.shape))
        with pytest.raises(RuntimeError, match="on the same device"):
            weight.sum().backward()


SIZES = {"3B": (2048, 11008, 36, 16, 2), "7B": (3584, 18944, 28, 28, 4)}
_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


def which_parts_are_apart(model, places):
    inner = model.model
    parts = inner.visual.patch_embed, inner.visual.merger, model.get_input_embeddings(), inner.language_model.layers[-1]
    names = [next(name for name, module in model.named_modules() if module is part) for part in parts]
    cards = [next(card for key, card in places.items() if f"{name}.".startswith(f"{key}.")) for name in names]
    return [one != other for one, other in itertools.pairwise(cards)], places["lm_head"] == cards[2]


@needs(transformers=">=5.17")
@pytest.mark.parametrize(("size", "cards"), itertools.product(SIZES, (2, 4, 8)))
def test_the_layouts_are_those_of_an_automatic_device_map(size, cards):
    from transformers.integrations.accelerate import _get_device_map

    tied = {"tie_word_embeddings": size == "3B"}
    text = dict(zip(_NAMES, SIZES[size], strict=True)) | tied
    vision = {"hidden_size": 1280, "out_hidden_size": SIZES[size][0]}
    with torch.device("meta"):
        config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision, **tied)
        model = transformers.Qwen2_5_VLForConditionalGeneration(config)
    real = _get_device_map(model, "auto", dict.fromkeys(range(cards), 80 * 2**30), None)
    ours = device_map(model, LAYOUTS[f"{size} on 8 GPUs" if cards == 8 else "2 or 4 GPUs"])
    assert which_parts_are_apart(model, ours) == which_parts_are_apart(model, real)
