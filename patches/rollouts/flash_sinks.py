"""transformers 5.6.0 casts the attention sinks for every flash kernel, also in the many models that have none."""

import functools
from collections.abc import Callable
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import ErrorPattern, Fault, Wrap


class _NoSinks:
    """Its cast is the None that the kernel should get."""

    def to(self, _: object) -> None:
        return None


@functools.cache
def _surviving_the_cast(attend: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(attend)
    def with_a_stand_in(*args: Any, s_aux: object = None, **kwargs: Any) -> Any:
        acted(__name__, s_aux is None)
        return attend(*args, s_aux=_NoSinks() if s_aux is None else s_aux, **kwargs)

    return with_a_stand_in


def wrap_the_flash_function(_: Call, attend: Any) -> object:
    """The layers take it from a table, which would keep the original if its module's name were patched."""
    is_flash = getattr(attend, "__module__", "") == "transformers.integrations.flash_attention"
    return _surviving_the_cast(attend) if is_flash else attend


FAULT = Fault(
    id="flash-sinks",
    kind="crash",
    trigger="Using flash attention with a model that has no attention sinks.",
    setting="flash attention",
    effect="Every forward pass with flash attention crashes.",
    remedy="The kernel is called without sinks.",
    affects={"transformers": "==5.6.0"},
    stock_runs=(),
    errors=[
        ErrorPattern(
            "'NoneType' object has no attribute 'to'",
            inside=["flash_attention.py:flash_attention_forward"],
            needs_a_traceback=True,
        )
    ],
    fixes=[Wrap("transformers.utils.generic:GeneralInterface.__getitem__", after=wrap_the_flash_function)],
)
