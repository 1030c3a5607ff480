"""What vLLM sampled from, and how far its log-probs can be trusted to equal the loss's."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from vlfix._seams.upstream import Trainer
from vlfix._verify.state import overridden


@contextlib.contextmanager
def noting_other_prompts(trainer: Trainer, lengths: list[tuple[int, int]]) -> Iterator[None]:
    """Adds the trainer's length and vLLM's, for each prompt that vLLM changed."""
    backend = getattr(trainer, "vllm_generation", None)
    if backend is None or getattr(trainer, "rollout_func", None):
        yield
        return
    stock = backend.generate

    def generate(prompts: list[Any], *args: Any, **kwargs: Any) -> Any:
        result = stock(prompts, *args, **kwargs)
        pairs = [pair for pair in zip(prompts, result[0], strict=False) if isinstance(pair[0][0], int)]
        lengths.extend((len(ours), len(theirs)) for ours, theirs in pairs if list(ours) != list(theirs))
        return result

    with overridden(backend, generate=generate):
        yield


def may_lower_a_token(trainer: Trainer) -> bool:
    """Says whether vLLM's settings may lower a token's log-prob."""
    # Filters such as top-p only take tokens away, and so raise the log-probs of the rest.
    options = getattr(trainer.args, "generation_kwargs", None) or {}
    penalty = options.get("repetition_penalty", trainer.args.repetition_penalty)
    is_biased = any(bias > -100 for bias in (options.get("logit_bias") or {}).values())
    is_penalised = penalty != 1 or options.get("presence_penalty") or options.get("frequency_penalty")
    return bool(is_biased or is_penalised or options.get("temperature", trainer.temperature) != trainer.temperature)


def engine_dtype(trainer: Trainer) -> Any:
    """Returns the dtype of a colocated engine, or else bf16, since a server does not say."""
    engine = getattr(getattr(trainer, "vllm_generation", trainer), "llm", None)
    return engine.llm_engine.model_config.dtype if engine else torch.bfloat16
