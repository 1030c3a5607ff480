"""TRL ends a completion only at the tokenizer's EOS, and many checkpoints end a turn with another token.

The rollout runs on past the turn, and the loss trains on the rest. Here a completion ends at any stop token, and keeps
the id that was sampled. Only TRL's comparison with its EOS is widened, so that it calls no such completion truncated.
"""

from collections.abc import Sequence
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap
from vlfix._seams import places
from vlfix._seams.generate import GENERATE, with_settings
from vlfix._seams.trainers.binding import AtTrainer, InOverrides
from vlfix._seams.trainers.rollout import Rollout, at_sampling, current_rollout, rollout_by
from vlfix._seams.trainers.state import announce_once
from vlfix.patches.rollouts._other_turn_ends import BEFORE_TRLS_FIX, OTHER_TURN_ENDS
from vlfix.patches.rollouts._stops import (
    AnyStopToken,
    StopToken,
    also_equal_to,
    end_at_the_first,
    has_other_stops,
    listed,
    noting_sampled_rows,
    stop_tokens_of,
    tokenizer_eos,
)


def stop_at_any(rollout: Rollout, call: Call) -> None:
    """Gives `generate` all the stop tokens."""
    # Only inside a wrapper that also ends the completions there. Otherwise TRL would train on the padding.
    stops = rollout.stop_tokens
    if stops and listed(call.get("generation_config").eos_token_id) == [tokenizer_eos(rollout.trainer)]:
        with_settings(call, eos_token_id=stops)
        announce_once(rollout.trainer, f"completions end at any of the checkpoint's stop tokens, {stops}")


def note_the_sampled_rows(call: Call, sequences: Any) -> object:
    rollout, prompts = rollout_by(call.instance), call.get("input_ids")
    prompts = call.get("inputs") if prompts is None else prompts
    ids = getattr(sequences, "sequences", sequences)
    if rollout and rollout.sampled_rows is not None and prompts is not None and hasattr(ids, "tolist"):
        rollout.sampled_rows += ids[:, prompts.shape[1] :].tolist()
    return sequences


def _are_sampled(rows: object, sampled: Sequence[list[int]]) -> bool:
    """Says whether this result holds the completions. Which one does differs by release, and by subclass."""
    if not isinstance(rows, list) or not rows or not all(isinstance(ids, list) and ids for ids in rows):
        return False
    return all(any(ids == tokens[: len(ids)] for tokens in sampled) for ids in rows)


def _has_a_float_for_each_token(rows: object, completions: list[list[int]]) -> bool:
    if not isinstance(rows, list) or not all(isinstance(row, list) for row in rows):
        return False
    return list(map(len, rows)) == list(map(len, completions)) and isinstance(rows[0][0], float)


def _sample_and_cut(call: Call, may_stop_early: bool) -> object:
    trainer, rollout = call.instance, current_rollout(call.instance)
    if rollout is None or not (stops := stop_tokens_of(trainer)):
        return call.run()
    with noting_sampled_rows(rollout, stops * may_stop_early) as sampled:
        result = call.run()
    parts = result if isinstance(result, tuple) else [result]
    if (completions := next((rows for rows in parts if _are_sampled(rows, sampled)), None)) is None:
        return result
    logprobs = [rows for rows in parts if _has_a_float_for_each_token(rows, completions)]
    for row, ids in enumerate(completions):
        end_at_the_first(ids, stops, tokenizer_eos(trainer))
        for rows in logprobs:
            del rows[row][len(ids) :]
    return result


def end_each_completion(call: Call) -> object:
    return _sample_and_cut(call, may_stop_early=True)


def cut_a_subclasses_completions(call: Call) -> object:
    """Cuts the completions of an overriding method at their first stop token."""
    # Its own sampling runs on as before, since what it does with the padding after a stop token is unknown.
    return _sample_and_cut(call, may_stop_early=False)


def widen_the_trainers_eos(call: Call) -> object:
    """Makes the trainer's `eos_token_id` equal to every stop token, for one rollout."""
    # Before 0.24, one method samples, masks and scores. It finds each end with `ids == self.eos_token_id`.
    trainer, rollout = call.instance, current_rollout(call.instance)
    if rollout is None or not (stops := stop_tokens_of(trainer)):
        return call.run()
    acted(__name__)
    eos, rollout.stop_tokens = trainer.eos_token_id, stops
    trainer.eos_token_id = also_equal_to(eos, stops, AnyStopToken)
    try:
        return call.run()
    finally:
        trainer.eos_token_id = eos


def give_rewards_plain_ids(call: Call) -> None:
    rows = call.get("completion_ids_list")
    if isinstance(rows, list) and any(isinstance(ids, list) and StopToken in map(type, ids) for ids in rows):
        call.set("completion_ids_list", [list(map(int, ids)) for ids in rows])


FAULT = Fault(
    id="stop-tokens",
    kind="wrong",
    trigger="Training a checkpoint that ends a turn with a token other than its tokenizer's EOS, such as Gemma3.",
    effect="Completions run on past the end of the turn, and the loss trains on what follows.",
    remedy="A completion ends at any stop token of the checkpoint, or at those of generation_kwargs.",
    affects={"trl": ">=0.20,<1.15"},
    harms=has_other_stops,
    upstream=["https://github.com/huggingface/trl/issues/7039"],
    fixes=[
        AtTrainer(
            "rollout", around=widen_the_trainers_eos, place=places.AtRollout.STOP_TOKENS, only_on={"trl": "<0.24"}
        ),
        AtTrainer("sampling", around=end_each_completion, only_on=BEFORE_TRLS_FIX),
        InOverrides("sampling", around=cut_a_subclasses_completions, only_on=BEFORE_TRLS_FIX),
        *OTHER_TURN_ENDS,
        *at_sampling(stop_at_any, places.Generate.STOP_TOKENS),
        Wrap(GENERATE, after=note_the_sampled_rows, place=places.Generate.STOP_TOKENS),
        AtTrainer(
            "rewards", prepare=give_rewards_plain_ids, place=places.Rewards.PLAIN_IDS, needs=("completion_ids_list",)
        ),
    ],
)
