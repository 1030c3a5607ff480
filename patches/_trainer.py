"""The places in GRPOTrainer that several fixes share."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

from vlfix._fault import Wrap

TRAINER = "trl.trainer.grpo_trainer:GRPOTrainer"
ROLLOUT = f"{TRAINER}._generate_and_score_completions"
SCORING = "_get_per_token_logps_and_entropies"
SCORING_IN_FULL = "_full_logits_logps"  # where TRL 1.14 spells out the scoring method's parameters
_ABSENT = object()


def at_scoring(*needs: str, **fix: Any) -> Wrap:
    return Wrap(f"{TRAINER}.{SCORING}", needs=("input_ids", *needs), signature_of=SCORING_IN_FULL, **fix)


def bare_model(trainer: Any) -> Any:
    model = trainer.model
    while not hasattr(model, "config"):  # DDP and FSDP wrappers
        model = model.module
    return model


def config_of(trainer: Any) -> Any:
    return bare_model(trainer).config


def opening_rows(trainer: Any) -> Iterator[dict[str, Any]]:
    """Read before the first step, so that a bad row does not stop a long run. A stream is left unread."""
    dataset = trainer.train_dataset
    return (dataset[index] for index in range(min(len(dataset), 256) if hasattr(dataset, "__len__") else 0))


def sees_images(trainer: Any) -> bool:
    return hasattr(trainer.processing_class, "image_processor")


def uses_fsdp(model: Any) -> bool:
    classes = {type(module) for module in model.modules()}
    return any(base.__name__ in ("FullyShardedDataParallel", "FSDPModule") for cls in classes for base in cls.__mro__)


def images_of(row: dict[str, Any]) -> list[Any]:
    if "images" in row:
        return list(row["images"] or ())
    return [] if row.get("image") is None else [row["image"]]


def in_parts(prompt: Any, images: int = 0) -> Any:
    """A copy of a conversation whose turns are lists of parts, with the images opening the first user turn."""
    if isinstance(prompt, str):
        return prompt
    turns = []
    for turn in prompt:
        if isinstance(turn.get("content"), str):
            shown, images = (images, 0) if turn["role"] == "user" else (0, images)
            turn = turn | {"content": [*[{"type": "image"}] * shown, {"type": "text", "text": turn["content"]}]}
        turns.append(turn)
    return turns


@contextlib.contextmanager
def overridden(owner: Any, **values: Any) -> Iterator[None]:
    """Set instance attributes for a while."""
    before = {name: vars(owner).get(name, _ABSENT) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                vars(owner).pop(name, None)
            else:
                vars(owner)[name] = value


@functools.cache
def _intercepting(cls: type) -> type:
    def __call__(self: Any, *args: Any, **options: Any) -> Any:
        return self._vlfix_call(*args, **options)

    return type(cls.__name__, (cls,), {"__call__": __call__, "__module__": cls.__module__, "_vlfix_intercepts": True})


def processor_through(trainer: Any, edit: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """For a while, the trainer's processor calls become `edit(processor, *args, **options)`.

    The trainer gets a stand-in, so a reward function that holds the same processor is left alone.
    """
    processor = trainer.processing_class
    twin = copy.copy(processor)
    if not hasattr(twin, "_vlfix_intercepts"):
        twin.__class__ = _intercepting(processor.__class__)
    twin._vlfix_call = functools.partial(edit, processor)
    return overridden(trainer, processing_class=twin)
