"""TRL asks every mixture-of-experts model for its load-balancing loss, and some VLMs work none out.

Their text model still records its router logits, and the loss is worked out from those, as TRL does for other models.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, cast

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault
from vlfix._engine.stack import is_loaded_within
from vlfix._seams import places
from vlfix._seams.models import beneath_peft, is_built_in, names_used, submodules
from vlfix._seams.trainers.binding import AtTrainer, InOverrides
from vlfix._seams.trainers.parts import bare_model
from vlfix._seams.trainers.specs import GRPO, OFFLINE, RLOO
from vlfix._seams.upstream import Module, Tensor
from vlfix.patches.runs.fused_head import difference


def _has_none(model: Module) -> bool:
    """Says whether the model computes no balancing loss."""
    # Another author's `forward` may get one by ways that cannot be seen from here.
    owner = next(cls for cls in type(model).__mro__ if "forward" in vars(cls))
    if not is_built_in(owner) or "aux_loss" in names_used(owner, "forward"):
        return False
    return not is_loaded_within("trl", ">=1.15") or bool(difference(model))  # TRL's fused head works it out


def _balancing_loss(model: Module, router_logits: Any, mask: Tensor) -> Tensor:
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    if router_logits is None:
        raise ValueError(
            f"vlfix: a {type(model).__name__} returns no router logits, so the load-balancing loss that "
            "router_aux_loss_coef asks for cannot be worked out. Set router_aux_loss_coef=0.0."
        )
    if not router_logits:  # a dense model of the same architecture, such as Llama Guard 4
        return mask.new_zeros(()).float()
    chosen = model.config.get_text_config().num_experts_per_tok
    return load_balancing_loss_func(tuple(router_logits), router_logits[0].shape[-1], chosen, mask)


@contextlib.contextmanager
def _working_it_out(model: Module, called: Module, take: Callable[[Any, Tensor], None]) -> Iterator[None]:
    """Hands `take` the output of each call to that wrapper of the model, and its balancing loss."""
    recorders = [
        part for part in submodules(model) if "router_logits" in (getattr(part, "_can_record_outputs", None) or ())
    ]
    text_model = next((part for part in reversed(recorders) if "layers" in part._modules), model)
    recorded = list[Any]()

    def ask(_: Module, args: object, kwargs: dict[str, object]) -> tuple[Any, dict[str, Any]]:
        return args, kwargs | {"output_router_logits": True}

    def compute_the_loss(_: Module, __: object, kwargs: dict[str, object], output: object) -> None:
        mask = cast(Tensor, kwargs.get("attention_mask"))
        take(output, _balancing_loss(model, recorded.pop() if recorded else None, mask))

    acted(__name__)
    with (
        text_model.register_forward_pre_hook(ask, with_kwargs=True),
        text_model.register_forward_hook(lambda *hooked: recorded.append(getattr(hooked[2], "router_logits", None))),
        called.register_forward_hook(compute_the_loss, with_kwargs=True, prepend=True),
    ):
        yield


def add_the_balancing_loss(call: Call) -> object:
    if not call.get("compute_aux_loss") or not _has_none(model := beneath_peft(bare_model(call.instance))):
        return call.run()
    import torch

    losses = list[Tensor]()
    call.set("compute_aux_loss", False)
    with _working_it_out(model, bare_model(call.instance), lambda _, loss: losses.append(loss)):
        result = call.run()
    return *result[:-1], torch.stack(losses).mean()


def add_it_to_the_output(call: Call) -> object:
    """SFT, DPO and KTO read it from the model's output. Before TRL 1.15, SFT also expects it in the model's loss."""
    trainer = call.instance
    if not getattr(trainer, "aux_loss_enabled", False) or not _has_none(model := beneath_peft(bare_model(trainer))):
        return call.run()
    if getattr(trainer.args, "loss_type", None) == "chunked_nll":  # which works it out
        return call.run()
    weight = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0)

    def add(output: Any, loss: Tensor) -> None:
        output.aux_loss = loss
        if output.loss is not None:
            output.loss = output.loss + weight * loss.to(output.loss)

    with _working_it_out(model, call.get("model"), add):
        return call.run()


FAULT = Fault(
    id="missing-aux-loss",
    kind="crash",
    trigger="Training Llama 4, MiniMax-M3-VL or another mixture of experts that has no load-balancing loss.",
    effect="The first step crashes, looking for a loss that the model does not return.",
    remedy="That loss is worked out from the text model's router logits.",
    affects={"trl": ">=1.7"},
    harms=lambda subject: (
        hasattr(subject.model.config.get_text_config(), "output_router_logits") and _has_none(subject.model)
    ),
    requires=["dropped-inputs", "fused-head"],
    trainers=(GRPO.name, RLOO.name, *OFFLINE),
    errors=["...OutputWithPast' object has no attribute 'aux_loss'"],
    fixes=[
        AtTrainer("offline loss", around=add_it_to_the_output, place=places.Loss.BALANCING_LOSS, needs=("model",)),
        AtTrainer(
            "scoring",
            around=add_the_balancing_loss,
            place=places.Scoring.BALANCING_LOSS,
            needs=("compute_aux_loss",),
        ),
        InOverrides(
            "scoring",
            around=add_the_balancing_loss,
            place=places.Scoring.BALANCING_LOSS,
            needs=("compute_aux_loss",),
        ),
    ],
)
