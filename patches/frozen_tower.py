"""A hook makes the vision tower's input require a gradient, so the backward pass runs through a frozen tower.

The hook is there for adapters inside the tower's layers. It now fires only while one of those layers can learn.
"""

from typing import Any

from vlfix._call import Call
from vlfix._fault import EachClass, Fault

from ._input_hooks import NAME, input_hooks
from ._models import Module, submodules


class _WhileTrainable:
    """A class, so that `deepcopy` gives a copied model a hook on its own layers."""

    def __init__(self, hook: Any, stacks: list[Module]) -> None:
        self.hook, self.stacks, self.__name__ = hook, stacks, NAME

    def __call__(self, *arguments: Any) -> Any:
        layers = (layer for stack in self.stacks for layer in submodules(stack))
        if any(getattr(weight, "requires_grad", False) for layer in layers for weight in layer._parameters.values()):
            return self.hook(*arguments)
        return None


def _stacks_around(model: Module, embedding: Module) -> list[Module]:
    """The layer lists of the smallest part of the model that holds both the embedding and some layers."""
    import torch

    path = next(name for name, module in model.named_modules() if module is embedding).split(".")
    for depth in range(len(path) - 1, -1, -1):
        part = model.get_submodule(".".join(path[:depth]))
        if stacks := [module for module in submodules(part) if isinstance(module, torch.nn.ModuleList)]:
            return stacks
    return [model]


def spare_frozen_towers(call: Call) -> Any:
    import torch

    result, model = call.run(), call.instance
    for module, hooks in input_hooks(model):
        if all(isinstance(hook, _WhileTrainable) for hook in hooks.values()):
            continue
        if any(isinstance(part, torch.nn.Conv2d | torch.nn.Conv3d) for part in submodules(module)):
            stacks = _stacks_around(model, module)
            fresh = {key: hook for key, hook in hooks.items() if not isinstance(hook, _WhileTrainable)}
            module._forward_hooks.update({key: _WhileTrainable(hook, stacks) for key, hook in fresh.items()})
    return result


FAULT = Fault(
    id="frozen-tower",
    effect="A frozen vision tower is dragged through the backward pass, which can more than double a step's time.",
    remedy="The tower joins the backward pass only while one of its layers is trainable.",
    affects={"transformers": ">=4.45"},
    fixes=[EachClass("enable_input_require_grads", around=spare_frozen_towers)],
    probe="gradients:frozen_tower",
)
