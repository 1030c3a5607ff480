"""The checks. On sharded ranks every forward is a collective, so each rank makes the same number of them."""

import contextlib
import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate.utils import gather_object

from vlfix._engine.call import Call
from vlfix._lab.case import as_distance
from vlfix._seams import sharing
from vlfix._seams.models import has_dropout, token_id
from vlfix._seams.trainers.parts import bare_model
from vlfix._seams.trainers.rollout import outside_the_rollout
from vlfix._seams.upstream import Module, Tensor, Trainer
from vlfix._verify import own_sample
from vlfix._verify.evidence import watching_patch_positions, watching_token_types
from vlfix._verify.gradients import cut_off, distance, is_checkpointed, named, sampled_gradients, without_checkpointing
from vlfix._verify.precision import GRADIENT_TOLERANCE, LOGP_TOLERANCE, is_rounded, precision_of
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

_LEAST_IMAGE_EFFECT = 1e-5
_GRADIENT_TOKENS = 8
ROW = "vlfix_row"


class CannotCheck(Exception):
    pass


def pad_id(trainer: Trainer) -> int:
    token = getattr(trainer.processing_class, "tokenizer", trainer.processing_class).pad_token_id
    return -1 if token is None else int(token)


@dataclass
class Checks:
    trainer: Trainer
    policy: Module
    """Without the wrappers of DDP, DeepSpeed and FSDP."""
    call: Call
    batch: dict[str, Any]
    record: RolloutRecord
    is_the_loss_call: bool
    is_sharded: bool
    _misplaced: list[str] = field(default_factory=list)
    _clashes: list[int] = field(default_factory=list)
    _shared: set[str] = field(default_factory=set)

    def _scored(self, fixes_types: bool = False) -> Tensor:
        image_id = token_id(bare_model(self.trainer).config, "image")
        with steady(self.policy), watching_token_types(self.policy, image_id, self._misplaced, fixes_types):
            return self.call.run()[0].float()

    @functools.cached_property
    def _logps(self) -> Tensor:
        with watching_patch_positions(self.policy, self._clashes), sharing.within(shared=self._shared):
            return self._scored()

    def _of_each_rank(self, value: object) -> list[object]:
        """Gathers a value from the sharded ranks, which must agree on whether to make a pass."""
        return gather_object([value]) if self.is_sharded else [value]

    @functools.cached_property
    def _row(self) -> int:
        return telling_rows(self.call, pad_id(self.trainer))[0]

    @functools.cached_property
    def _dropout_noise(self) -> float:
        if not has_dropout(self.policy):
            return 0
        with steady(self.policy, with_dropout=True):
            noisy = self.call.run()[0].float()
        return self._gap(noisy, self._logps, completion_mask(self.call))

    def _tolerance(self, *models: Module) -> float:
        precisions = [precision_of(model, self.trainer.accelerator.mixed_precision) for model in models]
        return max(LOGP_TOLERANCE[dtype] for dtype in precisions) / min(self.record.temperature, 1)

    @functools.cached_property
    def gradient_tolerance(self) -> float:
        return GRADIENT_TOLERANCE[precision_of(self.policy, self.trainer.accelerator.mixed_precision)]

    @staticmethod
    def _gap(found: Tensor, right: Tensor, mask: Tensor) -> float:
        """Returns the mean difference in the worst row."""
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
        with steady(self.policy):
            return self._row, (single := self._alone(self._row)), logps_alone(single)

    def _types_matter(self) -> bool:
        """Says whether misplaced token types change the result. Some models take them and never read them."""
        if not any(self._of_each_rank(bool(self._misplaced))):
            return False
        noise, effect = ((self._scored(fixes) - self._logps).abs().max() for fixes in (False, True))
        return bool(self._misplaced) and bool(effect > _LEAST_IMAGE_EFFECT + 4 * noise)

    def _own_sample(self) -> own_sample.OwnSample | None:
        samples, found = self.record.samples, None
        ids, mask = (self.call.get(name)[self._row] for name in ("input_ids", "attention_mask"))
        kept = self.call.get("logits_to_keep")
        number = int(self.batch[ROW][self._row]) if ROW in self.batch else len(samples)
        if number < len(samples) and self.call.get("sampling_mask") is None:
            parts = ids[:-kept][mask[:-kept].bool()], ids[-kept:][mask[-kept:].cumprod(0).bool()]
            # The call is ours, and the trainer's own went through. No fix of the rollout may edit it.
            with contextlib.suppress(Exception), outside_the_rollout():
                found = own_sample.encode(self.trainer, samples[number], *parts)
        kinds = self._of_each_rank(found and sorted(samples[number].kinds))
        return found if all(of_a_rank == kinds[0] for of_a_rank in kinds) else None

    def rollout(self) -> Check:
        logps, noise, mask = self._logps, self._dropout_noise, completion_mask(self.call)
        if self._types_matter():
            return Check("rollout", FAILED, detail=f"The loss's `{self._misplaced[0]}` lie beside the image's tokens.")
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
        """Compares vLLM's log-probs with the loss's."""
        # vLLM reports log-probs after its filters, so only those that fall short of the loss's are evidence.
        if (sampled := self.batch.get("sampling_per_token_logps")) is None:
            raise CannotCheck("the rollouts came neither from generate() nor from vLLM with their log-probs")
        if may_lower_a_token(self.trainer):
            raise CannotCheck("vLLM's log-probs include a penalty or a bias")
        sampled = sampled[:, : mask.shape[1]]
        of_the_policy: Tensor = self.batch.get("tool_mask", mask)
        mask = mask & sampled.isfinite() & of_the_policy[:, : mask.shape[1]].bool()
        of_the_engine = LOGP_TOLERANCE[engine_dtype(self.trainer)] / min(self.record.temperature, 1)
        tolerance = max(self._tolerance(self.policy), of_the_engine)
        return at_most("rollout", self._gap(sampled.minimum(logps), logps, mask), tolerance)

    def rollout_in_the_step(self, earlier: Check, inputs: dict[str, Any], rows: Any, logps: Tensor) -> Check:
        """Makes the same comparison on the step's own forward, which, unlike the extra passes, takes gradients."""
        mask = inputs["completion_mask"].bool()
        sampled = self.record.of_rows(rows, inputs["completion_ids"], mask)
        if sampled is None or sampled.shape != logps.shape or not mask.any():
            return earlier
        figure = max(self._gap(sampled, logps, mask), earlier.figure or 0, key=as_distance)
        return at_most("rollout", figure, earlier.tolerance or 0, earlier.detail)

    def alone(self) -> Check:
        together, tolerance, gaps = self._logps[self._row : self._row + 1], self._tolerance(self.policy), []
        if sample := self._own_sample():
            with steady(self.policy):
                logps = sample.logps(self.trainer, self.call.get("model"), self.record.temperature, self.record.head)
            gaps.append(float((logps.to(together) - together[:, : logps.shape[1]]).abs().mean()))
        try:
            _, single, logps = self._scored_alone
            if len(self._logps) == 1 and single.get("input_ids").shape == self.call.get("input_ids").shape:
                raise CannotCheck("the micro-batch is one unpadded sample")
            gaps.append(self._gap(logps, together[:, : logps.shape[1]], completion_mask(single)))
        except Exception as error:
            if not gaps or (self.is_sharded and not isinstance(error, CannotCheck)):
                raise
        if sample and sample.attended_pads:
            return Check(
                "alone", FAILED, detail=f"Its prompt has {sample.attended_pads} pad tokens that are not masked."
            )
        figure = max(gaps, key=as_distance)
        return at_most("alone", figure, tolerance, "" if sample else "with the trainer's own inputs")

    def image(self) -> Check:
        _, single, logps = self._scored_alone
        with steady(self.policy):
            effect = float((logps_with_other_pixels(single) - logps).abs().max())
        if any(self._clashes):
            return Check("image", FAILED, detail="The tower gives different patches of an image the same position.")
        if has_pixels(single.by_name()):
            return Check("image", PASSED if effect > _LEAST_IMAGE_EFFECT else FAILED, effect, _LEAST_IMAGE_EFFECT)
        if (columns := self.record.unseen_columns) and not self.record.has_images:
            remedy = "Rename it to `image`, put its videos in the prompts, or name it in the reward that reads it."
            return Check("image", FAILED, detail=f"The model never sees the column `{columns[0]}`. {remedy}")
        if self.record.has_images and self.call.get("pixel_values") is None:
            return Check("image", FAILED, detail="The rows have images, but the loss gets no pixels.")
        raise CannotCheck("the batch has no image")

    def gradients(self) -> Check:
        if self.is_sharded:
            raise CannotCheck("with sharded weights it needs the step's own backward pass")
        single = self._alone(self._row, _GRADIENT_TOKENS)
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

    def shared(self) -> Check:
        mask, logps = completion_mask(self.call), self._logps
        with sharing.within(is_off=True):
            figure = self._gap(logps, self._scored(), mask)
        if not self._shared:
            raise CannotCheck("nothing in the micro-batch is shared")
        if not self.is_sharded:
            found, right = (self._gradients_of_the_batch(is_off) for is_off in (False, True))
            # The sums change their order, which checkpointing's do not.
            if (gap := distance(found, right)) > (tolerance := 4 * self.gradient_tolerance):
                return Check("shared", FAILED, gap, tolerance, "The gradients differ.")
        return at_most("shared", figure, self._tolerance(self.policy), ", ".join(sorted(self._shared)))

    def _gradients_of_the_batch(self, is_off: bool) -> dict[str, Tensor]:
        with steady(self.policy), sharing.within(is_off=is_off):
            return sampled_gradients(
                self.policy, lambda: self.call.run()[0].float().where(completion_mask(self.call), 0)
            )

    @property
    def _reference(self) -> Module | None:
        return getattr(self.trainer, "ref_model", None)

    def reference(self) -> Check:
        if (logps := self.batch.get("ref_per_token_logps")) is None:
            has_one = getattr(self.trainer, "beta", 0) and not hasattr(self.trainer, "teacher_model")
            raise CannotCheck("the batch holds no reference log-probs" if has_one else "there is no reference model")
        if self.trainer.state.global_step:
            raise CannotCheck("the run is resumed")
        tolerance = self._tolerance(self.policy, self._reference or self.policy) + 4 * self._dropout_noise
        figure = self._gap(logps.float(), self._logps, completion_mask(self.call))
        return at_most("reference", figure, tolerance, otherwise=WARNING)

    def rotary(self) -> Check:
        models = {"": self.policy} | ({"reference": self._reference} if self._reference else {})
        buffers = [pair for prefix, model in models.items() for pair in model.named_buffers(prefix)]
        frequencies = {name: value for name, value in buffers if name.endswith("inv_freq")}
        if not frequencies:
            raise CannotCheck("the model keeps no rotary frequencies")
        rounded = [name for name, value in frequencies.items() if is_rounded(value)]
        return at_most("rotary", len(rounded), 0, f"The first is {rounded[0]}." if rounded else "")


def run_check(checks: Checks, name: str) -> Check:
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
