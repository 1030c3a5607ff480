"""Probes of whether the user's settings hold through a rollout."""

import contextlib
from collections.abc import Iterator
from typing import Any

import transformers

from ._case import Case, Model, case
from ._families import FIRST_WORD, IMAGE, OPEN
from ._training import Watched


def _checkpointing_of(model: Model) -> list[Any]:
    layers = [vars(module) for module in model.modules() if "_gradient_checkpointing_func" in vars(module)]
    return [(layer["gradient_checkpointing"], layer["_gradient_checkpointing_func"]) for layer in layers]


class _Interruption(Exception):
    pass


def _layers_changed(ending: str) -> int:
    """Checkpointing is set by hand, as the user may: only the last layer, and not reentrant."""
    trainer = Watched("llava", gradient_checkpointing=True, gradient_checkpointing_kwargs={"use_reentrant": False})
    before: list[Any] = []

    class AtTheStart(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            trainer.model.model.language_model.layers[0].gradient_checkpointing = False
            before.extend(_checkpointing_of(trainer.model))

    def interrupt(*_: Any) -> None:
        raise _Interruption

    trainer.add_callback(AtTheStart())
    if ending == "exception":
        trainer.model.lm_head.register_forward_hook(interrupt)
    with contextlib.suppress(_Interruption):
        trainer.run()
    pairs = zip(before, _checkpointing_of(trainer.model), strict=True)
    return sum(old[0] != new[0] or old[1].keywords != getattr(new[1], "keywords", None) for old, new in pairs)


def checkpointing() -> Iterator[Case]:
    yield case(_layers_changed, "step")
    yield case(_layers_changed, "exception")


def _favoured(family: str, marker: str) -> float:
    own = {"suppress_tokens": [FIRST_WORD + 95]}
    trainer = Watched(family, max_completion_length=2, generation_kwargs=own)
    trainer.favourite = {"placeholder": IMAGE, "opening": OPEN}[marker]
    return trainer.run().loss_error()


def favoured_markers() -> Iterator[Case]:
    yield case(_favoured, "qwen2_5_vl", "placeholder")
    yield case(_favoured, "qwen2_5_vl", "opening")


def _rollouts_changed(family: str) -> int:
    """With one seed, the same rollouts must come from a checkpoint with no defaults of its own."""
    options: dict[str, Any] = {
        "scripted": False,
        "generation_kwargs": {"suppress_tokens": list(range(IMAGE, FIRST_WORD))},
    }
    right, trainer = Watched(family, **options).run(), Watched(family, **options)
    defaults = {"do_sample": True, "temperature": 1e-6, "top_p": 0.001, "top_k": 1, "repetition_penalty": 1.05}
    vars(trainer.model.generation_config).update(defaults, transformers_version="4.50.0", _from_model_config=False)
    return len(trainer.run().rollout_logps.keys() ^ right.rollout_logps.keys())


def near_greedy_checkpoint() -> Iterator[Case]:
    yield case(_rollouts_changed, "llava")
