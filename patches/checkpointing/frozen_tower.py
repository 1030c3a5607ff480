"""A hook makes the vision tower's input require a gradient, so the backward pass runs through a frozen tower.

The hook is there for adapters inside the tower's layers. It now fires only while one of those layers can learn.
Otherwise they run outside reentrant checkpointing, which would warn, and would cut off weights that live elsewhere.
"""

from collections.abc import Iterable
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import DECLINED, Fault, Wrap
from vlfix._seams import places
from vlfix._seams.checkpointing import REENTRANT, is_tracked, layers_behind
from vlfix._seams.forward import is_compiling
from vlfix._seams.input_hooks import NAME, after_hooking, implicit_hooks
from vlfix._seams.models import submodules
from vlfix._seams.subject import Subject
from vlfix._seams.upstream import Module

_SPARED = "_vlfix_spared"


def _can_learn(layers: Iterable[Module]) -> bool:
    return any(
        is_tracked(weight) for layer in layers for part in submodules(layer) for weight in part._parameters.values()
    )


class _WhileTrainable:
    """A class, so that `deepcopy` gives a copied model a hook on its own layers."""

    is_implicit = True

    def __init__(self, hook: Any, stacks: list[Module], seam: Any) -> None:
        self.hook, self.stacks, self.seam, self.__name__ = hook, stacks, seam, NAME

    def __call__(self, *arguments: Any) -> Any:
        # torch.compile's partitioner fails on checkpointed attention that the backward pass never reaches.
        is_as_stock = is_compiling() or spare_frozen_towers not in self.seam.steps.around
        if is_as_stock or _can_learn(self.stacks):
            return self.hook(*arguments)
        acted(__name__)
        return None


def _stacks_around(model: Module, embedding: Module) -> list[Module]:
    """Returns the layer lists of the smallest part of the model that holds both the embedding and some layers."""
    import torch

    path = next(name for name, module in model.named_modules() if module is embedding).split(".")
    for depth in range(len(path) - 1, -1, -1):
        part = model.get_submodule(".".join(path[:depth]))
        if stacks := [module for module in submodules(part) if isinstance(module, torch.nn.ModuleList)]:
            return list(stacks)
    return [model]


def spare_frozen_towers(call: Call) -> object:
    import torch

    result, model = call.run(), call.instance
    for module, hooks in implicit_hooks(model).items() if hasattr(model.config, "vision_config") else ():
        fresh = {key: hook for key, hook in hooks.items() if not isinstance(hook, _WhileTrainable)}
        if fresh and any(isinstance(part, torch.nn.Conv2d | torch.nn.Conv3d) for part in submodules(module)):
            stacks = _stacks_around(model, module)
            module._forward_hooks.update({key: _WhileTrainable(hook, stacks, call.seam) for key, hook in fresh.items()})
            for layer in (layer for stack in stacks for layer in stack.children()):
                vars(layer)[_SPARED] = True
    return result


def run_plainly(call: Call) -> object:
    if len(call.args) < 3 or any(map(is_tracked, call.args[3:])):
        return DECLINED
    layers = list(layers_behind(call.args[1]))
    if not layers or not all(_SPARED in vars(layer) for layer in layers) or _can_learn(layers):
        return DECLINED
    acted(__name__)
    return call.args[1](*call.args[3:])


FAULT = Fault(
    id="frozen-tower",
    kind="waste",
    trigger="Training LoRA on the language model alone, with checkpointing on.",
    effect="A frozen vision tower is dragged through the backward pass, which can more than double a step's time.",
    remedy="The tower joins the backward pass only while one of its layers is trainable.",
    affects={"transformers": ">=4.45"},
    harms=Subject.sees_images,
    fixes=[
        *after_hooking(spare_frozen_towers, place=places.InputHooks.FROZEN_TOWER),
        Wrap(REENTRANT, replace=run_plainly),
    ],
)
