"""Keeps the checks' extra passes from leaving a trace, and from differing by chance."""

import contextlib
import random
from collections.abc import Iterator

import numpy
import torch

from vlfix._seams.models import dropout_rates, submodules
from vlfix._seams.upstream import Device, Module


@contextlib.contextmanager
def overridden(owner: object, **values: object) -> Iterator[None]:
    """Sets instance attributes for a while."""
    before = {name: value for name, value in vars(owner).items() if name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            vars(owner).pop(name, None)
        vars(owner).update(before)


@contextlib.contextmanager
def same_randomness(device: Device) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    devices = {"devices": []} if device.type in ("cpu", "mps") else {"devices": [device], "device_type": device.type}
    try:
        with torch.random.fork_rng(**devices):
            yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)


def _is_bookkeeping(value: object) -> bool:
    return value is None or type(value) is int or (torch.is_tensor(value) and not value.is_floating_point())


@contextlib.contextmanager
def same_bookkeeping(model: Module) -> Iterator[None]:
    """Restores what a forward may leave behind, such as `rope_deltas` or dynamically scaled frequencies."""
    saved = [
        (module, {k: v for k, v in vars(module).items() if k[0] != "_" and _is_bookkeeping(v)}, dict(module._buffers))
        for module in submodules(model)
        if type(module).__module__.partition(".")[0] not in ("torch", "deepspeed")
    ]
    try:
        yield
    finally:
        for module, attributes, buffers in saved:
            module.__dict__.update(attributes)
            module._buffers.update(buffers)


@contextlib.contextmanager
def steady(model: Module, with_dropout: bool = False) -> Iterator[None]:
    """Turns dropout and running statistics off, and keeps training mode, so that checkpointing stays on."""
    with contextlib.ExitStack() as stack:
        for module in submodules(model):
            if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
                stack.enter_context(overridden(module, training=False))
            elif not with_dropout and (rates := dropout_rates(module)):
                stack.enter_context(overridden(module, **dict.fromkeys(rates, 0.0)))
        yield
