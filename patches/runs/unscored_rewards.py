"""A completion for which every reward function returns None is given a reward of 0.

Among negative rewards it is then reinforced, and among positive ones punished, and it moves its group's baseline.
"""

import math
import traceback
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.messages import warn
from vlfix._engine.records import Fault
from vlfix._seams import places
from vlfix._seams.trainers.binding import AtTrainer, InOverrides
from vlfix._seams.trainers.specs import GRPO, RLOO, spec_of
from vlfix._seams.trainers.state import state_of
from vlfix._seams.upstream import Tensor, Trainer

_EPSILON = 1e-4


def _centred(values: Tensor, dim: int) -> Tensor:
    return values - values.nanmean(dim, keepdim=True)


def _spread(values: Tensor, dim: int) -> Tensor:
    """Returns the standard deviation of the values that are not NaN, plus TRL's epsilon."""
    count = (~values.isnan()).sum(dim, keepdim=True)
    return (_centred(values, dim).square().nansum(dim, keepdim=True) / (count - 1)).sqrt() + _EPSILON


def _standardised(values: Tensor) -> Tensor:
    return _centred(values.flatten(), 0) / _spread(values.flatten(), 0)


def _of_grpo(trainer: Trainer, rewards: Tensor, is_unscored: Tensor) -> Tensor:
    """`rewards` is [groups, completions, functions]."""
    weights = trainer.reward_weights.to(rewards.device)
    if getattr(trainer, "multi_objective_aggregation", "") == "normalize_then_sum":
        totals = (_centred(rewards, 1) / _spread(rewards, 1) * weights).nansum(2)
        return _standardised(totals.masked_fill(is_unscored, float("nan")))
    totals = (rewards * weights).nansum(2).masked_fill(is_unscored, float("nan"))
    if trainer.scale_rewards in (False, "none"):
        return _centred(totals, 1)
    return _centred(totals, 1) / (
        _spread(totals.flatten(), 0) if trainer.scale_rewards == "batch" else _spread(totals, 1)
    )


def _of_rloo(trainer: Trainer, advantages: Tensor, is_unscored: Tensor) -> Tensor:
    """Starts from TRL's advantages, which hold the KL term. In a group they are the rewards, shifted and scaled."""
    size, scored = is_unscored.shape[1], (~is_unscored).sum(1, keepdim=True)
    rewards = (advantages.view_as(is_unscored) * (size - 1) / size).masked_fill(is_unscored, float("nan"))
    left_out = _centred(rewards, 1) * scored / (scored - 1)
    return _standardised(left_out) if trainer.normalize_advantages else left_out


def go_past_the_warning(call: Call) -> object:
    """Before 0.22, TRL crashes as it words its warning about such a completion. By then every reward has run."""
    try:
        return call.run()
    except TypeError as error:
        frames = [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)]
        found = [
            names["rewards_per_func"] for names in frames if "nan_row_idx" in names and "rewards_per_func" in names
        ]
        if not found or "'TrainerState' object is not subscriptable" not in str(error):
            raise
    warn("every reward function returned None for a completion, which therefore gets no advantage")
    return note_the_rewards(call, call.instance.accelerator.gather(found[0]))


def note_the_rewards(call: Call, rewards: Tensor) -> object:
    """It runs last in the outermost override, which may have filled the gaps itself."""
    state_of(call.instance).rewards = rewards
    return rewards


def leave_out_the_unscored(call: Call) -> object:
    trainer, state, batch = call.instance, state_of(call.instance), call.run()
    rewards, state.rewards = state.rewards, None
    if rewards is None or rewards.ndim != 2 or not rewards.isnan().all(1).any() or "advantages" not in batch:
        return batch
    of_this_rank, ranks = batch["advantages"], trainer.accelerator
    if of_this_rank.ndim != 1 or len(of_this_rank) * ranks.num_processes != len(rewards):
        return batch
    acted(__name__)
    size = trainer.num_generations if trainer.model.training else getattr(trainer, "num_generations_eval", None)
    rewards = rewards.unflatten(0, (-1, size or trainer.num_generations))
    if spec_of(trainer) is RLOO:
        advantages = _of_rloo(trainer, ranks.gather(of_this_rank), rewards.isnan().all(2))
    else:
        advantages = _of_grpo(trainer, rewards, rewards.isnan().all(2))
    return batch | {
        "advantages": advantages.nan_to_num(0).view(ranks.num_processes, -1)[ranks.process_index].to(of_this_rank)
    }


def _has_a_reward_of_none(trainer: Any, _: object) -> bool:
    """Goes by TRL's log of the latest rewards, where None has become NaN."""
    rewards = getattr(trainer, "_logs", {}).get("rewards")
    return rewards is None or any(all(map(math.isnan, row)) for row in zip(*rewards.values(), strict=False))


FAULT = Fault(
    id="unscored-rewards",
    kind="wrong",
    trigger="Returning None from every reward function, for a completion that cannot be scored.",
    setting="rewards of None",
    effect="A completion that no reward scores counts as having earned 0, and is reinforced or punished for it.",
    remedy="It gets no advantage, and stays out of its group's mean and spread.",
    affects={"trl": ">=0.20,<1.6"},
    trainers=(GRPO.name, RLOO.name),
    follows_copies=False,
    evidence=_has_a_reward_of_none,
    stock_runs=(),
    errors=["'TrainerState' object is not subscriptable"],
    upstream=["https://github.com/huggingface/trl/issues/5902"],
    fixes=[
        AtTrainer("rewards", after=note_the_rewards, place=places.Rewards.UNSCORED),
        AtTrainer("rewards", around=go_past_the_warning, place=places.Rewards.UNSCORED, only_on={"trl": "<0.22"}),
        InOverrides("rewards", after=note_the_rewards, place=places.Rewards.UNSCORED),
        AtTrainer("rollout", around=leave_out_the_unscored, place=places.AtRollout.UNSCORED_REWARDS),
    ],
)
