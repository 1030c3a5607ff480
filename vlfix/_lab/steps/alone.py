"""The reference: no trainer, no checkpointing, no padding. The processor encodes a prompt with its completion."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from vlfix._lab.case import Batch, Unavailable, as_distance
from vlfix._lab.models import Hardware
from vlfix._lab.shrinking import randomise
from vlfix._lab.steps.plan import LONGEST, Plan, adapters
from vlfix._seams.models import token_id
from vlfix._seams.upstream import Module, Processor, Tensor


def _encoded(processor: Processor, plan: Plan, row: int, draw: int) -> Batch:
    media, words = plan.media(row), {"type": "text", "text": plan.question(row)}
    turn = {"role": "user", "content": [words, *media] if plan.source == "environment" else [*media, words]}
    prompt = processor.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)
    options: dict[str, Any] = {"add_special_tokens": False, "return_tensors": "pt"}
    for kind in {part["type"] for part in media}:
        options[f"{kind}s"] = [[part[kind] for part in media if part["type"] == kind]]
    if plan.family == "paligemma":  # whose processor ends the suffix itself
        return dict(processor(text=[prompt], suffix=[plan.spelling.text(draw)], **options))
    batch = processor(text=[prompt + plan.spelling.text(draw) + processor.tokenizer.eos_token], **options)
    if batch["input_ids"][0, -len(plan.spelling.letters(draw)) - 1 :].tolist() != plan.spelling.ids(
        processor.tokenizer, draw
    ):
        raise ValueError("the processor writes a prompt of its own round the text")
    return {name: value for name, value in batch.items() if name != "labels"}


class Reference:
    def __init__(self, plan: Plan) -> None:
        self.plan, (self.bare, self.processor) = plan, plan.build()
        self.model: Module = self.bare.to(Hardware.device)
        if plan.is_lora:
            import peft

            config = adapters(self.bare, plan.adapts_the_tower)
            self.model = randomise(peft.get_peft_model(self.bare, config), only="lora_").eval()

    def logps(self, row: int, draw: int, with_the_prompt: bool = False) -> Tensor:
        batch = _encoded(self.processor, self.plan, row, draw)
        length = batch["input_ids"].shape[1] - 1 if with_the_prompt else len(self.plan.spelling.letters(draw)) + 1
        return self._of_the_last(length, batch)

    def logps_of(self, row: int, completion: Sequence[int], temperature: float = 1) -> Tensor:
        """Returns the log-probs of any ids after this row's prompt, such as a completion that was cut."""
        batch, tail = _encoded(self.processor, self.plan, row, 0), torch.tensor([list(completion)])
        shape, scripted = batch["input_ids"].shape, len(self.plan.spelling.letters(0)) + 1
        for name, value in batch.items():
            if getattr(value, "shape", None) == shape:
                added = tail if name == "input_ids" else value[:, -1:].expand_as(tail)
                batch[name] = torch.cat([value[:, :-scripted], added], 1)
        return self._of_the_last(len(completion), batch, temperature)

    def _of_the_last(self, length: int, batch: Batch, temperature: float = 1) -> Tensor:
        for name, value in batch.items():
            if torch.is_tensor(value):
                batch[name] = (value.float() if value.is_floating_point() else value).to(Hardware.device)
        for module in self.bare.modules():
            if getattr(module, "rope_deltas", None) is not None:
                module.rope_deltas = None
        # On some releases, layers share keys and values only through the cache.
        shares = bool(getattr(self.bare.config.get_text_config(), "num_kv_shared_layers", 0))
        logits = self.bare(**batch, use_cache=shares).logits[0, -length - 1 : -1].float() / temperature
        return logits.log_softmax(-1).gather(1, batch["input_ids"][0, -length:, None])[:, 0]

    def are_words(self, row: int, draw: int) -> Tensor:
        """Says of each token but the first whether it is one to learn, and no placeholder."""
        ids = _encoded(self.processor, self.plan, row, draw)["input_ids"][0, 1:].tolist()
        owners = self.bare.config, self.processor
        named = [[token_id(owner, kind) for owner in owners] for kind in ("image", "video")]
        placeholders = [of_the_config or of_the_processor for of_the_config, of_the_processor in named]
        placeholders.append(getattr(self.bare.config, "image_low_res_id", None))  # Molmo 3's, for the overview
        return torch.tensor([token not in placeholders for token in ids], device=Hardware.device)

    def of_the_base(self, row: int, draw: int) -> Tensor:
        with torch.no_grad(), self.model.disable_adapter() if self.plan.is_lora else contextlib.nullcontext():
            return self.logps(row, draw)

    def gradient(
        self, logps: dict[int, Tensor], advantages: dict[int, float], added: Tensor | int = 0
    ) -> dict[str, Tensor]:
        """Returns the gradient of Dr. GRPO's first loss, which is linear in the log-probs, plus any `added` term."""
        self.model.zero_grad()
        (
            added
            - torch.stack([advantages[draw] * row_logps.sum() for draw, row_logps in logps.items()]).mean() / LONGEST
        ).backward()
        return {name: weight.grad for name, weight in self.model.named_parameters() if weight.grad is not None}


def checked_reference(plan: Plan) -> Reference:
    """Raises `Unavailable` where the family cannot take these rows even one at a time."""
    try:
        reference = Reference(plan)
        with torch.no_grad():
            for row in range(len(plan.rows)):
                reference.logps(row, 0)
    except Exception as error:
        raise Unavailable(f"{type(error).__name__}: {' '.join(str(error).split())}"[:160]) from error
    return reference


def gradient_gap(found: dict[str, Tensor], right: dict[str, Tensor]) -> float:
    """Returns the worst weight's relative gap. A weight that only one side gives a gradient has zeros on the other."""
    right = {name: torch.zeros_like(value) for name, value in found.items()} | right
    floor = 1e-2 * max(value.norm() for value in right.values())
    gaps = [(found.get(name, 0) - value).norm() / value.norm().clamp(min=floor) for name, value in right.items()]
    return as_distance(torch.stack(gaps).max())
