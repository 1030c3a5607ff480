"""A step whose rows call a tool no, one or two times, against each turn of each sample alone."""

import contextlib
import importlib.util
import io
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import transformers

from vlfix._lab.case import Unavailable, gap
from vlfix._lab.families.parts import RELEASE
from vlfix._lab.installed_trl import has_trl, needing_a_kernel
from vlfix._lab.models import Hardware, placed
from vlfix._lab.shrinking import tiny
from vlfix._lab.shrinking.processors import with_tool_calls
from vlfix._lab.steps.plan import Plan, noise_image
from vlfix._lab.steps.recorded import run_around
from vlfix._lab.steps.trainers import trainer_for
from vlfix._seams.upstream import Module, Processor, Tensor

RETURNED = noise_image(7, (64, 128))
_CALLS = (0, 1, 2, 0)
"""How many each of the four completions makes."""
Turn = tuple[int, int, int]
"""A dataset row, its number of calls in all, and the number that lie before this turn."""


def _words(calls: int, made: int) -> str:
    return "ok<eos>" if made == calls else f'({{"name": "look", "arguments": {{"of": {calls}}}}})<eos>'


def _result(image: object) -> list[dict[str, Any]]:
    return [{"type": "text", "text": "seen"} if image is None else {"type": "image", "image": image}]


def _as_arguments(image: object, is_an_environment: bool) -> dict[str, Any]:
    def look(of: int) -> Any:
        """Looks closer.

        Args:
            of: A number.
        """
        return "seen" if image is None else _result(image)

    class Viewer:
        def reset(self, **_: object) -> None:
            return None

        def look(self, of: int) -> Any:
            """Looks closer.

            Args:
                of: A number.
            """
            return look(of)

    return {"environment_factory": Viewer} if is_an_environment else {"tools": [look]}


class _Watcher:
    """Steers each turn, and records its log-probs in the rollout and in the loss."""

    def __init__(self, plan: Plan, processor: Processor, calls: Sequence[int]) -> None:
        self.plan, self.tokenizer, self.calls = plan, processor.tokenizer, calls
        self.truncates = plan.settings.get("mask_truncated_completions")
        self.rollout: dict[Turn, list[Tensor]] = {}
        self.loss: dict[Turn, Tensor] = {}

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def _read(self, ids: Tensor, calls_if_none_yet: int) -> Turn:
        said = re.findall(r'"of": (\d)', text := self.tokenizer.decode(ids))
        return int(self.plan.question(1) in text), int(said[0]) if said else calls_if_none_yet, len(said)

    def steering(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> object:
        scripts: list[tuple[Turn | None, list[int]]] = []

        def force(ids: Tensor, scores: Tensor) -> Tensor:
            for place, row in enumerate(ids[len(scripts) :], len(scripts)):
                turn = self._read(row, self.calls[place % len(self.calls)])
                is_asked = any(self.plan.question(number) in self.tokenizer.decode(row) for number in (0, 1))
                if not is_asked or (self.truncates and turn[2]):  # the first only keeps the ranks in step
                    scripts.append((None, self._ids("k") * self.plan.settings["max_completion_length"]))
                else:
                    scripts.append((turn, self._ids(_words(*turn[1:]))))
                    self.rollout[turn] = []
            logps = scores.log_softmax(-1)
            for place, (judged, left) in enumerate(scripts):
                if left and judged:
                    self.rollout[judged].append(logps[place, left[0]])
                if left:
                    scores[place, left.pop(0)] = 1e4
            return scores

        return transformers.LogitsProcessorList([force, *stock(*args, **kwargs)])

    def scoring(
        self, stock: Callable[..., Any], model: Module, ids: Tensor, mask: Tensor, kept: int, **more: Any
    ) -> Any:
        result = stock(model, ids, mask, kept, **more)
        for row, real, logps in zip(ids, mask.bool(), result[0].detach(), strict=True):
            if self.truncates and _words(0, 0) not in self.tokenizer.decode(row[real]):
                continue
            (number, calls, _), tokens, start = self._read(row[real], 0), row[-kept:].tolist(), 0
            for made in range(calls + 1):
                words = self._ids(_words(calls, made))
                start = next(at for at in range(start, kept) if tokens[at : at + len(words)] == words)
                self.loss[number, calls, made], start = logps[start : start + len(words)], start + len(words)
        return result


def _logps_of_a_turn(plan: Plan, turn: Turn, shown: object) -> Tensor:
    """Returns one turn's log-probs, given only what came before it."""
    (model, processor), (row, calls, made) = tiny(plan.family), turn

    def written(content: object, role: str) -> str:
        turns = [{"role": role, "content": content}]
        return processor.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)

    text = written([*plan.media(row), {"type": "text", "text": plan.question(row)}], "user")
    text += made * (_words(calls, 0) + written(_result(shown), "tool").removeprefix("<bos>")) + _words(calls, made)
    media = plan.media(row) + _result(shown) * made * (shown is not None)
    given = {f"{kind}s": [[p[kind] for p in media if p["type"] == kind]] for kind in {p["type"] for p in media}}
    batch = placed(
        dict(processor(text=[text], **given, add_special_tokens=False, return_tensors="pt")), model.to(Hardware.device)
    )
    batch = {name: v.float() if torch.is_tensor(v) and v.is_floating_point() else v for name, v in batch.items()}
    length = len(processor.tokenizer(_words(calls, made), add_special_tokens=False)["input_ids"])
    with torch.no_grad():
        logps = model(**batch).logits[0, -length - 1 : -1].log_softmax(-1)
    return logps.gather(1, batch["input_ids"][0, -length:, None])[:, 0]


