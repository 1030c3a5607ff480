"""The probe of head-scale."""

from collections.abc import Iterator
from typing import Any

import torch

from vlfix._lab.case import Case, case
from vlfix._lab.families import present
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.shrinking import tiny
from vlfix._lab.steps.alone import checked_reference, gradient_gap
from vlfix._lab.steps.plan import Plan, letters
from vlfix._lab.steps.recorded import take_step
from vlfix._seams.upstream import Module, Tensor


def _as_a_teacher(model: Module) -> None:
    weight = model.get_output_embeddings().weight
    model.get_output_embeddings().weight = torch.nn.Parameter(weight.detach().roll(1, 0))


def distillation_error(family: str, **settings: object) -> float:
    """Measures the loss against the reverse KL between the models' own logits. `settings` go to both text configs."""

    def make() -> tuple[Module, Any]:
        model, processor = tiny(family)
        vars(model.config.get_text_config()).update(settings)
        return model, processor

    def prepare(trainer: Any) -> None:
        for teacher in (getattr(trainer, "teacher_models", None) and trainer.teacher_models.values()) or [
            trainer.teacher_model
        ]:
            _as_a_teacher(teacher)

    plan = Plan(family, ["s", "s"], "Distillation", maker=make, settings={"beta": 1.0})
    student, teacher, seen = checked_reference(plan), checked_reference(plan), take_step(plan, prepare)
    _as_a_teacher(teacher.bare)
    logits: list[Tensor] = []
    for reference in (student, teacher):
        reference.bare.register_forward_hook(lambda _, __, output: logits.append(output.logits[0].log_softmax(-1)))
    divergences = []
    for draw, row in seen.rows.items():
        student.logps(row, draw), teacher.logps(row, draw)
        ours, theirs = (sequence[-len(letters(draw)) - 2 : -1] for sequence in logits[-2:])
        divergences.append((ours.exp() * (ours - theirs.detach())).sum(1))
    torch.cat(divergences).mean().backward()
    right = {name: weight.grad for name, weight in student.bare.named_parameters() if weight.grad is not None}
    return gradient_gap(seen.gradient, right)


def _with_a_cap(family: str) -> float:
    return distillation_error(family, final_logit_softcapping=2.0)


def cases() -> Iterator[Case]:
    if has_trl(">=1.10"):
        yield case(distillation_error, "cohere2_vision", name="distillation")
        for family in present("gemma4"):
            yield case(_with_a_cap, family)
