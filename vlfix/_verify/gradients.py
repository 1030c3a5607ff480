"""Compares gradients with and without checkpointing, and finds the weights that get none."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from vlfix._seams.checkpointing import FLAG, FUNCTION, is_flagged
from vlfix._seams.hooks import overridden
from vlfix._seams.models import submodules
from vlfix._seams.upstream import Device, Module, Tensor

_SAMPLED_VALUES = 4096


def _checkpointers(model: Module) -> Iterator[tuple[Module, str]]:
    for module in dict.fromkeys(submodules(model)):
        if "checkpoint_fn" in vars(module):
            yield module, "checkpoint_fn"
        elif FUNCTION in vars(module) and is_flagged(module):
            yield module, FUNCTION


def is_checkpointed(model: Module) -> bool:
    return any(_checkpointers(model))


@contextlib.contextmanager
def without_checkpointing(model: Module, device: Device) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module, name in list(_checkpointers(model)):
            stack.enter_context(overridden(module, **{name: lambda layer, /, *args, **kwargs: layer(*args, **kwargs)}))
        for module in filter(is_flagged, submodules(model)):
            stack.enter_context(overridden(module, **{FLAG: False}))
        if device.type != "cpu":  # the activations that checkpointing would have saved may not fit
            stack.enter_context(activations_on_the_host(model))
        yield


def activations_on_the_host(model: Module) -> Any:
    """Keeps the tensors that autograd saves on the CPU."""
    # A tensor in a weight's shape stays where it is: it is that weight, or its transpose or its cast.
    shapes = {tuple(sorted(weight.shape)) for weight in model.parameters()}

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        tensor = tensor.detach()
        if tuple(sorted(tensor.shape)) in shapes or tensor.layout != torch.strided or not tensor.numel():
            return lambda: tensor
        # `.to()` would make a view dense, and CUDA's sdpa refuses a mask that has lost its aligned strides.
        device, shape, strides = tensor.device, tensor.shape, tensor.stride()
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        kept = tensor.as_strided((span,), (1,)).to("cpu", copy=True)
        return lambda: kept.to(device).as_strided(shape, strides)

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda restore: restore())


def sampled_gradients(model: Module, score: Callable[[], Tensor]) -> dict[str, Tensor]:
    """Returns evenly spaced values of each gradient. A whole gradient is freed as soon as it is known."""
    samples: dict[str, Tensor] = {}
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    earlier = {name: weight.grad for name, weight in weights.items()}

    def take(name: str, weight: Tensor) -> None:
        if weight.grad is not None:
            values = weight.grad.flatten()[:: weight.numel() // _SAMPLED_VALUES | 1]
            samples[name] = samples.get(name, 0) + values.to("cpu", torch.float32, copy=True)
            weight.grad = None

    try:
        with contextlib.ExitStack() as stack, torch.enable_grad():
            for name, weight in weights.items():
                weight.grad = None
                # An optimizer such as LOMO or layerwise GaLore steps in these hooks.
                for hooks in filter(None, (weight._backward_hooks, weight._post_accumulate_grad_hooks)):
                    stack.callback(hooks.update, dict(hooks))
                    hooks.clear()
                stack.enter_context(weight.register_post_accumulate_grad_hook(functools.partial(take, name)))
            if (logps := score()).requires_grad:
                # A step leaves autocast before its backward pass. Inside, a reentrant replay would be handed the
                # weights that were cast without gradients.
                torch.clear_autocast_cache()
                with torch.autocast(logps.device.type, enabled=False):
                    logps.sum().backward()
    finally:
        for name, weight in weights.items():
            weight.grad = earlier[name]
    return samples


def distance(found: dict[str, Tensor], right: dict[str, Tensor]) -> float:
    zero = torch.zeros((), device="cpu")
    error = sum(float((found.get(name, zero) - right.get(name, zero)).square().sum()) for name in {*found, *right})
    return float((error / max(sum(float(values.square().sum()) for values in right.values()), 1e-30)) ** 0.5)


def by_owner(model: Module, without: set[str]) -> dict[Module, list[str]]:
    """Returns the names of the other trainable weights, by the module that holds them."""
    owners: dict[Module, list[str]] = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad and name not in without:
            owners.setdefault(model.get_submodule(name.rpartition(".")[0]), []).append(name)
    return owners


def affecting_the_logps(
    model: Module, owners: dict[Module, list[str]], score: Callable[[], Tensor]
) -> dict[Module, list[str]]:
    """Returns the owners that run, if the log-probs depend on any of them.

    A tower's unused last layer is no fault. Nor is a part that only picks indices, or feeds one that does: neither
    has a gradient to lose.
    """
    reached: list[Module] = []
    pickers: set[Module] = set()
    picks: dict[Module, list[Tensor]] = {}

    def note_a_picker(module: Module, _: object, output: object) -> None:
        tensors = list(filter(torch.is_tensor, tree_leaves(output)))
        if tensors and not any(value.is_floating_point() or value.is_complex() for value in tensors):
            pickers.update(submodules(module))
            if torch.is_tensor(output):
                picks.setdefault(module, []).append(output.clone())

    def pick_as_before(module: Module, _: object, output: Any) -> object:
        earlier = picks[module].pop(0) if picks[module] and torch.is_tensor(output) else None
        return earlier if earlier is not None and earlier.shape == output.shape else None

    def disturb(module: Module, _: object, output: object) -> object:
        if (
            module in pickers
            or not torch.is_tensor(output)
            or len(owners[module]) < len(list(module.parameters(recurse=False)))
        ):
            return None
        reached.append(module)
        return output + torch.arange(output.shape[-1], device=output.device).cos().to(output.dtype)

    with contextlib.ExitStack() as stack, torch.no_grad():
        with contextlib.ExitStack() as watching:
            for module in submodules(model):
                watching.enter_context(module.register_forward_hook(note_a_picker))
            plain = score()
        noise = float((score() - plain).abs().max())  # some GPU kernels do not repeat their bits
        for module in picks:
            stack.enter_context(module.register_forward_hook(pick_as_before))
        for module in owners:
            stack.enter_context(module.register_forward_hook(disturb))
        matters = not torch.allclose(score(), plain, rtol=0, atol=1e-4 + 4 * noise)
    return {module: owners[module] for module in reached} if matters else {}


def cut_off(model: Module, with_gradient: set[str], score: Callable[[], Tensor]) -> list[str]:
    """Returns the trainable weights with no gradient, if the log-probs depend on them."""
    owners = by_owner(model, without=with_gradient)
    return [name for names in affecting_the_logps(model, owners, score).values() for name in names] if owners else []


def named(weights: Sequence[str]) -> str:
    more = f" and {len(weights) - 4} more" if len(weights) > 4 else ""
    return f"No gradient reaches {', '.join(weights[:4])}{more}." if weights else ""
