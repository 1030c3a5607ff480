"""The six checks. On sharded ranks every forward is a collective, so each rank makes the same number of them."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from vlfix._engine.call import Call
from vlfix._seams.models import Module, Tensor, has_dropout, token_id
from vlfix._seams.trainers.adapters import bare_model
from vlfix._verify.gradients import cut_off, distance, is_checkpointed, named, sampled_gradients, without_checkpointing
from vlfix._verify.rollout import RolloutRecord
from vlfix._verify.scoring import (
    completion_mask,
    has_pixels,
    logps_alone,
    logps_with_other_pixels,
    row_alone,
    telling_rows,
)
from vlfix._verify.state import steady
from vlfix._verify.verdicts import FAILED, NOT_CHECKED, PASSED, WARNING, Check, at_most
from vlfix._verify.vllm_rollout import engine_dtype, may_lower_a_token

# docs/verify.md gives the measured noise behind these.
_LOGP_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.2}
_GRADIENT_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.05}
_LEAST_IMAGE_EFFECT = 1e-5
_GRADIENT_TOKENS = 8
ROW = "vlfix_row"


class CannotCheck(Exception):
    pass


def _allows_tf32() -> bool:
    """Newer torch raises on the old flags once the new ones have been set."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if hasattr(cudnn, "conv"):
        return "tf32" in (matmul.fp32_precision, cudnn.conv.fp32_precision)
    return bool(matmul.allow_tf32 or cudnn.allow_tf32)


def _precision(model: Module, mixed_precision: str) -> Any:
    """The coarsest type that the model computes in."""
    dtypes = {weight.dtype for weight in model.parameters()}
    if mixed_precision in ("bf16", "fp8") or dtypes - {torch.float64, torch.float32, torch.float16}:
        return torch.bfloat16
    uses_tf32 = torch.cuda.is_available() and _allows_tf32()
    return torch.float16 if mixed_precision == "fp16" or torch.float16 in dtypes or uses_tf32 else torch.float32


