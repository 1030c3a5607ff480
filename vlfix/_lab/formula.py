"""GRPO's loss, written from its formulas, for a `RecordingTrainer` whose learning rate is 0."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from vlfix._lab.case import relative_gap
from vlfix._lab.families.parts import EOS, FIRST_WORD
from vlfix._lab.models import build, gradients, noise
from vlfix._lab.training import RecordingTrainer, logps_alone, reward_of
from vlfix._seams.upstream import Module, Tensor

Tokens = tuple[int, ...]


def _advantage(tokens: Tokens, batch: list[Tokens], args: Any) -> float:
    group = [other for other in batch if (other[0] - FIRST_WORD) // 2 == (tokens[0] - FIRST_WORD) // 2]
    rewards, of_all = (torch.tensor(reward_of([list(other) for other in rows])) for rows in (group, batch))
    spread = float((of_all if args.scale_rewards == "batch" else rewards).std()) + 1e-4
    spread = 1 if args.scale_rewards in (False, "none") else spread
    return float(rewards[group.index(tokens)] - rewards.mean()) / spread


def _token_losses(trainer: RecordingTrainer, policy: Module, base: Module, tokens: Tokens) -> Tensor:
    """Returns each token's loss."""
    # The policy has not moved since its rollout, so every ratio is 1 and nothing is clipped.
    args = trainer.args
    logps = logps_alone(trainer, policy, tokens, args.temperature)
    losses = -_advantage(tokens, list(trainer.rollout_logps), args) * (logps - logps.detach()).exp()
    if args.beta:
        lead = logps_alone(trainer, base, tokens, args.temperature).detach() - logps
        losses = losses + args.beta * (lead.exp() - lead - 1)
    return losses[: len(losses) * _counts(tokens, args)]


def _counts(tokens: Tokens, args: Any) -> bool:
    return tokens[-1] == EOS or not args.mask_truncated_completions


def first_step(trainer: RecordingTrainer, policy: Module, base: Module) -> Tensor:
    """Returns the loss of one process's first optimizer step."""
    args, batches = trainer.args, trainer.micro_batches[: trainer.args.gradient_accumulation_steps]
    whole = {tokens[0]: tokens for tokens in trainer.rollout_logps}  # newer TRL cuts off masked columns
    losses = [[_token_losses(trainer, policy, base, whole[tokens[0]]) for tokens in batch] for batch in batches]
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
    count = sum(len(tokens) * _counts(tokens, args) for tokens in trainer.rollout_logps)
    return torch.cat(rows).sum() / max(count * args.gradient_accumulation_steps / args.steps_per_generation, 1)


def step_beside_formula(trainer: RecordingTrainer, make_twin: Callable[[], Module]) -> tuple[Tensor, Module]:
    """Runs the trainer, and returns the formula's loss with a model that holds its gradient.

    A twin has the trainer's weights. With a reference model, the policy is first moved away from it.
    """
    policy, base = make_twin().eval(), make_twin().eval()
    for model in (policy, trainer.model) if trainer.args.beta else ():
        head = model.get_output_embeddings().weight
        head.data += 0.05 * noise(*head.shape, seed="moved").to(head)
    loss = first_step(trainer.run(), policy, base)
    loss.backward()
    return loss.detach(), policy


def gradient_error(family: str, **settings: Any) -> float:
    trainer = RecordingTrainer(family, **settings)
    right = gradients(step_beside_formula(trainer, functools.partial(build, family))[1])
    found = trainer.recorder.steps[0]
    return relative_gap(found, right) if right.any() else float(found.norm())
