"""TRL ends a completion only at the tokenizer's EOS, and many checkpoints end a turn with another token.

The rollout runs on past the turn, and the loss trains on the rest. Here a completion ends at any stop token, and keeps
the id that was sampled. Only TRL's comparison with its EOS is widened, so that it calls no such completion truncated.
"""

from collections.abc import Collection, Sequence
from typing import Any

from vlfix._engine.call import Call
from vlfix._engine.messages import announce, warn
from vlfix._engine.records import Fault, Wrap
from vlfix._seams.generate import GENERATE, STOP_TOKENS, with_settings
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.adapters import BATCHED, AtTrainer, InOverrides, bare_model, state_of
from vlfix._seams.trainers.rollout import Rollout, at_sampling, current_rollout, rollout_by


class _StopToken(int):
    """A token id that also equals the other stop tokens. In a tensor or a pickle it is only its own value."""

    others: Collection[int] = ()

    def __eq__(self, other: object) -> bool:
        return any(other == token for token in (int(self), *self.others)) if isinstance(other, int) else NotImplemented

    def __ne__(self, other: object) -> bool:
        return not self == other if isinstance(other, int) else NotImplemented

    __hash__ = int.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    def __deepcopy__(self, _: Any) -> "_StopToken":
        return self


class _AnyStopToken(_StopToken):
    """Also widens `ids == eos_token_id` for a tensor of ids."""

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        import torch

        if function.__name__ in ("eq", "__eq__") and isinstance(token := args[1], cls):
            return torch.isin(args[0], args[0].new_tensor([int(token), *token.others]))
        return function(*(int(own) if isinstance(own, cls) else own for own in args), **kwargs or {})


def _also_equal_to(token: int, others: Collection[int], cls: type[_StopToken] = _StopToken) -> int:
    widened = cls(token)
    widened.others = others
    return widened


def _listed(ids: Any) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def _own_eos(trainer: Any) -> int:
    return int(getattr(trainer.processing_class, "tokenizer", trainer.processing_class).eos_token_id)


def _stop_tokens(trainer: Any) -> list[int]:
    """Empty where TRL's own rule is left alone. Ask before sampling, which overrides the model's generation config."""
    chosen = (getattr(trainer.args, "generation_kwargs", None) or {}).get("eos_token_id")
    declared = getattr(getattr(bare_model(trainer), "generation_config", None), "eos_token_id", None)
    stops = _listed(chosen) or list(dict.fromkeys([_own_eos(trainer), *_listed(declared)]))
    if stops == [_own_eos(trainer)] or getattr(trainer, "rollout_func", None):
        return []
    if not getattr(trainer, "tools", None):
        return stops
    if state_of(trainer).is_first("stop-tokens told"):
        warn(f"with tools, this TRL ends a turn only at the tokenizer's EOS, of {stops}. Make it a turn's last token.")
    return []


def stop_at_any(rollout: Rollout, call: Call) -> None:
    """Only inside a wrapper that also ends the completions there. Otherwise TRL would train on the padding."""
    stops = rollout.stop_tokens
    if stops and _listed(call.get("generation_config").eos_token_id) == [_own_eos(rollout.trainer)]:
        with_settings(call, eos_token_id=stops)
        if state_of(rollout.trainer).is_first("stop-tokens told"):
            announce(f"completions end at any of the checkpoint's stop tokens, {stops}")


def note_the_sampled_rows(call: Call, sequences: Any) -> Any:
    rollout, prompts = rollout_by(call.instance), call.get("input_ids")
    if rollout and rollout.sampled_rows is not None and prompts is not None and hasattr(sequences, "tolist"):
        rollout.sampled_rows += sequences[:, prompts.shape[1] :].tolist()
    return sequences


def _are_sampled(rows: Any, sampled: Sequence[list[int]]) -> bool:
    """Which of the method's results holds the completions differs by release, and by subclass."""
    if not isinstance(rows, list) or not rows or not all(isinstance(ids, list) and ids for ids in rows):
        return False
    return all(any(ids == own[: len(ids)] for own in sampled) for ids in rows)


