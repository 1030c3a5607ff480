"""Casting a model rounds its rotary frequencies, and the error in the angle grows with the position.

`.to()`, DeepSpeed and FSDP all cast buffers, and `zero.Init` creates them rounded, so casting back cannot help.
Each rotary layer keeps the exact values that its own constructor computed, and goes back to them.
"""

import contextlib
import functools
import inspect
import re
import weakref
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, Fault, Wrap
from vlfix._seams import places
from vlfix._seams.forward import holds_no_values
from vlfix._seams.models import is_model, names_beneath, names_used, stands_in_for_a_built_in
from vlfix._seams.subject import having
from vlfix._seams.towers import kinds_taken
from vlfix._seams.upstream import Config, Module, Tensor, Trainer

_EXACT = "_vlfix_exact_frequencies"
_layers: "weakref.WeakSet[Module]" = weakref.WeakSet()


def _frequencies(layer: Module) -> dict[str, Tensor]:
    """Returns the layer's frequency buffers, but for those that a checkpoint holds, which are its to decide."""
    names = [name for name in layer._buffers if name.endswith("inv_freq") and name in layer._non_persistent_buffers_set]
    return {name: layer._buffers[name] for name in names if layer._buffers[name] is not None}


def _is_rounded(value: Tensor) -> bool:
    return bool(value.is_floating_point() and value.element_size() < 4)


def _remember(layer: Module, frequencies: dict[str, Tensor]) -> None:
    exact = {name: value for name, value in frequencies.items() if not value.is_meta and not _is_rounded(value)}
    layer.__dict__.setdefault(_EXACT, {}).update({name: value.to("cpu", copy=True) for name, value in exact.items()})


@functools.cache
def _keep_precision() -> type:
    import torch

    class KeepPrecision(torch.overrides.TorchFunctionMode):
        """`zero.Init`'s constructors choose the device, and then cast their result. This thread skips that cast."""

        is_fresh = False

        def __torch_function__(self, function: Any, _: object, args: Any = (), kwargs: Any = None) -> object:
            name = getattr(function, "__name__", "")
            if self.is_fresh and name == "to" and any(args[-1] is half for half in (torch.float16, torch.bfloat16)):
                acted(__name__)
                self.is_fresh = False
                return args[0]
            self.is_fresh = name in ("arange", "tensor") or (self.is_fresh and name in ("is_floating_point", "__get__"))
            return function(*args, **(kwargs or {}))

    return KeepPrecision


def construct_exactly(call: Call) -> None:
    import torch

    layer = source = call.instance
    with contextlib.nullcontext() if inspect.isbuiltin(torch.arange) else _keep_precision()():
        call.run()
        if any(value.is_meta for value in _frequencies(layer).values()) and not list(layer.parameters()):
            call.set("self", source := object.__new__(type(layer)))
            with torch.device("cpu"):
                call.run()
    _remember(layer, _frequencies(source))
    _layers.add(layer)


def follow_a_copy(call: Call, _: None) -> None:
    """A reference model may be a deep copy, whose layers no constructor has seen."""
    _layers.add(call.instance)


def move_without_rounding(call: Call) -> object:
    layer = call.instance
    _restore(layer)
    before = _frequencies(layer)
    result = call.run()
    for name, after in _frequencies(layer).items():
        if before[name].is_meta:
            if not after.is_meta and name in vars(layer).get(_EXACT, {}):
                acted(__name__)
                layer._buffers[name] = vars(layer)[_EXACT][name].to(after.device, copy=True)
        elif _is_rounded(after) and not _is_rounded(before[name]):
            acted(__name__)
            layer._buffers[name] = before[name].to(after.device)
    return result


def _restore(layer: Module) -> bool:
    restored = False
    for name, value in _frequencies(layer).items():
        if _is_rounded(value) and not value.is_meta:
            exact = vars(layer).get(_EXACT, {}).get(name)
            # Values that the user has set since, or dynamic scaling has, are not ours to replace.
            if exact is not None and exact.to(value.dtype).equal(value.cpu()):
                acted(__name__)
                value.data, restored = exact.to(value.device, copy=True), True
    return restored


def restore_if_rounded(call: Call) -> None:
    """Puts the exact frequencies back if they have been rounded."""
    # FSDP casts buffers in place, without asking the module. It casts them all, also in layers that never run.
    for value in call.instance._buffers.values():
        if value is not None and value.element_size() < 4 and _restore(call.instance):
            for layer in list(_layers):
                _restore(layer)


def initialise_exactly(call: Call) -> object:
    """Initialises a rotary layer's buffers in fp32."""
    # 5.x loads on the meta device, and then fills the buffers anew: rounded under `zero.Init`, or not at all.
    layer = call.get("module")
    is_fresh = not getattr(layer, "_is_hf_initialized", False)
    result = call.run()
    for name, exact in vars(layer).get(_EXACT, {}).items() if is_fresh else ():
        if (value := layer._buffers.get(name)) is not None and not value.is_meta:
            acted(__name__, value != exact.to(value.device))
            value.data = exact.to(value.device, copy=True)
    return result


