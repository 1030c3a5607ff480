"""Keeps the checks' extra passes from leaving a trace, and from differing by chance."""

import contextlib
import dis
import itertools
import random
from collections.abc import Iterator

import numpy
import torch

from vlfix._seams.hooks import overridden
from vlfix._seams.models import dropout_rates, submodules
from vlfix._seams.upstream import Device, Module

_LARGEST_COUNTER = 4096
_KNOWN_HOOKS = ("torch.", "deepspeed.", "transformers.", "vlfix._verify.")


@contextlib.contextmanager
def same_randomness(*used: Device) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    cards = [device for device in used if device.type not in ("cpu", "mps")]
    devices = {"devices": cards, "device_type": cards[0].type} if cards else {"devices": []}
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
    # Counters and running averages are changed in place.
    small = [buffer for buffer in model.buffers() if buffer.numel() <= _LARGEST_COUNTER and not buffer.is_inference()]
    copies = [(buffer, buffer._version, buffer.clone()) for buffer in small]
    try:
        yield
    finally:
        for buffer, version, copy in copies:
            if buffer._version != version:
                buffer.data.copy_(copy)
        for module, attributes, buffers in saved:
            module.__dict__.update(attributes)
            module._buffers.update(buffers)


def _only_collects(hook: object) -> bool:
    """Says whether a hook adds to a list and returns nothing, as one that gathers an auxiliary loss does."""
    function = getattr(hook, "func", hook)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    home = str(getattr(function, "__module__", ""))
    if code is None or home.startswith(_KNOWN_HOOKS) or {"append", "extend"}.isdisjoint(code.co_names):
        return False
    pairs = itertools.pairwise(dis.get_instructions(code))
    returned = [before for before, step in pairs if step.opname == "RETURN_VALUE"]
    is_one_call = code.co_name == "<lambda>" and all(step.opname.startswith("CALL") for step in returned)
    return is_one_call or all(step.opname == "LOAD_CONST" and step.argval is None for step in returned)


@contextlib.contextmanager
def without_collecting_hooks(model: Module) -> Iterator[None]:
    """Keeps the extra passes' outputs out of lists that the step's loss may be made from."""
    muted = [
        (module._forward_hooks, key, hook)
        for module in submodules(model)
        for key, hook in module._forward_hooks.items()
        if _only_collects(hook)
    ]
    for hooks, key, _ in muted:
        hooks[key] = lambda *_: None
    try:
        yield
    finally:
        for hooks, key, hook in muted:
            hooks[key] = hook


def _noise_of(module: Module) -> list[str]:
    """Returns the names of the module's rates of dropout and of NEFTune's noise that are above zero."""
    return dropout_rates(module) + [name for name in ("neftune_noise_alpha", "jitter_noise") if vars(module).get(name)]


def has_noise(model: Module) -> bool:
    return any(module.training and _noise_of(module) for module in submodules(model))


@contextlib.contextmanager
def steady(model: Module, with_dropout: bool = False) -> Iterator[None]:
    """Turns dropout and running statistics off, and keeps training mode, so that checkpointing stays on."""
    with contextlib.ExitStack() as stack:
        for module in submodules(model):
            if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
                stack.enter_context(overridden(module, training=False))
            elif not with_dropout and (rates := _noise_of(module)):
                stack.enter_context(overridden(module, **dict.fromkeys(rates, 0.0)))
        yield
