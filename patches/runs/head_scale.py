"""Distillation and Liger's loss multiply the hidden states by the head's weight themselves.

They miss a scale or a cap that the model puts on its logits, or apply one that it ignores. Here each model's head is
measured, and the loss is given what was found.
"""

from dataclasses import dataclass, field

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.messages import warn
from vlfix._engine.records import Fault, Wrap
from vlfix._seams.context import context
from vlfix._seams.models import beneath_peft
from vlfix._seams.subject import Subject
from vlfix._seams.towers import kinds_taken
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.parts import bare_model
from vlfix._seams.trainers.specs import DISTILLATION, GRPO, LIGER
from vlfix._seams.trainers.state import once_per_trainer
from vlfix._seams.upstream import Module, Tensor, Trainer
from vlfix.patches.runs._heads import Head, measure_head

ID = "head-scale"


@dataclass
class Heads:
    is_ligers_loss: bool
    by_role: dict[str, tuple[Module, Head]] = field(default_factory=dict)
    """The latest model whose hidden states the loss took, as "student" and as "teacher"."""


def _refuse(model: Module, what: str, remedy: str) -> None:
    complaint = f"the head of a {type(model).__name__} {what}, so this loss works out other logits than the model does."
    if kinds_taken(model):
        raise ValueError(f"vlfix: {complaint} {remedy} To go on regardless, skip {ID}.")
    warn(f"{complaint} {remedy}")


@once_per_trainer
def _head_of(_: Trainer, model: Module) -> Head | None:
    head = measure_head(model)
    if head and not head.is_of_this_form:
        _refuse(model, "does more than scale and cap its logits", "Use GRPO or RLOO, without Liger's loss.")
        return None
    return head


def within_ligers_loss(call: Call) -> object:
    with context.having(heads=Heads(is_ligers_loss=True)):
        return call.run()


def within_distillations_loss(call: Call) -> object:
    with context.having(heads=Heads(is_ligers_loss=hasattr(call.instance, "liger_loss"))):
        return call.run()


def note_the_head(call: Call, hidden: Tensor) -> Tensor:
    trainer, heads = call.instance, context.heads
    if heads is None:
        return hidden
    model = beneath_peft(call.get("unwrapped_model"))
    role = "student" if model is beneath_peft(bare_model(trainer)) else "teacher"
    if (head := _head_of(trainer, model)) is None:
        heads.by_role.pop(role, None)
        return hidden
    heads.by_role[role] = model, head
    if not heads.is_ligers_loss or (head.agrees_with(Head()) and not head.width):
        return hidden
    if head.cap or head.width or getattr(model.get_output_embeddings(), "bias", None) is not None:
        _refuse(model, "caps, cuts or scales its logits, which Liger's loss cannot do", "Turn Liger's loss off.")
        return hidden
    acted(__name__)
    return hidden * head.scale


def pass_the_heads_on(call: Call) -> None:
    for role, (model, head) in context.heads.by_role.items() if context.heads else ():
        scale, cap = f"{role}_logit_scale", f"{role}_final_logit_softcapping"
        if not head.agrees_with(Head(call.get(scale) or 1.0, call.get(cap))):
            acted(__name__)
            call.set(scale, head.scale)
            call.set(cap, head.cap)
        for name in (f"{role}_lm_head_weight", f"{role}_lm_head_bias") if head.width else ():
            if hasattr(value := call.get(name), "ds_id"):
                _refuse(model, "cuts its vocabulary, which cannot be done to a ZeRO-3 shard", "Use ZeRO-2 or FSDP.")
            elif value is not None:
                acted(__name__)
                call.set(name, (value.full_tensor() if hasattr(value, "full_tensor") else value)[: head.width])


def _has_another_head(subject: Subject) -> bool:
    head = measure_head(subject.model)
    return head is not None and head != Head()


FAULT = Fault(
    id=ID,
    kind="wrong",
    trigger="Distilling, or using Liger's loss, with a model that scales or caps its logits, such as Gemma 4.",
    setting="distillation or Liger",
    effect="The loss works out other logits than the model does, so its gradient is wrong.",
    remedy="The loss gets each model's own scale and cap. Where Liger's cannot take them, the run stops.",
    affects={"trl": ">=0.20"},
    harms=_has_another_head,
    stock_runs=(),
    requires=["dropped-inputs", "prompt-padding"],
    trainers=(GRPO.name, DISTILLATION.name),
    fixes=[
        AtTrainer("hidden states", after=note_the_head),
        Wrap(
            f"{GRPO.module}:{GRPO.name}.compute_liger_loss",
            trainer=GRPO.name,
            feature=LIGER,
            around=within_ligers_loss,
            only_on={"trl": "<1.14"},
        ),
        Wrap(
            f"{DISTILLATION.module}:{DISTILLATION.name}._compute_loss",
            trainer=DISTILLATION.name,
            around=within_distillations_loss,
            only_on={"trl": DISTILLATION.releases},
        ),
        Wrap(
            f"{DISTILLATION.module}:_chunked_divergence_loss",
            trainer=DISTILLATION.name,
            prepare=pass_the_heads_on,
            needs=("student_logit_scale", "teacher_final_logit_softcapping", "student_lm_head_weight"),
            only_on={"trl": DISTILLATION.releases},
        ),
    ],
)
