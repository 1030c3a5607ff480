"""Steers a trainer's rollouts to a run's completions, and gives them their rewards and their tool."""

import collections
import re
from collections.abc import Callable, Iterator
from typing import Any

import transformers
from PIL import Image, ImageDraw

from vlfix._lab.steps.recorded import run_around
from vlfix._seams.upstream import Tensor, Trainer

from . import rows
from .rows import Completion
from .settings import Run

Drawn = dict[tuple[int, int, int], list[float]]
"""The log-probs that the rollout gave each turn's tokens, by step, completion and turn."""


class Steering:
    """It knows a row by its text, since rows join and leave the batch: after a tool call, and on a rank that waits."""

    def __init__(self, run: Run, trainer: Trainer, drawn: Drawn) -> None:
        self._run, self._trainer, self._drawn = run, trainer, drawn
        self._tokenizer, self._is_evaluating = trainer.processing_class.tokenizer, False
        run_around(trainer, "evaluate", self._evaluate)
        for part in trainer.model.modules():
            if hasattr(type(part), "_get_logits_processor"):
                run_around(part, "_get_logits_processor", self._with_steering)

    def _evaluate(self, stock: Callable[..., object], *args: object, **kwargs: object) -> object:
        self._is_evaluating = True
        metrics = stock(*args, **kwargs)
        self._is_evaluating = False
        return metrics

    def _scripts(self, prompts: Tensor) -> Iterator[tuple[list[int], list[float]]]:
        """Yields each row's tokens, and the list for their log-probs."""
        copies = collections.Counter[int]()
        for prompt in self._tokenizer.batch_decode(prompts):
            if not (asked := re.search(r"(\d)# ", prompt)):
                yield [self._tokenizer.eos_token_id], []
                continue
            row, calls = int(asked[1]), re.findall(r'"of":(\d+)', prompt)
            completion = Completion(self._run, row, int(calls[0]) % 2 if calls else copies[row] % self._run.group)
            copies[row] += 1
            logps = list[float]()
            if not self._is_evaluating:
                self._drawn[self._trainer.state.global_step, completion.number, len(calls)] = logps
            yield self._tokenizer.encode(completion.turns[len(calls)], add_special_tokens=False), logps

    def _with_steering(self, stock: Callable[..., Any], *args: object, **kwargs: object) -> object:
        scripts: list[tuple[list[int], list[float]]] = []

        def steer(ids: Tensor, scores: Tensor) -> Tensor:
            scripts[:] = scripts or self._scripts(ids)
            steered, found = scores.clone(), scores.float().log_softmax(-1)
            for place, (left, logps) in enumerate(scripts):
                if left:
                    logps.append(float(found[place, left[0]]))
                    steered[place, left.pop(0)] = 1e4
            return steered

        return transformers.LogitsProcessorList([steer, *stock(*args, **kwargs)])


def _edit(run: Run, prompt: list[dict[str, Any]], column: list[object]) -> None:
    parts = [part for turn in prompt for part in turn["content"] if isinstance(part, dict)]
    for image in (*column, *(part.get("image") for part in parts)):
        if isinstance(image, Image.Image) and run.reward_edits == "draws":
            ImageDraw.Draw(image).rectangle((4, 4, 40, 40), fill="red")
        elif isinstance(image, Image.Image) and run.reward_edits == "shrinks":
            image.thumbnail((32, 32))
    if run.reward_edits == "asks":
        prompt[-1]["content"].append(rows.text("Is it right?"))


def reward_for(run: Run) -> Callable[..., list[float]]:
    def reward(prompts: list[Any], completions: list[Any], row: list[int], **columns: Any) -> list[float]:
        for prompt, column in zip(prompts, columns.get("images") or [[]] * len(prompts), strict=True):
            _edit(run, prompt, column or [])
        copies = [(ord(turns[-1]["content"][0]) - ord("A")) % 2 for turns in completions]
        return [Completion(run, *pair).reward for pair in zip(row, copies, strict=True)]

    return reward


def tool_for(run: Run) -> Callable[[int], object]:
    def look(of: int) -> Any:
        """Looks closer.

        Args:
            of: A number.
        """
        result = rows.tool_result(run, of)
        return result if run.tools == "image" else result[0]["text"]

    return look
