"""Places in transformers' own `Trainer`, which every trainer shares."""

import functools

from vlfix._seams.checkpointing import FUNCTION, is_flagged
from vlfix._seams.models import submodules
from vlfix._seams.upstream import Module, Trainer

TRAINER = "transformers.trainer:Trainer"
BEFORE_DISTRIBUTING = f"{TRAINER}._wrap_model"
"""By its end checkpointing is on, and accelerate has yet to wrap the model."""


def checkpointed_layers(model: Module, reentrant: bool) -> list[Module]:
    layers = [
        layer for layer in submodules(model) if is_flagged(layer) and hasattr(vars(layer).get(FUNCTION), "keywords")
    ]
    return [layer for layer in layers if vars(layer)[FUNCTION].keywords.get("use_reentrant", True) is reentrant]


def set_reentrant(layers: list[Module], reentrant: bool) -> None:
    for layer in layers:
        setattr(layer, FUNCTION, functools.partial(getattr(layer, FUNCTION), use_reentrant=reentrant))


def chosen_mode(trainer: Trainer) -> bool | None:
    """Returns `use_reentrant`, if the trainer's arguments give it."""
    names = ("activation_checkpointing_kwargs", "gradient_checkpointing_kwargs")
    options: dict[str, bool] = next(filter(None, map(vars(trainer.args).get, names)), {})
    return options.get("use_reentrant")
