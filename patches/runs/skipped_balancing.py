"""TRL takes a model for a mixture of experts if its text config has `output_router_logits`.

On some releases Qwen3-VL-MoE's lacks that, though the model works its balancing loss out when a call asks for it.
"""

import contextlib
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap
from vlfix._seams import places
from vlfix._seams.context import context
from vlfix._seams.hooks import overridden
from vlfix._seams.models import class_of, is_built_in, names_used
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.parts import uses_liger
from vlfix._seams.trainers.specs import GRPO, OFFLINE, RLOO, SFT, find_spec
from vlfix._seams.upstream import Trainer


def _is_taken_for_dense(subject: Subject) -> bool:
    cls, config = class_of(subject.model), subject.model.config.get_text_config()
    if hasattr(config, "output_router_logits") or not hasattr(config, "router_aux_loss_coef"):
        return False
    return is_built_in(cls) and {"aux_loss", "output_router_logits"} <= names_used(cls, "forward")


def _weight_of(trainer: Trainer) -> float | None:
    return vars(trainer).get("router_aux_loss_coef", getattr(trainer.args, "router_aux_loss_coef", None))


def mark_as_a_mixture(_: Call, model: Any) -> object:
    """The mark is taken off again, or it would be saved with the model."""
    if (marks := context.mixture_marks) and hasattr(model, "config") and _is_taken_for_dense(Subject(model)):
        acted(__name__, earns_credit=False)
        marks.enter_context(overridden(model.config.get_text_config(), output_router_logits=False))
    return model


def get_past_the_check(call: Call) -> object:
    """From 1.14, TRL refuses a weight that is set by hand for a model that it takes for dense."""
    if not getattr(call.get("args"), "router_aux_loss_coef", None):
        return call.run()
    with contextlib.ExitStack() as marks, context.having(mixture_marks=marks):
        mark_as_a_mixture(call, call.get("model"))
        return call.run()


def ask_for_the_balancing_loss(call: Call, result: None) -> None:
    trainer, weight = call.instance, _weight_of(call.instance)
    # Liger's losses have no router logits, whatever the model.
    if (
        not weight
        or vars(trainer).get("aux_loss_enabled", True)
        or uses_liger(trainer)
        or trainer.args.use_liger_kernel
    ):
        return
    if _is_taken_for_dense(subject := Subject.of(trainer)):
        acted(__name__)
        trainer.aux_loss_enabled = True
        if find_spec(trainer) is SFT and "router_aux_loss_coef" not in vars(trainer):  # the model adds it
            subject.model.config.get_text_config().router_aux_loss_coef = weight


FAULT = Fault(
    id="skipped-balancing",
    kind="wrong",
    trigger="Training Qwen3-VL-MoE with a router_aux_loss_coef above 0, which is the default.",
    effect="The experts' balancing loss is left out.",
    remedy="The trainer asks the model for that loss.",
    affects={"trl": ">=1.7"},
    harms=_is_taken_for_dense,
    evidence=lambda trainer, _: _weight_of(trainer) and not getattr(trainer, "aux_loss_enabled", False),
    trainers=(GRPO.name, RLOO.name, *OFFLINE),
    errors=["is not a Mixture-of-Experts model that returns its router logits"],
    fixes=[
        AtTrainer(
            "constructor", around=get_past_the_check, place=places.Constructor.BALANCING_LOSS, only_on={"trl": ">=1.14"}
        ),
        Wrap("trl.trainer.utils:create_model_from_path", after=mark_as_a_mixture, only_on={"trl": ">=1.14"}),
        AtTrainer(
            "constructor",
            after=ask_for_the_balancing_loss,
            place=places.Constructor.BALANCING_LOSS,
            reads=("aux_loss_enabled",),
        ),
    ],
)
