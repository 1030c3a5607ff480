"""A run's model with no trainer, no checkpointing and no padding. The processor encodes each whole sample by itself."""

import dataclasses
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from vlfix._seams.upstream import Module, Tensor

from . import models, rows
from .rows import Completion, Part
from .settings import Run


@dataclass(frozen=True)
class Scored:
    """Each of the first three has an entry for each token that the model wrote."""

    distributions: Tensor
    logps: Tensor
    raw_logps: Tensor
    """Before the temperature."""
    router_logits: Tensor
    experts_per_token: int


class Policy:
    def __init__(self, run: Run, is_trained: bool, is_rounded: bool) -> None:
        """The one that is not trained is the reference model, or the teacher. A rounded one computes in bf16."""
        # A trainer's passes each round in their own way. Two passes here would round alike, and their errors cancel.
        self._run, self._is_rounded = run, is_rounded and (is_trained or run.trainer == "Distillation")
        plain = dataclasses.replace(run, attention="eager" if is_rounded and run.attention == "eager" else "sdpa")
        self._bare = models.load(plain, is_teacher=not is_trained and run.trainer == "Distillation").float()
        self._processor = models.checkpoint(run)[1]
        self.model: Module = self._bare.requires_grad_(is_trained)
        if is_trained and run.adapter != "no":
            import peft

            self.model = peft.get_peft_model(self._bare, models.lora_config(run))
        models.set_up(run, self.model).eval()

    def _written(self, role: str, parts: list[Part]) -> str:
        turns = [{"role": role, "content": parts}]
        return self._processor.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)

    def _output(self, batch: dict[str, Any]) -> Any:
        config = self._bare.config.get_text_config()
        for module in self._bare.modules():
            if getattr(module, "rope_deltas", None) is not None:
                module.rope_deltas = None
        # On some releases, layers share keys and values only through the cache.
        batch = batch | {"use_cache": bool(getattr(config, "num_kv_shared_layers", 0))}
        batch |= {"output_router_logits": True} if self._run.balancing != "0" else {}
        if not self._is_rounded:
            return self._bare(**batch)
        weights = {name: weight.bfloat16() for name, weight in self._bare.named_parameters()}
        with torch.autocast("cpu", torch.bfloat16):
            return torch.func.functional_call(self._bare, weights, (), batch)

    def _scored(self, row: int, turns: list[str], result: list[Part]) -> Scored:
        media = rows.media(self._run, row)
        between = self._written("tool", result).removeprefix("<bos>") if result else ""
        text = self._written("user", [*media, rows.text(rows.question(row))]) + between.join(turns)
        media += result * (len(turns) - 1)
        kinds = {part["type"] for part in media} - {"text"}
        shown: dict[str, Any] = {f"{kind}s": [[part[kind] for part in media if kind in part]] for kind in kinds}
        if self._run.data == "files" and "videos" in shown:
            shown |= {"num_frames": rows.FRAMES_OF_A_FILE, "do_sample_frames": True}
            shown |= {"fps": None} if self._processor.video_processor.fps else {}
        batch = dict(self._processor(text=[text], **shown, add_special_tokens=False, return_tensors="pt"))
        ids, places = batch["input_ids"][0].tolist(), [0]
        for turn in (self._processor.tokenizer.encode(turn, add_special_tokens=False) for turn in turns):
            start = next(at for at in range(places[-1], len(ids)) if ids[at : at + len(turn)] == turn)
            places += range(start, start + len(turn))
        output, written = self._output(batch), torch.tensor(places[1:])
        logits, tokens = output.logits[0, written - 1].float(), batch["input_ids"][0, written, None]
        distributions = (logits / float(self._run.temperature)).log_softmax(-1)
        return Scored(
            distributions,
            distributions.gather(1, tokens)[:, 0],
            logits.detach().log_softmax(-1).gather(1, tokens)[:, 0],
            torch.cat(list(getattr(output, "router_logits", None) or [torch.empty(0)])),
            getattr(self._bare.config.get_text_config(), "num_experts_per_tok", 0),
        )

    def sampling(self, completion: Completion, scored: Scored) -> Tensor:
        """Returns the old log-probs of a completion that has just been scored."""
        if not self._is_rounded or self._run.trainer == "Distillation":
            return scored.logps.detach()
        with torch.no_grad(), mock.patch.object(self, "_is_rounded", False):
            return self.completing(completion).logps

    def completing(self, completion: Completion) -> Scored:
        result = rows.tool_result(self._run, completion.number) if self._run.tools != "no" else []
        return self._scored(completion.row, completion.turns, result)

    def answering(self, row: int, number: int) -> Scored:
        return self._scored(row, [f"{rows.answer(number)}<eos>"], [])