def tool_step(
    family: str,
    rows: str,
    returned: object = RETURNED,
    source: Any = "messages",
    is_an_environment: bool = False,
    calls: Sequence[int] = _CALLS,
    settings: Mapping[str, object] | None = None,
) -> Callable[[object], float]:
    """Takes a step on two rows. The tool returns that image, or text for None.

    `calls` is for this rank's completions. With `mask_truncated_completions`, those that make a call never end.
    Returns the judge, which gets the image that the model should have seen, and gives the worst gap of any turn.
    """
    if RELEASE < (5,):
        raise Unavailable("TRL's tools need transformers 5")
    if has_trl("<1.10") and not importlib.util.find_spec("jmespath"):
        raise Unavailable("this TRL's tools need jmespath")
    plan = Plan(family, rows.split(), source=source, settings={"max_completion_length": 1500, **(settings or {})})
    model, processor = tiny(family)
    watcher = _Watcher(plan, processor, calls)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()), needing_a_kernel():
        tools = _as_arguments(returned, is_an_environment)
        trainer = trainer_for(plan, model.to(Hardware.device), with_tool_calls(processor), folder, **tools)
        run_around(trainer, "_get_per_token_logps_and_entropies", watcher.scoring)
        for part in [part for part in model.modules() if hasattr(part, "_get_logits_processor")]:
            run_around(part, "_get_logits_processor", watcher.steering)
        trainer.train()

    def judge(shown: object) -> float:
        if len(watcher.loss) != (calls.count(0) if watcher.truncates else len(calls) + sum(calls)):
            raise RuntimeError(f"the loss scored {len(watcher.loss)} turns")
        right = {turn: _logps_of_a_turn(plan, turn, shown) for turn in watcher.loss}
        sides = watcher.loss, {turn: torch.stack(watcher.rollout[turn]) for turn in right}
        return max(gap(side[turn], logps) for side in sides for turn, logps in right.items())

    return judge


def tool_step_error(family: str, rows: str, returned: object = RETURNED, shown: object = None) -> float:
    return tool_step(family, rows, returned)(returned if shown is None else shown)
