"""Where the tensors that a fix makes or keeps would lie on a GPU."""

import copy

import accelerate
import pytest
import torch
from sampling import sampled
from second_device import SecondDevice
from stacks import affected, needs
from torch._subclasses.fake_tensor import FakeTensorMode

import vlfix
from vlfix._engine import registry
from vlfix._lab import doctor
from vlfix._lab.case import gap
from vlfix._lab.families import M_ROPE, MAIN, present
from vlfix._lab.models import build, logits
from vlfix._lab.samples import packed, padded, two_prompts
from vlfix._lab.stand_ins.cards import LAYOUTS, on_cards
from vlfix._lab.verdicts import NOT_RUN

GPU = torch.device("cuda:0")


def rotary_maker(family):
    layer = next(m for n, m in build(family).named_modules() if n.endswith("rotary_emb") and hasattr(m, "config"))
    return lambda: type(layer)(config=layer.config)


def built_there(make):
    with torch.device(GPU):
        return make()


def filled_from_meta(make):
    with torch.device("meta"):
        layer = make()
    return layer.bfloat16().to_empty(device=GPU)


def moved_and_cast(make):
    return make().to(GPU, torch.bfloat16)


def mapped_by_accelerate(make):
    """The steps of `device_map`: empty weights, and then each buffer to its module's device."""
    with accelerate.init_empty_weights():
        layer = make()
    for name, value in list(layer.named_buffers()):
        layer._buffers[name] = value.to(GPU)
    return layer.half()


@pytest.mark.parametrize("route", [built_there, filled_from_meta, moved_and_cast, mapped_by_accelerate])
@pytest.mark.parametrize("family", present("qwen2_5_vl", "llava"))
def test_rotary_frequencies_on_fake_cuda(patched, family, route):
    make = rotary_maker(family)
    with FakeTensorMode(allow_non_fake_inputs=True):
        layer = route(make)
    assert {(value.device, value.dtype) for value in layer.buffers()} == {(GPU, torch.float32)}


@pytest.mark.parametrize("family", present(*MAIN))
def test_a_device_map_leaves_no_buffer_behind(patched, family, tmp_path):
    (source := build(family)).save_pretrained(tmp_path)
    with SecondDevice() as second:
        loaded = type(source).from_pretrained(tmp_path, device_map={"": "cpu"}, torch_dtype=torch.bfloat16).half()
    assert [name for name, value in loaded.named_buffers() if value.is_meta or value in second.on_host] == []


def test_the_stand_in_tells_the_devices_apart():
    weight = torch.ones(3)
    with SecondDevice(watched=(__name__,)):
        assert (weight + torch.arange(3, device=weight.device) + weight.cpu().to(weight)).tolist() == [2, 3, 4]
        for stray in (torch.arange(3), weight.cpu() * 2):
            with pytest.raises(RuntimeError, match="across two devices"):
                weight + stray


def test_the_stand_in_keeps_each_copy_on_its_side():
    weight = torch.ones(3)
    with SecondDevice(watched=(__name__,)) as second:
        copies = copy.deepcopy([weight, weight.cpu()])
    assert [each in second.on_host for each in copies] == [False, True]


@needs(transformers=">=4.52")
@pytest.mark.parametrize("family", present(*MAIN))
def test_a_model_whose_embeddings_are_on_another_card(family):
    """Whatever stock gets through there, vlfix does too, with the logits of one card."""

    def programs(layout):
        model, rows = build(family, "eager").eval(), two_prompts(family)
        batches = [padded(rows), rows[0].inputs, *([packed(rows, 4), packed(rows, 1)] if family in M_ROPE else [])]
        found = []
        with on_cards(model, LAYOUTS[layout]):
            for batch in [{name: value.to("cpu:0") for name, value in batch.items()} for batch in batches]:
                try:
                    found.append(model(**batch, use_cache=False).logits.cpu())
                except (RuntimeError, ValueError) as error:
                    found.append(error)
        return found

    stock = programs("7B on 8 GPUs")
    vlfix.apply(strict=True)
    patched = programs("7B on 8 GPUs")
    pairs = zip(patched, programs("one GPU"), stock, strict=True)
    compared = [(found, right) for found, right, on_stock in pairs if torch.is_tensor(on_stock)]
    if not compared:
        pytest.skip(f"stock cannot take this layout: {stock[0]}")
    assert all(torch.is_tensor(found) and gap(found, right) < 1e-5 for found, right in compared), patched


PROBED = [(fault.id,) for fault in registry.faults() if affected(fault.id)]


@pytest.mark.parametrize(
    "fault_id", sampled(PROBED, 3, always=[("packed-samples",), *[("dropped-inputs",)] * affected("dropped-inputs")])
)
def test_a_probe_on_a_second_device(fault_id):
    fault = registry.fault_named(fault_id)
    with doctor.test_bench(), SecondDevice():
        vlfix.apply(strict=True, speedups=fault.kind == "speed-up")
        outcomes = [(case.name, doctor.measure(case)) for case in doctor.cases_of(fault)]
    if all(outcome.verdict == NOT_RUN for _, outcome in outcomes):
        pytest.skip(outcomes[0][1].detail)
    assert [pair for pair in outcomes if pair[1].is_bad] == []


def test_the_stand_in_watches_the_fixes(patched):
    with SecondDevice() as second:
        logits(build("qwen2_vl"), packed(two_prompts("qwen2_vl")))
    assert second.calls > 20
