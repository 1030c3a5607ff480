"""The checkpoint's stop tokens, and ids that stay what was sampled while TRL takes them for its EOS."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from vlfix._engine.activity import acted
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.parts import bare_model
from vlfix._seams.trainers.rollout import Rollout
from vlfix._seams.upstream import Trainer


class StopToken(int):
    """A token id that also equals the other stop tokens. In a tensor or a pickle it is only its own value."""

    others: Collection[int] = ()

    def __eq__(self, other: object) -> bool:
        return any(other == token for token in (int(self), *self.others)) if isinstance(other, int) else NotImplemented

    def __ne__(self, other: object) -> bool:
        return not self == other if isinstance(other, int) else NotImplemented

    __hash__ = int.__hash__

    def __reduce__(self) -> tuple[object, ...]:
        return int, (int(self),)

    def __deepcopy__(self, _: object) -> "StopToken":
        return self


class AnyStopToken(StopToken):
    """Also widens `ids == eos_token_id` for a tensor of ids."""

    @classmethod
    def __torch_function__(cls, function: Any, _: object, args: Any = (), kwargs: Any = None) -> object:
        import torch

        if function.__name__ in ("eq", "__eq__") and isinstance(token := args[1], cls):
            return torch.isin(args[0], args[0].new_tensor([int(token), *token.others]))
        return function(*(int(value) if isinstance(value, cls) else value for value in args), **kwargs or {})


def also_equal_to(token: int, others: Collection[int], cls: type[StopToken] = StopToken) -> int:
    widened = cls(token)
    widened.others = others
    return widened


def listed(ids: Any) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def tokenizer_eos(trainer: Trainer) -> int:
    return int(getattr(trainer.processing_class, "tokenizer", trainer.processing_class).eos_token_id)


def stop_tokens_of(trainer: Trainer) -> list[int]:
    """Returns the stop tokens, or nothing where TRL's own rule is right."""
    # Ask before sampling, which overrides the model's generation config.
    chosen = (getattr(trainer.args, "generation_kwargs", None) or {}).get("eos_token_id")
    declared = getattr(getattr(bare_model(trainer), "generation_config", None), "eos_token_id", None)
    stops = listed(chosen) or list(dict.fromkeys([tokenizer_eos(trainer), *listed(declared)]))
    return [] if stops == [tokenizer_eos(trainer)] else stops


def end_at_the_first(ids: list[int], stops: Collection[int], eos: int) -> None:
    end = next((place for place, token in enumerate(ids) if token in stops), None)
    if end is not None:
        acted("stop-tokens", ids[end] != eos)
        ids[end:] = [ids[end] if ids[end] == eos else also_equal_to(ids[end], [eos])]


@contextlib.contextmanager
def noting_sampled_rows(rollout: Rollout, stop_early_at: Sequence[int]) -> Iterator[list[list[int]]]:
    """Yields a list that gains the new tokens of each row that the policy's `generate` returns."""
    outer, sampled = (rollout.stop_tokens, rollout.sampled_rows), list[list[int]]()
    rollout.stop_tokens, rollout.sampled_rows = stop_early_at, sampled
    try:
        yield sampled
    finally:
        rollout.stop_tokens, rollout.sampled_rows = outer


def has_other_stops(subject: Subject) -> bool:
    declared = listed(subject.model.generation_config.eos_token_id)
    return bool(set(declared) - {subject.tokenizer.eos_token_id}) if subject.tokenizer else len(declared) > 1
