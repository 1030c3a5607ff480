"""Sees the calls that a loss makes to its model, whoever makes them and at whichever depth."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from vlfix._seams.models import is_model
from vlfix._seams.upstream import Module
from vlfix._verify.calls import ModelCall
from vlfix._verify.policy import Policy, wrappers_of

Listener = Callable[[ModelCall], Callable[[object], None] | None]
"""Gets a call before it runs, and may return a function that gets its output."""


def _entrances(policy: Policy) -> dict[Module, Module]:
    """Returns the modules that a trainer may call, each with the one on which its call is run again."""
    chain = wrappers_of(policy.wrapped)
    for wrapper in chain:
        # A hook beneath these would be traced, or would run in each replica's thread.
        if "_orig_mod" in wrapper._modules or isinstance(wrapper, torch.nn.DataParallel):
            return {wrapper: policy.wrapped if policy.is_sharded else policy.model}
    # DDP's own forward would start a reduction, and FSDP's and DeepSpeed's gather the weights.
    outer = chain if policy.is_sharded else [policy.model]
    return {module: module for module in (*outer, *policy.round_the_decoder)}


def _by_name(policy: Policy, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    owner = module if is_model(type(module)) else policy.model
    names = list(inspect.signature(type(owner).forward).parameters)[1:] if args else []
    return dict(zip(["input_ids"] if names[:1] == ["args"] else names, args, strict=False)) | kwargs


@contextlib.contextmanager
def watching_the_loss(policy: Policy, listener: Listener) -> Iterator[None]:
    """Shows the listener each outermost call that takes gradients. It does not see its own calls."""
    thread, entrances = threading.get_ident(), _entrances(policy)
    entered: list[tuple[Module, Callable[[object], None] | None]] = []
    is_listening = False

    @contextlib.contextmanager
    def listening() -> Iterator[None]:
        nonlocal is_listening
        is_listening = True
        try:
            yield
        finally:
            is_listening = False

    def enter(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if entered or is_listening or not torch.is_grad_enabled() or threading.get_ident() != thread:
            return
        if module not in entrances:  # a deep copy of the model has this hook too
            return
        is_a_replay = torch._C._current_graph_task_id() >= 0
        if not is_a_replay and (call := ModelCall.of(entrances[module], _by_name(policy, module, args, kwargs))):
            with listening():
                entered.append((module, listener(call)))

    def leave(module: Module, _: object, output: object) -> None:
        if not entered or is_listening or entered[0][0] is not module or threading.get_ident() != thread:
            return
        if (finish := entered.pop()[1]) and output is not None:
            with listening():
                finish(output)

    with contextlib.ExitStack() as stack:
        for module in entrances:
            # First in line: ms-swift's own hook turns the ids and the pixels into embeddings.
            stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True))
            stack.enter_context(module.register_forward_hook(leave, always_call=True))
        yield
