"""Steps into the trainer's first training step, runs the checks, and steps out again."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from accelerate.utils import gather_object

from vlfix._engine import registry
from vlfix._engine.call import Call
from vlfix._engine.report import in_force
from vlfix._engine.selection import status
from vlfix._seams.models import submodules, uses_fsdp
from vlfix._seams.trainers.parts import uses_liger
from vlfix._seams.trainers.rows import Row, images_of
from vlfix._seams.upstream import Module, Tensor, Trainer
from vlfix._verify.checks import ROW, Checks, pad_id, run_check
from vlfix._verify.conclusion import conclude
from vlfix._verify.evidence import unseen_columns
from vlfix._verify.gradients import named, noting_severed_layers
from vlfix._verify.own_sample import noting_samples
from vlfix._verify.resuming import check_loaded
from vlfix._verify.rollout import RolloutRecord
from vlfix._verify.scoring import call_from_batch, call_of_the_loss, completion_mask, has_pixels, noting_results
from vlfix._verify.sharded_gradients import RecordedPass
from vlfix._verify.state import overridden, same_bookkeeping, same_randomness, steady
from vlfix._verify.verdicts import (
    EVERY_RUN,
    FAILED,
    PASSED,
    Check,
    Verification,
    VerificationError,
    worst_of_ranks,
)
from vlfix._verify.vllm_rollout import noting_other_prompts

_ROLLOUT = "_generate_and_score_completions"


def _unwrapped(model: Module) -> Module:
    while not type(model).__module__.startswith("peft") and "module" in model._modules:
        model = model._modules["module"]
    return model


def _of_all_ranks(results: dict[str, Check]) -> list[Check]:
    return worst_of_ranks(gather_object([list(results.values())]))


class FirstStep:
    """For GRPO and RLOO. Other trainers differ in their hooks, and in how they score."""

    ATTRIBUTE = "_vlfix_first_step"

    def __init__(self, trainer: Trainer, base: Any) -> None:
        self.trainer, self.base, self.on_failure = trainer, base, "raise"
        self.verification = Verification()
        self._record, self._resume = RolloutRecord(1.0), dict[str, Check]()
        self._armed = contextlib.ExitStack()
        self._after_backward: contextlib.ExitStack | None = None
        self._hooks = self._own_hooks() | {"_load_from_checkpoint": self._load_then_check}
        self._stock = {name: getattr(trainer, name) for name in self._hooks}
        self._armed.enter_context(overridden(trainer, **self._hooks, **{self.ATTRIBUTE: self}))
        self._is_done = False

    def _own_hooks(self) -> dict[str, object]:
        return {"training_step": self._step, _ROLLOUT: self._watch_rollout, "compute_loss": self._check_then_compute}

    def _new_record(self) -> RolloutRecord:
        return RolloutRecord(getattr(self.trainer, "temperature", None) or 1.0)

    def _load_then_check(self, folder: str, *args: object, **kwargs: object) -> object:
        result = self._stock["_load_from_checkpoint"](folder, *args, **kwargs)
        if not self._is_done and not (self.trainer.is_deepspeed_enabled or self.trainer.is_fsdp_enabled):
            self._resume = {"resume": check_loaded(_unwrapped(self.trainer.model), folder)}
        return result

    def _step(self, *args: object, **kwargs: object) -> Any:
        try:
            with contextlib.ExitStack() as self._after_backward:
                return self._stock["training_step"](*args, **kwargs)
        finally:
            self._after_backward = None

    @contextlib.contextmanager
    def _recording(self, rows: Sequence[Row]) -> Iterator[None]:
        self._record = record = self._new_record()
        record.has_images, record.unseen_columns = any(map(images_of, rows)), unseen_columns(self.trainer, rows)
        generator = next(module for module in submodules(self.trainer.model) if hasattr(type(module), "_sample"))
        with record.watching(generator), noting_other_prompts(self.trainer, record.other_prompts):
            yield

    def _watch_rollout(self, inputs: Any) -> object:
        if self._is_done or not self.trainer.model.training:
            return self._stock[_ROLLOUT](inputs)
        with self._recording(inputs), noting_samples(self.trainer, self._record.samples):
            batch = self._stock[_ROLLOUT](inputs)
        # The number follows its row through the trainer's shuffling and splitting.
        return batch | {ROW: torch.arange(len(batch["completion_ids"]), device=batch["completion_ids"].device)}

    def _disarm(self) -> None:
        """Removes the hooks."""
        # A wrapper that the user has put over one since then stays, and ours beneath it does nothing.
        self._is_done = True
        later = {
            name: vars(self.trainer)[name] for name, hook in self._hooks.items() if vars(self.trainer)[name] != hook
        }
        self._armed.close()
        vars(self.trainer).update(later)

    def _check_then_compute(self, model: Module, inputs: dict[str, object], *args: object, **kwargs: object) -> object:
        if self._is_done or not self.trainer.model.training:
            return self._stock["compute_loss"](model, inputs, *args, **kwargs)
        self._disarm()
        trainer, policy = self.trainer, _unwrapped(self.trainer.model)
        batches = [inputs, *(getattr(trainer, "_buffered_inputs", None) or ())]
        batch = dict(max(batches, key=self._how_telling))
        rows = inputs.get(ROW)
        for each in batches:
            each.pop(ROW, None)
        is_sharded = trainer.is_deepspeed_enabled or uses_fsdp(model)
        checks, results = self._run_checks(model, batch, is_sharded)
        # The ranks must agree on whether to go on. The real loss could crash, and hide what has been found.
        if any(check.verdict == FAILED for check in _of_all_ranks(results)):
            self._conclude(results)
            return self._stock["compute_loss"](model, inputs, *args, **kwargs)
        severed: list[str] = []
        watched = RecordedPass(policy) if is_sharded and self._after_backward else None
        watching = watched.forward() if watched else noting_severed_layers(policy, severed)
        with watching, noting_results(trainer) as scored:
            loss = self._stock["compute_loss"](model, inputs, *args, **kwargs)
        if severed:
            results["gradients"] = Check("gradients", FAILED, detail=named(severed))
        if scored and results["rollout"].verdict == PASSED:
            results["rollout"] = checks.rollout_in_the_step(results["rollout"], inputs, rows, scored[0])
        if watched:
            self._conclude_after_backward(watched, checks, results, loss)
        else:
            self._conclude(results)
        return loss

    def _how_telling(self, batch: dict[str, Any]) -> tuple[bool, int]:
        """Ranks a micro-batch as evidence: most faults need an image, and many need padding."""
        return has_pixels(batch), int((batch["prompt_ids"] == pad_id(self.trainer)).sum(1).max())

    def _run_checks(self, model: Module, batch: dict[str, object], is_sharded: bool) -> tuple[Checks, dict[str, Check]]:
        policy = _unwrapped(self.trainer.model)
        shares = not {fault.id for fault in registry.faults() if fault.kind == "speed-up"}.isdisjoint(
            in_force(status())
        )
        with same_randomness(self.trainer.accelerator.device), same_bookkeeping(policy):
            call, is_the_loss_call = self._scoring_call(model if is_sharded else policy, batch)
            checks = Checks(self.trainer, policy, call, batch, self._record, is_the_loss_call, is_sharded)
            return checks, {name: run_check(checks, name) for name in (*EVERY_RUN, *["shared"] * shares)} | self._resume

    def _conclude_after_backward(
        self, watched: RecordedPass, checks: Checks, results: dict[str, Check], loss: Tensor
    ) -> None:
        trainer, policy, pending = self.trainer, checks.policy, self._after_backward
        assert pending is not None
        engine = getattr(trainer, "deepspeed", None)
        with same_randomness(trainer.accelerator.device), same_bookkeeping(policy), steady(policy):
            mask = completion_mask(checks.call)
            watched.find_cut_off(loss, lambda: checks.call.run()[0].float().where(mask, 0))

        @pending.push
        def finish(error: object, *_: object) -> None:
            if error is not None:  # the other ranks may never come to the exchange
                return
            try:
                self._conclude(results | {"gradients": watched.verdict(checks.gradient_tolerance)})
            except VerificationError:
                if engine:  # ZeRO-3 cannot gather or save weights that a backward pass still holds
                    engine.empty_partition_cache()
                raise

        pending.enter_context(watched.backward())
        if engine:  # it changes the weights before the training step returns

            def step(*args: object, **kwargs: object) -> Any:
                pending.close()
                return engine.step(*args, **kwargs)

            pending.enter_context(overridden(engine, step=step))

    def _scoring_call(self, model: Module, batch: dict[str, Any]) -> tuple[Call, bool]:
        """Returns a scoring call for this batch, and whether the loss takes its log-probs that way."""
        trainer, call = self.trainer, None
        if not uses_liger(trainer):
            call = call_of_the_loss(trainer, self.base, lambda: self._stock["compute_loss"](model, dict(batch)), model)
        return call or call_from_batch(trainer, self.base, batch, model), bool(call)

    def _conclude(self, results: dict[str, Check]) -> None:
        self.verification.checks, self._record = _of_all_ranks(results), RolloutRecord(1.0)
        conclude(self.verification, self.trainer, self.on_failure)