def _has_a_float_for_each_token(rows: Any, completions: list[list[int]]) -> bool:
    if not isinstance(rows, list) or not all(isinstance(own, list) for own in rows):
        return False
    return list(map(len, rows)) == list(map(len, completions)) and isinstance(rows[0][0], float)


def _end_at_the_first(ids: list[int], stops: Collection[int], eos: int) -> None:
    end = next((place for place, token in enumerate(ids) if token in stops), None)
    if end is not None:
        ids[end:] = [ids[end] if ids[end] == eos else _also_equal_to(ids[end], [eos])]


def _sample_and_cut(call: Call, may_stop_early: bool) -> Any:
    trainer, rollout = call.instance, current_rollout(call.instance)
    if rollout is None or not (stops := _stop_tokens(trainer)):
        return call.run()
    outer, sampled = (rollout.stop_tokens, rollout.sampled_rows), list[list[int]]()
    rollout.stop_tokens, rollout.sampled_rows = stops * may_stop_early, sampled
    try:
        result = call.run()
    finally:
        rollout.stop_tokens, rollout.sampled_rows = outer
    parts = result if isinstance(result, tuple) else [result]
    if (completions := next((rows for rows in parts if _are_sampled(rows, sampled)), None)) is None:
        return result
    logprobs = [rows for rows in parts if _has_a_float_for_each_token(rows, completions)]
    for row, ids in enumerate(completions):
        _end_at_the_first(ids, stops, _own_eos(trainer))
        for rows in logprobs:
            del rows[row][len(ids) :]
    return result


def end_each_completion(call: Call) -> Any:
    return _sample_and_cut(call, may_stop_early=True)


def cut_a_subclasses_completions(call: Call) -> Any:
    """Its own sampling runs on as before, since what it does with the padding after a stop token is unknown."""
    return _sample_and_cut(call, may_stop_early=False)


def widen_the_trainers_eos(call: Call) -> Any:
    """Before 0.24, one method samples, masks and scores. It finds each end with `ids == self.eos_token_id`."""
    trainer, rollout = call.instance, current_rollout(call.instance)
    if rollout is None or not (stops := _stop_tokens(trainer)):
        return call.run()
    eos, rollout.stop_tokens = trainer.eos_token_id, stops
    trainer.eos_token_id = _also_equal_to(eos, stops, _AnyStopToken)
    try:
        return call.run()
    finally:
        trainer.eos_token_id = eos


def give_rewards_plain_ids(call: Call) -> None:
    rows = call.get("completion_ids_list")
    if isinstance(rows, list) and any(isinstance(ids, list) and ids and type(ids[-1]) is _StopToken for ids in rows):
        call.set("completion_ids_list", [list(map(int, ids)) for ids in rows])


def _has_other_stops(subject: Subject) -> bool:
    declared = _listed(subject.model.generation_config.eos_token_id)
    return bool(set(declared) - {subject.tokenizer.eos_token_id}) if subject.tokenizer else len(declared) > 1


FAULT = Fault(
    id="stop-tokens",
    kind="wrong",
    trigger="Training a checkpoint that ends a turn with a token other than its tokenizer's EOS, such as Gemma3.",
    effect="Completions run on past the end of the turn, and the loss trains on what follows.",
    remedy="A completion ends at any stop token of the checkpoint, or at those of generation_kwargs.",
    affects={"trl": ">=0.20,<1.14.2"},
    harms=_has_other_stops,
    trainers=BATCHED,
    upstream=["https://github.com/huggingface/trl/issues/7039"],
    fixes=[
        AtTrainer("rollout", around=widen_the_trainers_eos, order=2, only_on={"trl": "<0.24"}),
        AtTrainer("sampling", around=end_each_completion),
        InOverrides("sampling", around=cut_a_subclasses_completions),
        *at_sampling(stop_at_any, STOP_TOKENS),
        Wrap(GENERATE, after=note_the_sampled_rows, order=STOP_TOKENS),
        AtTrainer("rewards", prepare=give_rewards_plain_ids, order=1, needs=("completion_ids_list",)),
    ],
)
