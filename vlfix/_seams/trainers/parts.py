"""Finds a trainer's model, and what its classes' code mentions."""

import dis
import functools
import inspect
import itertools
from types import CodeType

from vlfix._engine.wrappers import reachable, stock_function
from vlfix._seams.models import names_used
from vlfix._seams.trainers.specs import ONLINE_DPO, spec_of
from vlfix._seams.upstream import Module, Trainer

_LIKENESS_OF_A_COPY = 0.6
"""The share of the names in TRL's method that it still has."""


def bare_model(trainer: Trainer) -> Module:
    model = trainer.model
    while not hasattr(model, "config"):  # DDP and FSDP wrappers
        model = model.module
    return model


def sees_images(trainer: Trainer) -> bool:
    return hasattr(trainer.processing_class, "image_processor")


def has_environments(trainer: Trainer) -> bool:
    return bool(getattr(trainer, "environment_factories", None) or getattr(trainer, "environments", None))


def uses_liger(trainer: Trainer) -> bool:
    return bool(getattr(trainer, "use_liger_loss", False) or getattr(trainer, "use_liger_kernel", False))


def is_online_dpo(trainer: Trainer) -> bool:
    return spec_of(trainer).name == ONLINE_DPO.name


def bound_class_of(trainer: Trainer) -> type:
    """Returns TRL's class among the trainer's bases, or the rewritten copy that stands in its place."""
    spec, bases = spec_of(trainer), type(trainer).__mro__
    in_trl = next((cls for cls in bases if (cls.__module__, cls.__name__) == (spec.module, spec.name)), None)
    return in_trl or spec.bound_class() or object


def names_in_effect(trainer: Trainer, method: str) -> set[str]:
    """Returns what the trainer's method mentions, with the methods above it for as long as each calls `super()`."""
    found: set[str] = set()
    for cls in [cls for cls in type(trainer).__mro__ if method in vars(cls)]:
        found |= (names := names_used(cls, method))
        if method not in names:
            break
    return found


@functools.lru_cache(256)
def _calls_the_next(cls: type, method: str) -> bool:
    """Says whether an override passes its call on, by itself, through another method, or as a wrapper."""
    if method in names_used(cls, method):
        return True
    if any(name != method and {"super", method} <= names_used(cls, name) - _own_calls(cls, name) for name in vars(cls)):
        return True
    inherited = {id(vars(base)[method]) for base in cls.__mro__[1:] if method in vars(base)}
    return any(id(function) in inherited for function in reachable(vars(cls)[method], cls))


def _own_calls(cls: type, name: str) -> set[str]:
    """Returns the attributes that a method takes straight from `self`."""
    code = getattr(stock_function(vars(cls)[name]), "__code__", None)
    pairs = itertools.pairwise(dis.get_instructions(code)) if code else ()
    return {
        second.argval
        for first, second in pairs
        if first.argval == "self" and isinstance(second.argval, str) and second.opname in ("LOAD_ATTR", "LOAD_METHOD")
    }


def replacing_class(trainer: Trainer, method: str, original: type) -> type | None:
    """Returns the subclass whose method takes the place of the one that the original class has."""
    bases = type(trainer).__mro__
    before = bases[: bases.index(original)] if original in bases else ()
    return next((cls for cls in before if method in vars(cls) and not _calls_the_next(cls, method)), None)


def copy_of_the_rollout(trainer: Trainer) -> type | None:
    """Returns the subclass that replaces TRL's rollout method with a copy, edited or not."""
    original, method = bound_class_of(trainer), spec_of(trainer).method("rollout") or ""
    cls, names = replacing_class(trainer, method, original), names_used(original, method)
    is_alike = cls and names and len(names & names_used(cls, method)) >= _LIKENESS_OF_A_COPY * len(names)
    return cls if is_alike else None


def _instructions(function: object) -> list[tuple[str, object]]:
    """Returns what a function does, without the places of its lines, its jumps and its inner functions."""

    def of(code: CodeType) -> list[tuple[str, object]]:
        found: list[tuple[str, object]] = []
        for step in dis.get_instructions(code):
            # The compiler calls a module's function in another way where the same file imports that module.
            if step.opname not in ("NOP", "EXTENDED_ARG", "PUSH_NULL"):
                value = of(step.argval) if inspect.iscode(step.argval) else step.opcode in dis.hasjrel or step.argval
                found.append((step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), value))
        return found

    code = getattr(stock_function(function), "__code__", None)
    return of(code) if code else []


def unedited_copy_of(trainer: Trainer, method: str) -> type | None:
    """Returns the subclass that replaces TRL's method with the very same code, and so has the very same faults."""
    original = bound_class_of(trainer)
    if (cls := replacing_class(trainer, method, original)) is None or method not in vars(original):
        return None
    return cls if _instructions(vars(cls)[method]) == _instructions(vars(original)[method]) else None


def names_in_the_rollout(trainer: Trainer) -> set[str]:
    """Returns what the method that builds the loss's batch mentions: TRL's, or its copy. Online DPO has none."""
    return names_used(copy_of_the_rollout(trainer) or bound_class_of(trainer), spec_of(trainer).method("rollout") or "")
