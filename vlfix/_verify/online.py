"""What TRL's online trainers can add to the checks: vLLM's and the reference's log-probs, and the rows' samples.

Each hook is optional. A trainer that lacks the method or the key is checked without it.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from vlfix._seams.hooks import looking_at
from vlfix._seams.trainers.column_readers import noting_reads
from vlfix._seams.trainers.parts import is_online_dpo
from vlfix._seams.trainers.rows import Row, images_of
from vlfix._seams.trainers.samples import Sample
from vlfix._seams.trainers.specs import is_online
from vlfix._seams.upstream import Dtype, Tensor, Trainer
from vlfix._verify.evidence import unseen_columns
from vlfix._verify.own_sample import noting_samples, samples_of
from vlfix._verify.rollout import Turn

_PARTS = ("prompt_ids", "prompt_mask", "completion_ids")


def _turns(prompts: Tensor, mask: Tensor, completions: Tensor, logps: Tensor) -> list[Turn]:
    return [
        Turn(ids[is_real.bool()].tolist(), tokens.tolist(), values.tolist())
        for ids, is_real, tokens, values in zip(prompts, mask, completions, logps.detach().float(), strict=True)
    ]


@dataclass
class Online:
    trainer: Trainer
    samples: list[Sample] = field(default_factory=list)
    by_vllm: list[Turn] = field(default_factory=list)
    """In the order of the samples, without log-probs."""
    other_prompts: list[tuple[int, int]] = field(default_factory=list)
    """The trainer's length and vLLM's, for each prompt that vLLM changed."""
    _batch: Mapping[str, Any] = field(default_factory=dict)

    @contextlib.contextmanager
    def watching(self, rows: list[Row]) -> Iterator[None]:
        trainer = self.trainer
        with contextlib.ExitStack() as stack:
            stack.enter_context(looking_at(trainer, "compute_loss", before=self._see_the_batch))
            if is_online(trainer) and is_online_dpo(trainer):
                shown = [images_of({"image": row.get("image")}) for row in rows]
                self.samples = self.samples or 2 * samples_of(trainer, [row.get("prompt") for row in rows], shown)
            elif is_online(trainer):
                stack.enter_context(noting_samples(trainer, self.samples))
            if unseen := unseen_columns(trainer, rows):
                stack.enter_context(noting_reads(trainer, lambda: unseen))
            if not getattr(trainer, "rollout_func", None):
                stack.enter_context(
                    looking_at(getattr(trainer, "vllm_generation", None), "generate", after=self._see_vllm)
                )
            yield

    def _see_the_batch(self, *args: object, **kwargs: object) -> None:
        inputs = args[1] if len(args) > 1 else kwargs.get("inputs")
        self._batch = inputs if isinstance(inputs, Mapping) else {}

    def _see_vllm(self, result: Any, prompts: list[Any], *_: object, **__: object) -> None:
        for row, (ours, theirs, tokens) in enumerate(zip(prompts, result[0], result[1], strict=False)):
            self.by_vllm.append(Turn(list(theirs), list(tokens), [], row=row))
            if isinstance(ours[0], int) and list(ours) != list(theirs):
                self.other_prompts.append((len(ours), len(theirs)))

    def turns_with(self, key: str) -> list[Turn]:
        """Returns the micro-batch's completions, with the log-probs that it holds under this key."""
        if not all(torch.is_tensor(self._batch.get(name)) for name in (*_PARTS, key)):
            return []
        prompts, mask, completions = (self._batch[name] for name in _PARTS)
        if len(logps := self._batch[key]) != len(completions) or logps.shape[1] != completions.shape[1]:
            return []
        of_the_policy = self._batch.get("tool_mask")
        if torch.is_tensor(of_the_policy) and of_the_policy.shape == logps.shape:
            logps = logps.masked_fill(of_the_policy == 0, math.nan)
        return _turns(prompts, mask, completions, logps)

    def may_lower_a_token(self) -> bool:
        """Says whether vLLM's settings may lower a token's log-prob."""
        # Filters such as top-p only take tokens away, and so raise the log-probs of the rest.
        options = getattr(self.trainer.args, "generation_kwargs", None) or {}
        penalty = options.get("repetition_penalty", getattr(self.trainer.args, "repetition_penalty", 1))
        is_biased = any(bias > -100 for bias in (options.get("logit_bias") or {}).values())
        is_penalised = penalty != 1 or options.get("presence_penalty") or options.get("frequency_penalty")
        temperature = getattr(self.trainer, "temperature", None)
        return bool(is_biased or is_penalised or options.get("temperature", temperature) != temperature)

    def engine_dtype(self) -> Dtype:
        """Returns the dtype of a colocated engine, or else bf16, since a server does not say."""
        engine = getattr(getattr(self.trainer, "vllm_generation", self.trainer), "llm", None)
        return engine.llm_engine.model_config.dtype if engine else torch.bfloat16
