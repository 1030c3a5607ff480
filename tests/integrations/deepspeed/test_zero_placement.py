"""`zero.Init`'s constructors choose the device, and DeepSpeed never moves such a model afterwards."""

import inspect
from unittest import mock

import pytest
import torch
from deepspeed.runtime.zero.partition_parameters import zero_wrapper_for_fp_tensor_constructor as placing
from torch._subclasses.fake_tensor import FakeTensorMode

import vlfix
from vlfix._lab.families import present
from vlfix._lab.models import build

GPU = torch.device("cuda:0")
CONSTRUCTORS = ("tensor", "empty", "zeros", "ones", "full", "arange", "eye", "randn")


def buffers_under_zero_init(layer, monkeypatch):
    own = [GPU] * (len(inspect.signature(placing).parameters) > 2)
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr("deepspeed.accelerator.cpu_accelerator.CPU_Accelerator.device_name", lambda *_: str(GPU))
    constructors = {name: placing(getattr(torch, name), torch.bfloat16, *own) for name in CONSTRUCTORS}
    arguments = {"config": layer.config} if hasattr(layer, "config") else {"dim": 8}
    with FakeTensorMode(allow_non_fake_inputs=True), mock.patch.multiple(torch, **constructors):
        return list(type(layer)(**arguments).buffers())


@pytest.mark.parametrize("family", present("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "glm4v", "llava"))
def test_rotary_layers_land_on_the_gpu_in_fp32(family, monkeypatch):
    layers = [module for module in build(family).modules() if "inv_freq" in module._buffers]
    assert {value.device for layer in layers for value in buffers_under_zero_init(layer, monkeypatch)} == {GPU}
    vlfix.apply(strict=True)
    found = [value for layer in layers for value in buffers_under_zero_init(layer, monkeypatch)]
    assert {(value.device, value.dtype) for value in found} == {(GPU, torch.float32)}
