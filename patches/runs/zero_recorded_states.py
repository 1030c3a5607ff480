"""ZeRO-3 swaps each layer's output for a detached one, after transformers has recorded it as a hidden state.

A reentrant checkpoint joins only the swapped tensor to the graph, so a tower whose features are its hidden states
learns nothing. In a checkpoint's first pass, which takes no gradients, each layer now keeps its own output.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap
from vlfix._seams.trainers.specs import SEVERAL_RANKS
from vlfix._seams.upstream import Tensor


def _is_in_a_first_pass() -> bool:
    """`no_grad` turns off one kind of autograd. A reentrant checkpoint's `Function.forward` turns off both."""
    import torch

    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def keep_the_tensor(call: Call) -> None:
    if not _is_in_a_first_pass():
        return
    swap = call.get("function")

    def only_counted(tensor: Tensor) -> Tensor:
        swap(tensor)  # ZeRO-3 counts these calls
        return tensor

    if "PreBackward" in getattr(getattr(swap, "__self__", None), "__name__", ""):
        acted(__name__, earns_credit=False)  # most towers' features are not among these tensors
        call.set("function", only_counted)


FAULT = Fault(
    id="zero-recorded-states",
    kind="wrong",
    trigger="Training the tower of LLaVA-OneVision under ZeRO-3, with reentrant checkpointing.",
    setting="ZeRO-3",
    effect="A tower whose features are its hidden states gets no gradient.",
    remedy="The hidden states stay in the graph.",
    affects={"transformers": ">=4.54", "deepspeed": ">=0.9"},
    stock_runs=[{"transformers": ">=4.57,<5"}],
    requires=["checkpointing-settings", "rollout-checkpointing"],
    feature=SEVERAL_RANKS,
    fixes=[
        Wrap(
            "deepspeed.runtime.zero.parameter_offload:apply_to_tensors_only",
            prepare=keep_the_tensor,
            needs=("function",),
        )
    ],
)