def _built_again(layer: Module, rounded: Tensor, config: Config) -> Module | None:
    """Calls the layer's constructor with the attributes that are named like its parameters."""
    import torch

    # A tower's layer keeps none of its arguments, and an early text layer keeps them in a dict.
    known = {"dim": 2 * rounded.shape[-1], "config": config} | vars(layer) | vars(layer).get("rope_kwargs", {})
    names = ["config"] if vars(layer).get("config") else inspect.signature(type(layer)).parameters
    try:
        with torch.device("cpu"), torch.random.fork_rng([]):
            return type(layer)(**{name: known[name] for name in names if name in known})
    except Exception:  # the call is ours
        return None


def catch_up(parent: Module, trainer: Trainer | None) -> None:
    for layer in parent._modules.values():
        if any(map(_is_rotary, type(layer).__mro__)) and _EXACT not in vars(layer):
            _recover(layer, vars(parent).get("config"), trainer)


def _recover(layer: Module, parents_config: object, trainer: Trainer | None) -> None:
    """Works out the exact values of a layer that was built before `apply()`, and may have been cast since."""
    import torch

    frequencies = _frequencies(layer)
    if any(holds_no_values(value) for value in frequencies.values()):
        return
    _remember(layer, frequencies)
    _layers.add(layer)
    for name, value in frequencies.items():
        halves = [half for half in (torch.bfloat16, torch.float16) if value.to(half).to(value.dtype).equal(value)]
        twin = _built_again(layer, value, parents_config) if halves else None
        exact = _frequencies(twin).get(name) if twin else None
        if exact is not None and any(exact.to(half).float().equal(value.float().cpu()) for half in halves):
            acted(__name__)
            vars(layer)[_EXACT][name], value.data = exact, exact.to(value.device, copy=True)
        elif _is_rounded(value) and (twin is None or not vars(layer).get("config")):  # else the user set these values
            delattr(layer, _EXACT)
            if trainer is not None and kinds_taken(trainer.model):
                raise ValueError(
                    f"vlfix: a {type(layer).__name__} was cast to {value.dtype} before vlfix.apply(), and its exact "
                    "frequencies are lost. Call apply() before loading the model. To go on regardless, skip "
                    "rotary-precision."
                )
            return


def _is_rotary(cls: type) -> bool:
    """Says whether this is a rotary layer that can take fp32 frequencies, since someone casts its result."""
    if not re.search("rotary|rope", cls.__name__, re.IGNORECASE) or is_model(cls):
        return False
    if not any(name.endswith("inv_freq") for name in names_used(cls, "__init__")):
        return False
    names = {name for base in cls.__mro__[:-2] for name in names_beneath(base, "forward")}
    # A tower's gives bare angles, which its attention upcasts.
    is_a_towers = "outer" in names and stands_in_for_a_built_in(cls)
    is_a_towers |= "Vision" in cls.__name__ and ("outer" in names or "cos" not in names)
    return is_a_towers or bool(names & {"float", "float32", "to"})


_EXPECTED = {"llama.LlamaRotaryEmbedding": ">=4.45", "qwen2_vl.Qwen2VLRotaryEmbedding": ">=4.45"}
_EXPECTED |= {"qwen2_vl.VisionRotaryEmbedding": "<5.17"}


FAULT = Fault(
    id="rotary-precision",
    kind="wrong",
    trigger="Casting a model to half precision, or training it under DeepSpeed or FSDP in bf16.",
    setting="casting to half precision",
    effect="A cast to half precision rounds the rotary frequencies, so far positions get wrong angles.",
    remedy="Rotary frequencies stay exact in fp32, and still follow the model between devices.",
    affects={"transformers": ">=4.45"},
    harms=having(_is_rotary),
    catch_up=catch_up,
    errors=["Input and cos/sin must have the same dtype, got torch.float32 and torch.bfloat16"],
    upstream=[
        "https://github.com/huggingface/transformers/pull/36188",
        "https://github.com/StarsfieldAI/R1-V/issues/105",
    ],
    fixes=[
        EachClass("__init__", where=_is_rotary, expects=_EXPECTED, around=construct_exactly),
        EachClass("_apply", where=_is_rotary, around=move_without_rounding, inherited=True),
        EachClass("__setstate__", where=_is_rotary, after=follow_a_copy, inherited=True),
        EachClass("forward", where=_is_rotary, prepare=restore_if_rounded, place=places.Forward.ROTARY),
        Wrap(
            "transformers.modeling_utils:PreTrainedModel._initialize_weights",
            around=initialise_exactly,
            needs=("module",),
            only_on={"transformers": ">=5"},
        ),
    ],
)
