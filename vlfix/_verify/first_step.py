"""Steps into the trainer's first training step, runs the checks, and steps out again."""

import contextlib
import sys
from typing import Any

import torch
from accelerate.utils import gather_object

from vlfix._engine.messages import is_first_rank, warn
from vlfix._engine.selection import status
from vlfix._seams.models import Module, Tensor, submodules
from vlfix._seams.trainers.adapters import uses_fsdp
from vlfix._seams.trainers.rows import images_of
from vlfix._verify.checks import ROW, Checks, run_one
from vlfix._verify.gradients import named, noting_severed_layers
from vlfix._verify.rollout import RolloutRecord
from vlfix._verify.scoring import call_from_batch, call_of_the_loss, completion_mask, has_pixels, noting_results
from vlfix._verify.sharded_gradients import RecordedPass
from vlfix._verify.state import overridden, same_bookkeeping, same_randomness, steady
from vlfix._verify.verdicts import (
    CHECKS,
    FAILED,
    PASSED,
    WARNING,
    Check,
    Verification,
    VerificationError,
    explain,
    worst_of_ranks,
)
from vlfix._verify.vllm_rollout import noting_other_prompts


def _unwrapped(model: Module) -> Module:
    while not type(model).__module__.startswith("peft") and "module" in model._modules:
        model = model._modules["module"]
    return model


def _of_all_ranks(own: dict[str, Check]) -> list[Check]:
    return worst_of_ranks(gather_object([list(own.values())]))


class FirstStep:
    ATTRIBUTE = "_vlfix_first_step"

    def __init__(self, trainer: Any, base: type) -> None:
        self.trainer, self.base, self.on_failure = trainer, base, "raise"
        self.verification = Verification()
        self._record, self._data_has_images = RolloutRecord(1.0), False
        self._generate, self._compute_loss = trainer._generate_and_score_completions, trainer.compute_loss
        self._training_step = trainer.training_step
        self._armed = contextlib.ExitStack()
        self._after_backward: contextlib.ExitStack | None = None
        self._hooks = {
            "training_step": self._step,
            "_generate_and_score_completions": self._watch_rollout,
            "compute_loss": self._check_then_compute,
        }
        self._armed.enter_context(overridden(trainer, **self._hooks, **{self.ATTRIBUTE: self}))
        self._is_done = False

    def _step(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with contextlib.ExitStack() as self._after_backward:
                return self._training_step(*args, **kwargs)
        finally:
            self._after_backward = None

    def _watch_rollout(self, inputs: Any) -> Any:
        if self._is_done or not self.trainer.model.training:
            return self._generate(inputs)
        self._data_has_images = any(map(images_of, inputs))
        self._record = RolloutRecord(getattr(self.trainer, "temperature", None) or 1.0)
        generator = next(module for module in submodules(self.trainer.model) if hasattr(type(module), "_sample"))
        with self._record.watching(generator), noting_other_prompts(self.trainer, self._record.other_prompts):
            batch = self._generate(inputs)
        # The number follows its row through the trainer's shuffling and splitting.
        return batch | {ROW: torch.arange(len(batch["completion_ids"]), device=batch["completion_ids"].device)}

    def _disarm(self) -> None:
        """A wrapper that the user has put over ours since then stays, and ours beneath it does nothing."""
        self._is_done = True
        later = {
            name: vars(self.trainer)[name] for name, hook in self._hooks.items() if vars(self.trainer)[name] != hook
        }
        self._armed.close()
        vars(self.trainer).update(later)

    def _check_then_compute(self, model: Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_done or not self.trainer.model.training:
            return self._compute_loss(model, inputs, *args, **kwargs)
        self._disarm()
        trainer, policy = self.trainer, _unwrapped(self.trainer.model)
        batches = [inputs, *(getattr(trainer, "_buffered_inputs", None) or ())]
        batch = dict(next(filter(has_pixels, batches), inputs))
        rows = inputs.get(ROW)
        for each in batches:
            each.pop(ROW, None)
        is_sharded = trainer.is_deepspeed_enabled or uses_fsdp(model)
        with same_randomness(trainer.accelerator.device), same_bookkeeping(policy):
            checks = self._checks(model if is_sharded else policy, policy, batch, is_sharded)
            results = {name: run_one(checks, name) for name in CHECKS}
        # The ranks must agree on whether to go on. The real loss could crash, and hide what has been found.
        if any(check.verdict == FAILED for check in _of_all_ranks(results)):
            self._conclude(results)
            return self._compute_loss(model, inputs, *args, **kwargs)
        severed: list[str] = []
        watched = RecordedPass(policy) if is_sharded and self._after_backward else None
        watching = watched.forward() if watched else noting_severed_layers(policy, severed)
        with watching, noting_results(trainer) as scored:
            loss = self._compute_loss(model, inputs, *args, **kwargs)
        if severed:
            results["gradients"] = Check("gradients", FAILED, detail=named(severed))
        if scored and results["rollout"].verdict == PASSED:
            results["rollout"] = checks.rollout_in_the_step(results["rollout"], inputs, rows, scored[0])
        if watched:
            self._conclude_after_backward(watched, checks, results, loss)
        else:
            self._conclude(results)
        return loss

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
        def conclude(error: Any, *_: Any) -> None:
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

            def step(*args: Any, **kwargs: Any) -> Any:
                pending.close()
                return engine.step(*args, **kwargs)

            pending.enter_context(overridden(engine, step=step))

    def _checks(self, model: Module, policy: Module, batch: dict[str, Any], is_sharded: bool) -> Checks:
        trainer, call = self.trainer, None
        if not (getattr(trainer, "use_liger_loss", False) or getattr(trainer, "use_liger_kernel", False)):
            call = call_of_the_loss(trainer, self.base, lambda: self._compute_loss(model, dict(batch)), model)
        chosen = call or call_from_batch(trainer, self.base, batch, model)
        return Checks(trainer, policy, chosen, batch, self._record, self._data_has_images, bool(call), is_sharded)

    def _conclude(self, own: dict[str, Check]) -> None:
        self.verification.checks = checks = _of_all_ranks(own)
        self._record = RolloutRecord(1.0)
        if is_first_rank():
            print(f"vlfix: the first step\n{self.verification}", file=sys.stderr, flush=True)
        failed, doubtful = ([check for check in checks if check.verdict == verdict] for verdict in (FAILED, WARNING))
        if doubtful:
            warn(f"{explain(doubtful, status())}\nThat is fine if the reference is meant to differ.")
        if failed and self.on_failure == "raise":
            raise VerificationError(f"vlfix: this run would not train correctly.\n{explain(failed, status())}", checks)
        if failed:
            warn(f"this run will not train correctly.\n{explain(failed, status())}")
