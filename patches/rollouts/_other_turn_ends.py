"""Ends a turn at any stop token with a `rollout_func`, and in online DPO."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._seams import places
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.ranks import stop_together
from vlfix._seams.trainers.rollout import Rollout, current_rollout
from vlfix._seams.trainers.state import state_of
from vlfix._seams.upstream import Tensor, Trainer
from vlfix.patches.rollouts._stops import end_at_the_first, noting_sampled_rows, stop_tokens_of, tokenizer_eos

BEFORE_TRLS_FIX = {"trl": "<1.14.2"}
"""Online DPO has the fault until 1.15."""
_SHORTEST_RUN_ON = 3  # fewer tokens might be what the user's own code appends after a turn


def _runs_on(ids: list[int], mask: Sequence[int] | None, sampled: list[int], stops: Sequence[int], eos: int) -> bool:
    """Says whether a completion of several turns trains on all that was sampled after one turn's end."""
    turn = sampled[: sampled.index(eos)] if eos in sampled else sampled
    end = next((place for place, token in enumerate(turn) if token in stops), len(turn))
    if len(turn) - 1 - end < _SHORTEST_RUN_ON or len(set(turn[end + 1 :])) == 1:  # or else only padding follows
        return False
    starts = [start for start in range(len(ids)) if ids[start] == turn[0] and ids[start : start + len(turn)] == turn]
    return any(mask is None or mask[start + end + 1] for start in starts)


def _cut(rollout: Rollout, stops: Sequence[int], function: Any, *args: Any, **kwargs: Any) -> Any:
    # Its sampling runs on as before, since what it does with the padding after a stop token is unknown.
    with noting_sampled_rows(rollout, ()) as sampled:
        output = function(*args, **kwargs)
    if not isinstance(output, Mapping) or "completion_ids" not in output:
        return output
    per_token = [name for name in ("completion_ids", "logprobs", "env_mask") if isinstance(output.get(name), list)]
    rows, eos, complaints = {name: list(output[name]) for name in per_token}, tokenizer_eos(rollout.trainer), []
    for row, ids in enumerate(map(list, rows.get("completion_ids", ()))):
        if any(ids == tokens[: len(ids)] for tokens in sampled):
            end_at_the_first(ids, stops, eos)
            for name, values in rows.items():
                values[row] = ids if name == "completion_ids" else values[row] and values[row][: len(ids)]
        elif any(
            _runs_on(ids, rows["env_mask"][row] if "env_mask" in rows else None, tokens, stops, eos)
            for tokens in sampled
        ):
            complaints.append(
                "the rollout_func samples on past the end of a turn, and returns those tokens for training. Pass all "
                f"of the checkpoint's stop tokens to generate, as eos_token_id={list(stops)}."
            )
    stop_together(rollout.trainer, "stop-tokens", complaints)
    return {**output, **rows}


@contextlib.contextmanager
def _with_rollout_func(trainer: Trainer, function: Any) -> Iterator[None]:
    original, trainer.rollout_func = trainer.rollout_func, function
    try:
        yield
    finally:
        trainer.rollout_func = original


def end_a_rollout_funcs_completions(call: Call) -> object:
    """Cuts a `rollout_func`'s completions at their first stop token. vLLM knows the checkpoint's stop tokens itself."""
    trainer, rollout = call.instance, current_rollout(call.instance)
    if (
        not rollout
        or not getattr(trainer, "rollout_func", None)
        or trainer.use_vllm
        or not (stops := stop_tokens_of(trainer))
    ):
        return call.run()
    with _with_rollout_func(trainer, functools.partial(_cut, rollout, stops, trainer.rollout_func)):
        return call.run()


def end_each_pairs_completions(call: Call) -> object:
    import torch

    trainer, rollout = call.instance, current_rollout(call.instance)
    if not rollout or not (stops := stop_tokens_of(trainer)):
        return call.run()
    with noting_sampled_rows(rollout, stops):
        *prompts, ids, mask = call.run()
    is_stop = torch.isin(ids, ids.new_tensor(stops))
    is_after = is_stop.cumsum(1) > is_stop
    ids = ids.masked_fill(is_after, trainer.generation_config.pad_token_id)
    state_of(trainer).ended_without_eos = is_stop.any(1) & ~(ids == tokenizer_eos(trainer)).any(1)
    acted("stop-tokens", is_stop & (ids != tokenizer_eos(trainer)))
    return *prompts, ids, mask.masked_fill(is_after, 0)


def cancel_the_eos_penalty(call: Call, rewards: Tensor) -> Tensor:
    """Adds the penalty to each completion that ended at another stop token."""
    # Online DPO is about to subtract `missing_eos_penalty` from each completion that lacks the tokenizer's EOS.
    state = state_of(call.instance)
    spared, state.ended_without_eos = state.ended_without_eos, None
    penalty = getattr(call.instance.args, "missing_eos_penalty", None)
    return rewards + penalty * spared.to(rewards.device) if penalty and spared is not None else rewards


OTHER_TURN_ENDS = (
    AtTrainer(
        "planning",
        around=end_a_rollout_funcs_completions,
        place=places.AtRollout.ROLLOUT_FUNC,
        only_on={"trl": ">=0.29,<1.14.2"},
    ),
    AtTrainer("pair sampling", around=end_each_pairs_completions),
    AtTrainer("rewards", after=cancel_the_eos_penalty),
)
