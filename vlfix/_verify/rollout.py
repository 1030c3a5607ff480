"""Records each turn that `generate` samples, with its raw log-probs, and finds it again among the loss's tokens."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import StoppingCriteriaList

from vlfix._seams.hooks import overridden
from vlfix._seams.models import submodules
from vlfix._seams.upstream import Module, Tensor
from vlfix._verify.policy import Policy
from vlfix._verify.spans import Span, as_text

_TELLING_LENGTH = 8
"""So many equal tokens are no coincidence."""
_SLACK = 2
"""Tokens by which the starts of two copies of a prompt may differ, as they do by a second BOS."""


@dataclass(frozen=True)
class Turn:
    prompt: list[int]
    tokens: list[int]
    logps: list[float]
    """NaN where one is not known."""
    head_logps: list[float] = field(default_factory=list)
    """From the head's own output, for a loss that takes hidden states."""
    row: int = 0


@dataclass(frozen=True)
class MatchedTurn:
    turn: Turn
    steps: dict[int, int]
    """For each column of the sample, the step of the turn that drew it."""
    has_the_prompt: bool


def _matches(span: Span, turn: Turn, pads: set[int]) -> Iterator[MatchedTurn]:
    columns = [column for column, token in zip(span.columns, span.tokens, strict=True) if token not in pads]
    steps = [step for step, token in enumerate(turn.tokens) if token not in pads]
    text, prompt, drawn = (
        as_text([token for token in tokens if token not in pads]) for tokens in (span.tokens, turn.prompt, turn.tokens)
    )
    tail = prompt[_SLACK:] if len(prompt) > _TELLING_LENGTH else prompt
    if has_the_prompt := bool(prompt) and 0 <= (start := text.find(tail)) <= 2 * _SLACK:
        start += len(tail)
    else:
        is_telling = len(drawn) >= _TELLING_LENGTH // 2 or not prompt
        start = text.rfind(drawn[:_TELLING_LENGTH]) if is_telling else -1
        has_the_prompt = not prompt and start + len(drawn) >= len(text)  # it was given as embeddings
    length = sum(itertools.takewhile(bool, map(operator.eq, text[start:], drawn))) if start > 0 else 0
    if length and (length >= min(len(drawn), _TELLING_LENGTH) or start + length == len(text)):
        yield MatchedTurn(turn, dict(zip(columns[start : start + length], steps, strict=False)), has_the_prompt)


def turns_in(span: Span, turns: Sequence[Turn], pads: set[int]) -> list[list[MatchedTurn]]:
    """Returns the sample's turns. Each is a list, since rows with equal ids may have had different images."""
    found = [match for turn in turns for match in _matches(span, turn, pads)]
    found = [match for match in found if match.has_the_prompt] or found
    by_start: dict[int, list[MatchedTurn]] = {}
    for match in sorted(found, key=lambda match: -len(match.steps)):
        equals = by_start.setdefault(min(match.steps), [])
        equals += [match] * (not equals or len(match.steps) == len(equals[0].steps))
    return [by_start[start] for start in sorted(by_start)]


class _GenerateCall:
    """One call to `generate`. It keeps no more than one step's logits."""

    def __init__(self, policy: Policy) -> None:
        self._temperatures = policy.temperature, policy.head_temperature
        self._latest: dict[int, Tensor] = {}
        self._steps: list[Tensor] = []
        self._drawn: list[Tensor] = []
        self._ids: Tensor | None = None

    def see_logits(self, side: int, _: Module, __: object, output: object) -> None:
        logits = output if torch.is_tensor(output) else getattr(output, "logits", None)
        if torch.is_tensor(logits) and logits.ndim == 3:
            self._latest[side] = (logits[:, -1].detach().float() / self._temperatures[side]).log_softmax(-1)

    def see_tokens(self, ids: Tensor, *_: object, **__: object) -> Tensor:
        """Records the sampled tokens. It is a stopping criterion, since that is the one callback after each draw."""
        sides = [self._latest.get(side, self._latest.get(1 - side)) for side in (0, 1)]
        drawn, self._ids, self._latest = ids[:, -1:], ids, {}
        if all(side is not None and len(side) == len(ids) for side in sides):
            self._drawn.append(drawn.clone())
            picked = [side.gather(1, drawn.to(side.device).clamp(max=side.shape[1] - 1)) for side in sides]  # type: ignore[union-attr]
            self._steps.append(torch.cat([each.to(ids.device) for each in picked], 1))
        return torch.zeros(len(ids), dtype=torch.bool, device=ids.device)

    def turns(self, mask: object) -> list[Turn]:
        if self._ids is None or not self._steps:
            return []
        prompts, drawn = self._ids[:, : -len(self._steps)], self._ids[:, -len(self._steps) :]
        if not drawn.equal(torch.cat(self._drawn, 1)):  # rows were reordered, or a step drew several tokens
            return []
        is_real = torch.ones_like(prompts, dtype=torch.bool)
        if torch.is_tensor(mask) and mask.shape == prompts.shape:
            is_real = mask.bool().to(prompts.device)
        logps = torch.stack(self._steps, 2).tolist()
        return [
            Turn(ids[is_real[row]].tolist(), drawn[row].tolist(), logps[row][0], logps[row][1], row)
            for row, ids in enumerate(prompts)
        ]


@dataclass
class Rollouts:
    turns: list[Turn] = field(default_factory=list)
    calls: int = 0
    pads: set[int] = field(default_factory=set)
    """The ids with which `generate` fills a finished row."""
    first_inputs: dict[str, Any] = field(default_factory=dict)

    @contextlib.contextmanager
    def watching(self, policy: Policy) -> Iterator[None]:
        model = next((module for module in submodules(policy.core) if hasattr(type(module), "_sample")), None)
        if model is None:
            yield
            return
        with overridden(model, generate=functools.partial(self._generate, policy, model, model.generate)):
            yield

    def _generate(self, policy: Policy, model: Module, stock: Any, /, *args: Any, **options: Any) -> object:
        def setting(name: str) -> Any:
            configs = options.get("generation_config"), model.generation_config
            values = options.get(name), *(getattr(config, name, None) for config in configs)
            return next((value for value in values if value is not None), None)

        # With its adapters off, the model is the reference. Beams and guidance draw from no single row of logits.
        is_the_reference = any(vars(module).get("_disable_adapters") is True for module in submodules(model))
        if (
            is_the_reference
            or len(args) > 1
            or (setting("num_beams") or 1) > 1
            or (setting("guidance_scale") or 1) != 1
        ):
            return stock(*args, **options)
        self.calls += 1
        self.pads |= {pad} if isinstance(pad := setting("pad_token_id"), int) else set()
        self.first_inputs = self.first_inputs or dict(zip(["input_ids"], args, strict=False)) | options
        sampling = _GenerateCall(policy)
        criteria = StoppingCriteriaList([*(options.get("stopping_criteria") or ()), sampling.see_tokens])
        with contextlib.ExitStack() as stack:
            for side, module in enumerate((model, policy.head)):
                stack.enter_context(module.register_forward_hook(functools.partial(sampling.see_logits, side)))
            result = stock(*args, **options | {"stopping_criteria": criteria})
        self.turns += sampling.turns(options.get("attention_mask"))
        return result
