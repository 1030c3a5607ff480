"""Measures what a model does between its backbone's hidden states and its logits, without touching a weight."""

from dataclasses import dataclass
from typing import Any

from vlfix._engine.wrappers import stock_function
from vlfix._seams.models import is_model, submodules
from vlfix._seams.upstream import Module, Tensor

_NEAR_ZERO, _HUGE = 2.0**-30, 2.0**40


@dataclass(frozen=True)
class Head:
    """`logits = cap * tanh(scale * lm_head(hidden) / cap)`, of which the first `width` are kept."""

    scale: float = 1.0
    cap: float | None = None
    width: int | None = None
    is_of_this_form: bool = True

    def applied_to(self, logits: Tensor) -> Tensor:
        return logits * self.scale if self.cap is None else self.cap * (logits * self.scale / self.cap).tanh()

    def agrees_with(self, other: "Head") -> bool:
        import torch

        logits = torch.logspace(-2, 4, 7, dtype=torch.float64, device="cpu")
        return bool(self.applied_to(logits).allclose(other.applied_to(logits), rtol=1e-5))


class _BackboneOutput:
    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: Any) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, _: str) -> None:
        return None


def _shell(module: Module, head: Module, hidden: Tensor, bias: float) -> Module:
    """Returns a copy whose backbone returns `hidden`, and whose head only adds `bias`."""
    # It shares nothing that it changes.
    import torch

    shell = object.__new__(type(module))
    no_hooks = {name: type(value)() for name, value in vars(module).items() if "hooks" in name}
    vars(shell).update(vars(module) | no_hooks | {"_compiled_call_impl": None})
    if module is head:
        shell._parameters = {"weight": torch.empty(0, dtype=hidden.dtype, device="cpu"), "bias": None}
        shell.forward = lambda states: states + bias
    elif any(part is head for part in submodules(module)):
        shell._modules = {name: part and _shell(part, head, hidden, bias) for name, part in module._modules.items()}
        shell.forward = stock_function(type(module).forward).__get__(shell)
    elif is_model(type(module)):
        shell.forward = lambda *_, **__: _BackboneOutput(hidden)
    return shell


def measure_head(model: Module) -> Head | None:
    """Runs the model's own `forward` round a stand-in for its backbone. Returns None where that cannot be done."""
    import torch

    head = model.get_output_embeddings()
    width = getattr(head, "out_features", 0)
    bias = float(getattr(head, "bias", None) is not None)

    def logits(values: Tensor, bias: float = 0) -> Tensor:
        hidden = values.repeat(width // len(values) + 1)[None, None, :width]
        ids = torch.zeros(1, 1, dtype=torch.long, device="cpu")
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return _shell(model, head, hidden, bias)(input_ids=ids).logits[0, 0].double()

    values = torch.tensor([_NEAR_ZERO, _HUGE, 0.5, -3.0, 40.0], dtype=torch.float64, device="cpu")
    try:
        found, with_bias = logits(values), logits(values, bias)[: len(values)]
    except Exception:  # the call is ours, and says nothing about the trainer's own
        return None
    scale, top = float(found[0]) / _NEAR_ZERO, float(found[1])
    scale, cap = float(f"{scale:.12g}"), top if top < scale * _HUGE / 2 else None
    is_of_this_form = with_bias.allclose(Head(scale, cap).applied_to(values + bias), rtol=1e-4)
    return Head(scale, cap, len(found) if len(found) < width else None, bool(is_of_this_form))
