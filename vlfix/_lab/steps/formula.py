"""GRPO's loss, written from its formulas, for a step whose learning rate is 0."""

from typing import Any

import torch

from vlfix._lab.case import relative_gap
from vlfix._lab.families.parts import EOS
from vlfix._lab.models import gradients, noise
from vlfix._lab.steps.alone import Reference
from vlfix._lab.steps.plan import reward_of
from vlfix._lab.steps.written import WrittenStep
from vlfix._seams.upstream import Tensor


def _advantage(step: WrittenStep, draw: int) -> float:
    rows, scaling = step.seen.rows, step.trainer.args.scale_rewards
    group = [other for other in rows if rows[other] == rows[draw]]
    rewards, of_all = (torch.tensor(reward_of(list(map(step.completion, draws)))) for draws in (group, rows))
    spread = float((of_all if scaling == "batch" else rewards).std()) + 1e-4
    return float(rewards[group.index(draw)] - rewards.mean()) / (1 if scaling in (False, "none") else spread)


def _counted_tokens(step: WrittenStep, draw: int) -> int:
    ids = step.completion(draw)
    return len(ids) if ids[-1] == EOS or not step.trainer.args.mask_truncated_completions else 0


def _token_losses(step: WrittenStep, policy: Reference, base: Reference, draw: int) -> Tensor:
    # The policy has not moved since its rollout, so every ratio is 1 and nothing is clipped.
    args, sample = step.trainer.args, (step.seen.rows[draw], step.completion(draw))
    logps = policy.logps_of(*sample, args.temperature)
    losses = -_advantage(step, draw) * (logps - logps.detach()).exp()
    if args.beta:
        lead = base.logps_of(*sample, args.temperature).detach() - logps
        losses = losses + args.beta * (lead.exp() - lead - 1)
    return losses[: _counted_tokens(step, draw)]


def _first_loss(step: WrittenStep, policy: Reference, base: Reference) -> Tensor:
    """Returns the loss of one process's first optimizer step."""
    args = step.trainer.args
    batches = step.seen.micro_batches[: args.gradient_accumulation_steps]
    losses = [[_token_losses(step, policy, base, draw) for draw in batch] for batch in batches]
    rows = [row for batch in losses for row in batch]
    if args.loss_type in ("grpo", "sapo"):
        return torch.stack([row.sum() / max(len(row), 1) for row in rows]).mean()
    if args.loss_type == "dr_grpo":
        return torch.cat(rows).sum() / (len(rows) * args.max_completion_length)
    if args.loss_type == "luspo":
        return torch.cat(rows).sum() / len(rows)
    if args.loss_type == "bnpo":  # by its definition, a mean over each micro-batch
        return torch.stack([torch.cat(batch).sum() / max(len(torch.cat(batch)), 1) for batch in losses]).mean()
    # The others count a rollout's tokens, and give each step its share of them.
    count = sum(_counted_tokens(step, draw) for draw in step.seen.rows)
    return torch.cat(rows).sum() / max(count * args.gradient_accumulation_steps / args.steps_per_generation, 1)


def gradient_error(family: str, **settings: Any) -> float:
    """With a reference model, the policy is first moved away from it."""
    step = WrittenStep(family, **settings)
    policy, base = step.reference(), step.reference()
    for model in (policy.model, step.trainer.model) if step.trainer.args.beta else ():
        head = model.get_output_embeddings().weight
        head.data += 0.05 * noise(*head.shape, seed="moved").to(head)
    _first_loss(step.run(), policy, base).backward()
    found, right = step.gradients[0], gradients(policy.model)
    return relative_gap(found, right) if right.any() else float(found.norm())
