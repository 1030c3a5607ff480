"""The probe of batch-statistics."""

from collections.abc import Iterator

import torch

from vlfix._lab.case import Case, case
from vlfix._lab.families.parts import WIDTH
from vlfix._lab.models import Hardware, build
from vlfix._lab.steps.written import WrittenStep


def _with_batch_norm(family: str) -> float:
    """Measures it against the plain model, since with its saved statistics the layer changes nothing."""
    model = build(family)
    projector = next(module for name, module in model.named_modules() if name.endswith("multi_modal_projector"))
    norm = torch.nn.BatchNorm1d(WIDTH, eps=1e-9).to(Hardware.device)
    projector.add_module("norm", norm)
    projector.register_forward_hook(lambda _, __, output: norm(output.flatten(0, 1)).view_as(output))
    return WrittenStep(family, model=model).run().loss_error(with_rollout=True)


def cases() -> Iterator[Case]:
    yield case(_with_batch_norm, "llava")
