"""Records the raw log-prob of each token as it is sampled, and no more than one step's logits."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from transformers import StoppingCriteriaList

from vlfix._seams.trainers.samples import Sample
from vlfix._seams.upstream import Module, Tensor
from vlfix._verify.state import overridden


class RolloutRecord:
    def __init__(self, temperature: float, head: Module | None = None) -> None:
        self.temperature = temperature
        self.head = head
        """Where its output counts, before any scale or cap: a loss on hidden states has no log-probs of its own."""
        self.samples: list[Sample] = []
        self.has_images = False
        self.unseen_columns: list[str] = []
        self.calls = 0
        self.other_prompts: list[tuple[int, int]] = []
        self.tokens: list[Tensor] = []
        self.logps: list[Tensor] = []
        self._latest: Tensor | None = None

    def _see_logits(self, _: Module, __: object, output: object) -> None:
        logits = output if torch.is_tensor(output) else getattr(output, "logits", None)
        self._latest = None if logits is None else (logits[:, -1].float() / self.temperature).log_softmax(-1)

    def _see_tokens(self, ids: Tensor, *_: object, **__: object) -> Tensor:
        """Records the sampled tokens. It is a stopping criterion, since that is the one callback after each draw."""
        if self._latest is not None and len(self._latest) == len(ids):
            self.tokens.append(ids[:, -1].clone())
            self.logps.append(self._latest.gather(1, ids[:, -1:].to(self._latest.device))[:, 0])
        self._latest = None
        return torch.zeros(len(ids), dtype=torch.bool, device=ids.device)

    @contextlib.contextmanager
    def watching(self, model: Module) -> Iterator[None]:
        stock = model.generate

        def generate(*args: object, stopping_criteria: Any = None, **options: object) -> Any:
            self.calls += 1
            criteria = StoppingCriteriaList([*(stopping_criteria or ()), self._see_tokens])
            with (model if self.head is None else self.head).register_forward_hook(self._see_logits):
                return stock(*args, stopping_criteria=criteria, **options)

        with overridden(model, generate=generate):
            yield

    def of_rows(self, rows: Tensor, completions: Tensor, mask: Tensor) -> Tensor | None:
        """Returns the log-probs in the shape of these completions. None when they are not what `generate()` drew."""
        if self.calls != 1 or not self.tokens or rows.max() >= len(self.tokens[0]):
            return None
        margin = (0, completions.shape[1] - len(self.tokens))
        tokens, logps = (
            torch.nn.functional.pad(torch.stack(steps, 1).to(completions.device)[rows], margin)
            for steps in (self.tokens, self.logps)
        )
        return logps if (tokens == completions)[mask].all() else None
