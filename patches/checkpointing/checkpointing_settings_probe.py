"""The probe of checkpointing-settings."""

import contextlib
from collections.abc import Iterator
from typing import Any

import transformers

from vlfix._lab.case import Case, case
from vlfix._lab.steps.written import WrittenStep
from vlfix._seams.upstream import Module


def _checkpointing_of(model: Module) -> list[Any]:
    layers = [vars(module) for module in model.modules() if "_gradient_checkpointing_func" in vars(module)]
    return [(layer["gradient_checkpointing"], layer["_gradient_checkpointing_func"]) for layer in layers]


class _Interruption(Exception):
    pass


def _layers_changed(ending: str) -> int:
    """Counts the layers whose checkpointing has changed, after it was set by hand on the last one, not reentrant."""
    step = WrittenStep("llava", gradient_checkpointing=True, gradient_checkpointing_kwargs={"use_reentrant": False})
    trainer, before = step.trainer, list[Any]()

    class AtTheStart(transformers.TrainerCallback):
        def on_train_begin(self, *_: object, **__: object) -> None:
            trainer.model.model.language_model.layers[0].gradient_checkpointing = False
            before.extend(_checkpointing_of(trainer.model))

    def interrupt(*_: object) -> None:
        raise _Interruption

    trainer.add_callback(AtTheStart())
    if ending == "exception":
        trainer.model.lm_head.register_forward_hook(interrupt)
    with contextlib.suppress(_Interruption):
        step.run()
    pairs = zip(before, _checkpointing_of(trainer.model), strict=True)
    return sum(old[0] != new[0] or old[1].keywords != getattr(new[1], "keywords", None) for old, new in pairs)


def cases() -> Iterator[Case]:
    yield case(_layers_changed, "step")
    yield case(_layers_changed, "exception")
