"""Brings the fixes to what was built before `apply()`, and binds again those that another library has displaced.

A fix sits on a class. Lateness matters only where an object has kept something from before: a method that accelerate,
TRL or the user stored on the instance, or a value that a fault's `catch_up` knows about.
"""

import contextlib
import gc
import sys
from collections.abc import Iterable
from types import FunctionType, MethodType
from typing import Any, cast

from vlfix._engine import selection
from vlfix._engine.call import Call
from vlfix._engine.classes import descendants
from vlfix._engine.records import Wrap, bookkeeping
from vlfix._engine.seam import Seam, seam_at
from vlfix._seams import places
from vlfix._seams.models import is_built_in, submodules
from vlfix._seams.run import at_event, end_the_run
from vlfix._seams.trainers.state import state_of
from vlfix._seams.training import TRAINER
from vlfix._seams.upstream import Module, Trainer

_STORED_FORWARDS = ("_original_forward", "_old_forward")  # accelerate's, for mixed precision and for a `device_map`


def _through(seam: Seam, value: Any, seen: set[int]) -> Any:
    """Returns the value with the seam's wrapper wherever it held the function that the seam wraps."""
    if value is seam.original:
        return seam.wrapper
    if value is seam.wrapper or id(value) in seen:
        return value
    if isinstance(value, MethodType):
        function = _through(seam, value.__func__, seen)
        return value if function is value.__func__ else MethodType(function, value.__self__)
    seen.add(id(value))
    for cell in (value.__closure__ or ()) if isinstance(value, FunctionType) else ():
        with contextlib.suppress(ValueError):  # an empty cell
            cell.cell_contents = _through(seam, cell.cell_contents, seen)
    # accelerate's wrapper for mixed precision calls the first, and `unwrap_model` follows the second.
    if isinstance(value, FunctionType) or type(value).__name__ == "ConvertOutputsToFp32":
        for name in vars(value).keys() & {"model_forward", "__wrapped__"}:
            setattr(value, name, _through(seam, vars(value)[name], seen))
    return value


def _relink(instance: object) -> None:
    """Leads each method that is stored on the instance through the fixes on its class."""
    for attribute, value in [pair for pair in vars(instance).items() if callable(pair[1])]:
        name = "forward" if attribute in _STORED_FORWARDS else attribute
        owner = next((cls for cls in type(instance).__mro__ if name in vars(cls)), None)
        if owner and (seam := seam_at(owner, name)):
            setattr(instance, attribute, _through(seam, value, set()))


def _catch_up(roots: Iterable[Module], trainer: Trainer | None) -> None:
    modules = {id(module): module for root in roots for module in submodules(root)}.values()
    for instance in [*modules, *[trainer] * (trainer is not None)]:
        _relink(instance)
    for fault in selection.patched_faults():
        for module in modules if fault.catch_up else ():
            fault.catch_up(module, trainer)  # type: ignore[misc]


def _may_have_been_built(cls: type) -> bool:
    """Says whether the heap should be searched for models of this class."""
    # Importing a trainer defines a few models, Bloom among them. Those alone are not worth a search of the heap.
    package = cls.__module__.partition(".")[0]
    return ".bloom." not in cls.__module__ if is_built_in(cls) else package not in ("transformers", "peft")


def catch_up_with_existing_models() -> None:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    classes = set(filter(_may_have_been_built, descendants(base))) if base else set()
    if classes and selection.patched_faults():
        # A model whose constructor has failed may still be alive, in a traceback.
        _catch_up([each for each in gc.get_objects() if type(each) in classes and "_modules" in vars(each)], None)


def _catch_up_with(trainer: Trainer) -> None:
    """Catches up with the trainer's models, also those that `gc.freeze()` has hidden, as vLLM does."""
    import torch

    selection.rebind_displaced()
    parts = list(vars(trainer).values())
    parts += [inner for part in parts if type(part) is dict for inner in part.values()]  # such as the teachers
    _catch_up([cast(Module, part) for part in parts if isinstance(part, torch.nn.Module)], trainer)


def _train(call: Call) -> object:
    """Catches up before accelerate wraps the model."""
    state = state_of(call.instance)
    _catch_up_with(call.instance)
    state.is_in_train, state.resumed_from = True, call.get("resume_from_checkpoint")
    try:
        return call.run()
    finally:
        state.is_in_train, state.resumed_from = False, None
        end_the_run(call.instance)


def _begin(trainer: Trainer) -> None:
    end_the_run(trainer)  # one that an exception cut short
    if not state_of(trainer).is_in_train:
        _catch_up_with(trainer)


RECORD = bookkeeping(
    "the catch-up at train()",
    Wrap(f"{TRAINER}.train", around=_train, place=places.Run.CATCH_UP),
    at_event("on_train_begin", _begin, places.Run.CATCH_UP),
    at_event("on_train_end", end_the_run, places.Run.CATCH_UP),
)
