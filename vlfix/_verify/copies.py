"""Compares the ranks' copies of each gradient, once the step's backward pass should have made them equal."""

import torch

from vlfix._lab.case import as_distance
from vlfix._seams.upstream import Tensor
from vlfix._verify.policy import Policy, of_all_ranks, wrappers_of
from vlfix._verify.verdicts import FAILED, NOT_CHECKED, WARNING, Check, at_most

_SAMPLED_VALUES = 64
_TOLERANCE = 1e-5  # an all-reduce gives every rank the same bits


def _summary(gradient: Tensor | None) -> list[float]:
    """Returns evenly spaced values, and the norm, since few rows of an embedding's gradient are not zero."""
    if gradient is None or gradient.is_sparse:
        return []
    values = gradient.flatten()[:: gradient.numel() // _SAMPLED_VALUES | 1].float()
    return torch.cat([values, gradient.norm().float()[None]]).nan_to_num(0, 0, 0).tolist()  # fp16 may overflow


def _gap(copies: list[list[float]]) -> float:
    width = max(map(len, copies))
    values = torch.tensor([copy or [0.0] * width for copy in copies], dtype=torch.float64, device="cpu")
    return as_distance((values - values[0]).norm() / values.norm().clamp(min=1e-30))


def check_the_copies(policy: Policy, is_reduced: bool) -> Check:
    """Every rank must call it. `is_reduced` says whether the step's last backward pass has run."""
    ddp = next((each for each in wrappers_of(policy.wrapped) if hasattr(each, "require_backward_grad_sync")), None)
    if ddp is None or policy.is_sharded:
        return Check("ranks", NOT_CHECKED, detail="only under DDP does each rank hold a copy of a gradient")
    if not all(of_all_ranks(is_reduced)):
        return Check("ranks", NOT_CHECKED, detail="the checks ended before the gradients were reduced")
    weights = [pair for pair in ddp.module.named_parameters() if pair[0] not in ddp.parameters_to_ignore]
    found = of_all_ranks({name: _summary(weight.grad) for name, weight in weights if weight.requires_grad})
    gaps = {name: _gap([of_a_rank.get(name, []) for of_a_rank in found]) for name in found[0]}
    differing = [name for name, gap in gaps.items() if gap > _TOLERANCE]
    detail = f"They differ in {len(differing)} of {len(gaps)} weights, such as {differing[0]}." if differing else ""
    # A communication hook may mean to keep them apart, as local SGD does.
    verdict = WARNING if getattr(ddp, "_comm_hooks", None) else FAILED
    return at_most("ranks", max(gaps.values(), default=0.0), _TOLERANCE, detail, otherwise=verdict)
