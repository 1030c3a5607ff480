"""The first step of the trainers that have no scoring method like GRPO's. Each is given one for the checks."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from vlfix._engine.call import Call, Parameters
from vlfix._seams.models import uses_fsdp
from vlfix._seams.trainers.parts import bare_model
from vlfix._seams.trainers.rows import images_of, rows_of
from vlfix._seams.trainers.tickets import are_tickets
from vlfix._seams.upstream import Module, Tensor
from vlfix._verify.checks import ROW
from vlfix._verify.first_step import FirstStep
from vlfix._verify.own_sample import samples_of
from vlfix._verify.rollout import RolloutRecord
from vlfix._verify.scoring import joined

_COUNTS = ("num_images", "num_tiles", "batch_size")
_Scorer = Callable[[Module, Tensor, Tensor, int, dict[str, Any]], Tensor]


def _as_a_call(scorer: _Scorer, model: Module, batch: dict[str, object], media: dict[str, object]) -> Call:
    def score(model: Module, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, **kwargs: object) -> Any:
        given = {name: value for name, value in kwargs.items() if value is not None and name not in _COUNTS}
        return (scorer(model, input_ids, attention_mask, logits_to_keep, given),)

    return Call(score, Parameters(score), (model, *joined(batch)), media)


class DistillationStep(FirstStep):
    """Its loss multiplies the hidden states by the head, so all sides are compared at the head's output."""

    def _new_record(self) -> RolloutRecord:
        return RolloutRecord(1.0, head=bare_model(self.trainer).get_output_embeddings())

    def _scoring_call(self, model: Module, batch: dict[str, Any]) -> tuple[Call, bool]:
        trainer, head = self.trainer, bare_model(self.trainer).get_output_embeddings()

        def logps(student: Module, ids: Tensor, mask: Tensor, kept: int, media: dict[str, Any]) -> Tensor:
            hidden = trainer._get_last_hidden_state(student, ids, mask, kept, **media)
            with trainer.accelerator.autocast():
                rows = zip(hidden.to(head.weight.dtype), ids[:, -kept:, None], strict=True)
                return torch.stack(
                    [head(states).float().log_softmax(-1).gather(1, tokens)[:, 0] for states, tokens in rows]
                )

        def score(model: Module, *inputs: object) -> Tensor:
            student = trainer.accelerator.unwrap_model(model)
            return trainer._forward_redirection(model, student, logps, student, *inputs)

        names = (*Parameters(self.base._get_last_hidden_state).names, *_COUNTS)
        return _as_a_call(score, model, batch, {name: value for name, value in batch.items() if name in names}), True


class OnlineDpoStep(FirstStep):
    """It samples, scores and takes gradients in one method. The checks run when that first asks for log-probs."""

    def _own_hooks(self) -> dict[str, object]:
        return {"training_step": self._watch_the_step, "_forward": self._check_then_score}

    def _new_record(self) -> RolloutRecord:
        return RolloutRecord(1.0)  # its loss has no temperature

    def _watch_the_step(self, model: Module, inputs: dict[str, Any], *args: object, **kwargs: object) -> object:
        with contextlib.ExitStack() as self._sampling:
            if not self._is_done:
                rows = rows_of(inputs)
                self._sampling.enter_context(self._recording(rows))
                shown = [images_of({"image": row.get("image")}) for row in rows]
                self._record.samples = 2 * samples_of(self.trainer, inputs["prompt"], shown)
            return self._stock["training_step"](model, inputs, *args, **kwargs)

    def _check_then_score(self, model: Module, *tensors: Any, **kwargs: object) -> object:
        if not self._is_done and self.trainer.model.training:
            self._sampling.close()
            self._disarm()
            batch = dict(
                zip(("prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "media"), tensors, strict=False)
            )
            batch |= {ROW: torch.arange(len(tensors[0]), device=tensors[0].device)}
            batch["media"] = batch.get("media") or kwargs.get("vision_inputs") or {}
            self._conclude(self._run_checks(model, batch, self.trainer.is_deepspeed_enabled or uses_fsdp(model))[1])
        return self._stock["_forward"](model, *tensors, **kwargs)

    def _scoring_call(self, model: Module, batch: dict[str, Any]) -> tuple[Call, bool]:
        def score(model: Module, ids: Tensor, mask: Tensor, kept: int, media: dict[str, Any]) -> Tensor:
            media = {
                name: value[:, :-kept] if name.endswith("token_type_ids") else value for name, value in media.items()
            }
            parts = ids[:, :-kept], mask[:, :-kept], ids[:, -kept:], mask[:, -kept:]
            return self._stock["_forward"](model, *parts, media or None)

        margin = (0, batch["completion_ids"].shape[1])
        media = {
            name: torch.nn.functional.pad(value, margin) if name.endswith("token_type_ids") else value
            for name, value in batch["media"].items()
        }
        if are_tickets(media.get("pixel_values")):  # older releases repeat them along a new axis
            media["pixel_values"] = media["pixel_values"].flatten(0, -3)
        return _as_a_call(score, model, batch, media), True