@dataclass
class Checks:
    trainer: Any
    policy: Module
    """Without the wrappers of DDP, DeepSpeed and FSDP."""
    call: Call
    batch: dict[str, Any]
    record: RolloutRecord
    data_has_images: bool
    is_the_loss_call: bool
    is_sharded: bool

    @functools.cached_property
    def _logps(self) -> Tensor:
        with steady(self.policy):
            return self.call.run()[0].float()

    @functools.cached_property
    def _dropout_noise(self) -> float:
        if not has_dropout(self.policy):
            return 0
        with steady(self.policy, with_dropout=True):
            noisy = self.call.run()[0].float()
        return self._gap(noisy, self._logps, completion_mask(self.call))

    def _tolerance(self, *models: Module) -> float:
        precisions = [_precision(model, self.trainer.accelerator.mixed_precision) for model in models]
        return max(_LOGP_TOLERANCE[dtype] for dtype in precisions) / min(self.record.temperature, 1)

    @functools.cached_property
    def gradient_tolerance(self) -> float:
        return _GRADIENT_TOLERANCE[_precision(self.policy, self.trainer.accelerator.mixed_precision)]

    @staticmethod
    def _gap(found: Tensor, right: Tensor, mask: Tensor) -> float:
        """The mean difference in the worst row."""
        if not mask.any():
            raise CannotCheck("every completion is masked out")
        return float(((found - right).abs().where(mask, 0).sum(1) / mask.sum(1).clamp(min=1)).max())

    def _alone(self, row: int, most_tokens: int | None = None) -> Call:
        image_id = token_id(bare_model(self.trainer).config, "image")
        if (single := row_alone(self.call, row, image_id, most_tokens)) is None:
            raise CannotCheck("this model's pixels cannot be split by row")
        return single

    @functools.cached_property
    def _scored_alone(self) -> tuple[int, Call, Tensor]:
        row = telling_rows(self.call)[0]
        with steady(self.policy):
            return row, (single := self._alone(row)), logps_alone(single)

    def rollout(self) -> Check:
        logps, noise, mask = self._logps, self._dropout_noise, completion_mask(self.call)
        if self.record.other_prompts:
            ours, theirs = self.record.other_prompts[0]
            return Check("rollout", FAILED, detail=f"The loss scores {ours} prompt tokens, and vLLM had {theirs}.")
        if not self.is_the_loss_call:
            raise CannotCheck("this loss does not take its log-probs from the trainer's scoring method")
        if self.record.calls == 0:
            return self._rollout_by_vllm(logps, mask)
        completions = self.call.get("input_ids")[:, -mask.shape[1] :]
        sampled = self.record.of_rows(self.batch[ROW], completions, mask) if ROW in self.batch else None
        if sampled is None:
            raise CannotCheck("the completions are not the output of one generate() call")
        detail = "dropout widens the tolerance" if noise else ""
        return at_most("rollout", self._gap(sampled, logps, mask), self._tolerance(self.policy) + 4 * noise, detail)

    def _rollout_by_vllm(self, logps: Tensor, mask: Tensor) -> Check:
        """vLLM reports log-probs after its filters, so only those that fall short of the loss's are evidence."""
        if (sampled := self.batch.get("sampling_per_token_logps")) is None:
            raise CannotCheck("the rollouts came neither from generate() nor from vLLM with their log-probs")
        if may_lower_a_token(self.trainer):
            raise CannotCheck("vLLM's log-probs include a penalty or a bias")
        sampled = sampled[:, : mask.shape[1]]
        of_the_policy: Tensor = self.batch.get("tool_mask", mask)
        mask = mask & sampled.isfinite() & of_the_policy[:, : mask.shape[1]].bool()
        of_the_engine = _LOGP_TOLERANCE[engine_dtype(self.trainer)] / min(self.record.temperature, 1)
        tolerance = max(self._tolerance(self.policy), of_the_engine)
        return at_most("rollout", self._gap(sampled.minimum(logps), logps, mask), tolerance)

    def rollout_in_the_step(self, earlier: Check, inputs: dict[str, Any], rows: Tensor, logps: Tensor) -> Check:
        """The same comparison on the step's own forward, which, unlike the extra passes, takes gradients."""
        mask = inputs["completion_mask"].bool()
        sampled = self.record.of_rows(rows, inputs["completion_ids"], mask)
        if sampled is None or sampled.shape != logps.shape or not mask.any():
            return earlier
        figure = max(self._gap(sampled, logps, mask), earlier.figure or 0)
        return at_most("rollout", figure, earlier.tolerance or 0, earlier.detail)

    def alone(self) -> Check:
        row, single, logps = self._scored_alone
        together = self._logps[row : row + 1, : logps.shape[1]]
        if len(self._logps) == 1 and single.get("input_ids").shape == self.call.get("input_ids").shape:
            raise CannotCheck("the micro-batch is one unpadded sample")
        return at_most("alone", self._gap(logps, together, completion_mask(single)), self._tolerance(self.policy))

    def image(self) -> Check:
        _, single, logps = self._scored_alone
        with steady(self.policy):
            effect = float((logps_with_other_pixels(single) - logps).abs().max())
        if has_pixels(single.by_name()):
            return Check("image", PASSED if effect > _LEAST_IMAGE_EFFECT else FAILED, effect, _LEAST_IMAGE_EFFECT)
        if self.data_has_images and self.call.get("pixel_values") is None:
            return Check("image", FAILED, detail="The rows have images, but the loss gets no pixels.")
        raise CannotCheck("the batch has no image")

    def gradients(self) -> Check:
        if self.is_sharded:
            raise CannotCheck("with sharded weights it needs the step's own backward pass")
        single = self._alone(telling_rows(self.call)[0], _GRADIENT_TOKENS)
        score = functools.partial(logps_alone, single)
        replays = is_checkpointed(self.policy)
        with steady(self.policy):
            found = right = sampled_gradients(self.policy, score)
            if replays:
                with without_checkpointing(self.policy, self.trainer.accelerator.device):
                    right = sampled_gradients(self.policy, score)
            missing = [name for name in right if name not in found][::-1]
            missing += cut_off(self.policy, {*found, *right}, score)
        figure, tolerance = distance(found, right), self.gradient_tolerance
        if missing:
            return Check("gradients", FAILED, figure, tolerance, named(missing))
        if not all(values.isfinite().all() for values in right.values()):
            raise CannotCheck("the unscaled gradients overflow")
        return at_most("gradients", figure, tolerance, "" if replays else "checkpointing is off")

    def reference(self) -> Check:
        if (logps := self.batch.get("ref_per_token_logps")) is None:
            raise CannotCheck("there is no reference model")
        if self.trainer.state.global_step:
            raise CannotCheck("the run is resumed")
        tolerance = self._tolerance(self.policy, self.trainer.ref_model or self.policy) + 4 * self._dropout_noise
        figure = self._gap(logps.float(), self._logps, completion_mask(self.call))
        return at_most("reference", figure, tolerance, otherwise=WARNING)

    def rotary(self) -> Check:
        models = {"": self.policy} | ({"reference": self.trainer.ref_model} if self.trainer.ref_model else {})
        buffers = [pair for prefix, model in models.items() for pair in model.named_buffers(prefix)]
        frequencies = {name: value for name, value in buffers if name.endswith("inv_freq")}
        if not frequencies:
            raise CannotCheck("the model keeps no rotary frequencies")
        rounded = [name for name, value in frequencies.items() if _is_rounded(value)]
        return at_most("rotary", len(rounded), 0, f"The first is {rounded[0]}." if rounded else "")


def _is_rounded(values: Tensor) -> bool:
    """Also after a cast back to fp32. Powers of two prove nothing, since half precision holds them exactly."""
    telling = values[(values != 0) & (values.float().frexp().mantissa != 0.5)].float()
    return len(telling) > 0 and any(telling.to(half).float().equal(telling) for half in (torch.bfloat16, torch.float16))


def run_one(checks: Checks, name: str) -> Check:
    try:
        with torch.no_grad():
            return getattr(checks, name)()
    except CannotCheck as reason:
        return Check(name, NOT_CHECKED, detail=str(reason))
    except Exception as error:
        if checks.is_sharded:  # the other ranks are inside a collective: going on would hang them
            raise
        text = " ".join(str(error).split())
        is_memory = isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text
        return Check(
            name, NOT_CHECKED, detail="too little memory" if is_memory else f"{type(error).__name__}: {text[:200]}"
        )
