"""TRL switches checkpointing off round a rollout, and switches it on again with default settings.

On 4.x that makes it reentrant, on 5.x it loses `every_n_layers` and `offload`, and after an exception it stays off.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap
from vlfix._seams.checkpointing import FLAG, FUNCTION
from vlfix._seams.models import submodules


def _mode(layer: dict[str, Any]) -> tuple[bool, object]:
    return bool(layer.get(FLAG)), getattr(layer.get(FUNCTION), "keywords", layer.get(FUNCTION))


@contextlib.contextmanager
def settings_kept(call: Call) -> Iterator[Any]:
    layers = [module.__dict__ for module in submodules(call.get("model")) if FLAG in vars(module)]
    before = [{name: layer[name] for name in (FLAG, FUNCTION) if name in layer} for layer in layers]
    try:
        manager = call.run()
        inside = manager.__enter__()
        try:
            yield inside
        finally:
            # As if all went well: TRL's clean-up, which also puts ZeRO-3's hooks back, has no `finally`.
            manager.__exit__(None, None, None)
    finally:
        has_changed = any(_mode(layer) != _mode(kept) for layer, kept in zip(layers, before, strict=True))
        acted(__name__, has_changed, earns_credit=False)  # most models give the same numbers in either mode
        for layer, settings in zip(layers, before, strict=True):
            layer.pop(FUNCTION, None)
            layer.update(settings)


FAULT = Fault(
    id="checkpointing-settings",
    kind="wrong",
    trigger="Passing gradient_checkpointing_kwargs, or setting checkpointing up by hand.",
    setting="gradient_checkpointing_kwargs",
    effect="After the first rollout, checkpointing runs with default settings, and after an exception not at all.",
    remedy="Each layer's checkpointing settings are put back as they were.",
    affects={"trl": ">=0.22"},
    fixes=[
        Wrap("trl.models.utils:unwrap_model_for_generation", around=settings_kept, needs=("model",)),
        Wrap(
            "trl.models.utils:disable_gradient_checkpointing",
            around=settings_kept,
            needs=("model",),
            only_on={"trl": ">=0.26"},
        ),
    ],
)
