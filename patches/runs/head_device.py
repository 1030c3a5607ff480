"""Under a `device_map`, accelerate's hook on the model sends its outputs back to the device of its inputs.

TRL's fused head goes round that hook, so the log-probs stay on the head's GPU, and the loss mixes two devices.
"""

import functools
import types
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import ErrorPattern, Fault, Wrap
from vlfix._seams import errors, places
from vlfix._seams.context import context
from vlfix._seams.trainers.specs import DISTILLATION
from vlfix._seams.upstream import Module, Trainer
from vlfix.patches.runs._fused_forward import UTILS, for_a_copy, has_the_fused_forward

_IS_FIXED = "_vlfix_sends_log_probs_back"


def _send_back(model: Module) -> None:
    if not getattr(vars(model).get("_hf_hook"), "io_same_device", False):
        return
    from accelerate.utils import find_device, send_to_device

    setattr(model, _IS_FIXED, True)
    fused = model.forward

    @functools.wraps(type(model).forward)
    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        beneath = for_a_copy(fused, model, self)
        if not kwargs.get("fused_lm_head") or (device := find_device([args, kwargs])) is None:
            return beneath(*args, **kwargs)
        hook = getattr(self.get_output_embeddings(), "_hf_hook", None)
        with context.having(head_device=getattr(hook, "execution_device", None)):
            output = beneath(*args, **kwargs)
        acted(__name__, output.loss.device != device)
        return send_to_device(output, device)

    model.forward = types.MethodType(forward, model)


def send_the_log_probs_back(call: Call) -> object:
    result = call.run()
    _send_back(call.get("model"))
    return result


def beside_the_heads_loss(_: Call, loss: Any) -> object:
    """The experts' balancing loss is on the first router's device, and TRL adds it to a loss on the head's."""
    return loss.to(context.head_device) if context.head_device is not None and hasattr(loss, "to") else loss


def divide_beside_the_head(call: Call) -> object:
    """Distillation's count of tokens is on the trainer's device, and it multiplies a loss on the head's by that."""
    count, head = call.get("num_items_in_batch"), call.get("unwrapped_student").get_output_embeddings()
    if not hasattr(count, "device") or "_hf_hook" not in vars(head) or count.device == head.weight.device:
        return call.run()
    from accelerate.utils import send_to_device

    acted(__name__)
    call.set("num_items_in_batch", count.to(head.weight.device))
    return send_to_device(call.run(), count.device)


def catch_up(model: Module, _: Trainer | None) -> None:
    if _IS_FIXED not in vars(model) and has_the_fused_forward(model):
        _send_back(model)


FAULT = Fault(
    id="head-device",
    kind="crash",
    trigger='Training in one process on several GPUs, where TRL loads the model with device_map="auto".',
    setting="device_map",
    effect="The loss crashes on tensors of two devices, if the model's head is not on the first GPU.",
    remedy="The log-probs go back to the device of the inputs.",
    affects={"trl": ">=1.15"},
    requires=["dropped-inputs"],
    stock_runs=(),
    errors=[
        ErrorPattern("Expected all tensors to be on the same device", inside=errors.IN_THE_LOSS, needs_a_traceback=True)
    ],
    catch_up=catch_up,
    fixes=[
        Wrap("transformers.models.mixtral.modeling_mixtral:load_balancing_loss_func", after=beside_the_heads_loss),
        Wrap(
            f"{UTILS}:add_fused_lm_head",
            around=send_the_log_probs_back,
            place=places.FusedHead.DEVICE,
            needs=("model",),
        ),
        Wrap(
            f"{DISTILLATION.module}:{DISTILLATION.name}._compute_loss",
            around=divide_beside_the_head,
            place=places.Loss.HEAD_DEVICE,
            needs=("unwrapped_student", "num_items_in_batch"),
            feature="distillation on several devices",
        ),
    ],
)
