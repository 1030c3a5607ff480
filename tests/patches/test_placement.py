"""Where the tensors that a fix makes or keeps would lie on a GPU."""

import copy

import accelerate
import pytest
import torch
from second_device import SecondDevice
from stacks import affected
from torch._subclasses.fake_tensor import FakeTensorMode

import vlfix
from vlfix._engine import registry
from vlfix._lab import doctor
from vlfix._lab.families import MAIN, present
from vlfix._lab.models import build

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


@pytest.mark.slow
def test_the_probes_on_a_second_device():
    outcomes = []
    with doctor.test_bench(), SecondDevice() as second:
        for speedups in (False, True):
            vlfix.apply(strict=True, speedups=speedups)
            faults = [f for f in registry.faults() if affected(f.id) and (f.kind == "speed-up") is speedups]
            outcomes += [(f.id, case.name, doctor.measure(case)) for f in faults for case in doctor.cases_of(f)]
    assert [(fault, case, outcome) for fault, case, outcome in outcomes if outcome.is_bad] == [] and second.calls > 100
