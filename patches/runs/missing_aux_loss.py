"""TRL asks every mixture-of-experts model for its load-balancing loss, and some VLMs work none out."""

from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.messages import warn
from vlfix._engine.records import Fault
from vlfix._engine.stack import is_loaded_within
from vlfix._seams.models import Module, beneath_peft, is_built_in, names_used
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.adapters import GRPO, RLOO, AtTrainer, bare_model
from vlfix.patches.runs.fused_head import difference


def _has_none(model: Module) -> bool:
    """Another author's `forward` may get one by ways that cannot be seen from here."""
    owner = next(cls for cls in type(model).__mro__ if "forward" in vars(cls))
    return is_built_in(owner) and "aux_loss" not in names_used(owner, "forward")


def ask_for_none(call: Call, result: Any) -> Any:
    trainer = call.instance
    if not getattr(trainer, "aux_loss_enabled", False):
        return result
    model = beneath_peft(bare_model(trainer))
    is_left_to_trl = is_loaded_within("trl", ">=1.15") and not difference(model)
    if _has_none(model) and not is_left_to_trl:
        trainer.aux_loss_enabled = False
        warn(
            f"a {type(model).__name__} returns no load-balancing loss, so none is added. "
            "Set router_aux_loss_coef=0.0 to say that this is what you want."
        )
    return result


def _is_asked_for_one(subject: Subject) -> bool:
    model = subject.model
    is_left_to_trl = is_loaded_within("trl", ">=1.15") and not difference(model)
    return hasattr(model.config.get_text_config(), "output_router_logits") and _has_none(model) and not is_left_to_trl


FAULT = Fault(
    id="missing-aux-loss",
    kind="crash",
    trigger="Training Llama 4, MiniMax-M3-VL or another mixture of experts that has no load-balancing loss.",
    effect="The first step crashes, looking for a loss that the model does not return.",
    remedy="The run goes on without that term, and says so.",
    affects={"trl": ">=1.7"},
    harms=_is_asked_for_one,
    requires=["dropped-inputs", "fused-head"],
    trainers=(GRPO.name, RLOO.name),
    errors=["...OutputWithPast' object has no attribute 'aux_loss'"],
    fixes=[AtTrainer("constructor", after=ask_for_none, order=5)],
)
