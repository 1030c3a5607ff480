"""The start and the end of any trainer's run.

They hang on the events that every training loop sends to its callbacks. `Trainer.train` would not do: Unsloth and
others keep that function from before `apply()`.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.records import Wrap
from vlfix._seams import places
from vlfix._seams.trainers.state import state_of
from vlfix._seams.upstream import Trainer

_HANDLER = "transformers.trainer_callback:CallbackHandler"


def at_event(event: str, function: Callable[[Trainer], None], place: places.Run) -> Wrap:
    """Returns the fix that calls `function` before the callbacks get this event."""

    @functools.wraps(function)
    def check(call: Call) -> None:
        # A handler does not know its trainer, and that may have been built before `apply()`. It is the caller.
        frame, base = inspect.currentframe(), getattr(sys.modules.get("transformers.trainer"), "Trainer", ())
        while frame := frame and frame.f_back:
            caller: Any = frame.f_locals.get("self")
            if issubclass(type(caller), base) and vars(caller).get("callback_handler") is call.instance:
                return function(caller)

    return Wrap(f"{_HANDLER}.{event}", check=check, place=place)


def until_the_end(trainer: Trainer) -> contextlib.ExitStack:
    """Returns the stack that is closed when this run ends."""
    return state_of(trainer).to_undo


def end_the_run(trainer: Trainer) -> None:
    until_the_end(trainer).close()
