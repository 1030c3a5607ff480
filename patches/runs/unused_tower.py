"""DDP waits for a gradient from every trainable weight, and on text alone a VLM's tower gets none.

The first step then goes unreduced, and the second crashes. Here such a pass gives those weights a gradient of zero.
"""

from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap
from vlfix._seams.models import beneath_peft, class_of, is_built_in, is_model
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.redeeming import names_media
from vlfix._seams.trainers.specs import SEVERAL_RANKS
from vlfix._seams.upstream import Module, Tensor


def _has_only_text(inputs: dict[str, Any]) -> bool:
    def may_be_media(value: Any) -> bool:
        return isinstance(value, list | tuple | dict) or (getattr(value, "ndim", 0) > 1 and value.is_floating_point())

    named = [value for name, value in inputs.items() if "pixel_values" in name]
    return (
        "input_ids" in inputs and all(value is None for value in named) and not any(map(may_be_media, inputs.values()))
    )


def _outside_the_text_model(model: Module) -> list[Tensor]:
    embeddings = model.get_input_embeddings()
    decoder = [part for part in model.modules() if is_model(type(part)) and embeddings in part.modules()][-1]
    text = {
        id(weight) for part in filter(None, (decoder, model.get_output_embeddings())) for weight in part.parameters()
    }
    return [weight for weight in model.parameters() if weight.requires_grad and id(weight) not in text]


def reach_every_weight(call: Call) -> object:
    import torch

    ddp, model = call.instance, beneath_peft(call.instance.module)
    if not torch.is_grad_enabled() or ddp.find_unused_parameters or ddp.static_graph or len(call.args) > 1:
        return call.run()
    if not is_built_in(cls := class_of(model)) or not names_media(cls) or not _has_only_text(call.kwargs):
        return call.run()
    if not ddp.require_backward_grad_sync or not (unused := _outside_the_text_model(model)):
        return call.run()
    acted(__name__)
    zero = torch.stack([weight.flatten()[:0].sum().float() for weight in unused]).sum()
    with model.get_input_embeddings().register_forward_hook(lambda _, __, output: output + zero.to(output)):
        return call.run()


FAULT = Fault(
    id="unused-tower",
    kind="crash",
    trigger="Training a VLM on text alone under DDP, without freezing its vision tower.",
    effect="The second step crashes, since DDP is still waiting for the tower's gradients.",
    remedy="A pass without media gives the tower a gradient of zero.",
    affects={"trl": ">=0.20"},
    harms=Subject.sees_images,
    stock_runs=(),
    feature=SEVERAL_RANKS,
    errors=["Expected to have finished reduction in the prior iteration before starting a new one"],
    upstream=["https://github.com/huggingface/trl/issues/6617"],
    fixes=[Wrap("torch.nn.parallel.distributed:DistributedDataParallel._run_ddp_forward", around=reach_every_weight)],
)
