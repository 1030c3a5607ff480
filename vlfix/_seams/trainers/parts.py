"""Finds a trainer's model, and what its classes' code mentions."""

from vlfix._seams.models import names_used
from vlfix._seams.trainers.specs import ONLINE_DPO, spec_of
from vlfix._seams.upstream import Module, Trainer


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


def names_in_the_rollout(trainer: Trainer) -> set[str]:
    """Returns what TRL's method that builds the loss's batch mentions. Online DPO has no such method."""
    return names_used(bound_class_of(trainer), spec_of(trainer).method("rollout") or "")
