"""Steps into any trainer's first optimizer step, examines its micro-batches, and steps out again."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from vlfix._seams.hooks import Hooks, arguments_of_a_step, before_any_update
from vlfix._seams.trainers.rows import Row, rows_of
from vlfix._seams.trainers.state import state_of
from vlfix._seams.upstream import Module, Trainer
from vlfix._verify.collating import collate_some_rows
from vlfix._verify.conclusion import conclude
from vlfix._verify.copies import check_the_copies
from vlfix._verify.examination import Examination
from vlfix._verify.online import Online
from vlfix._verify.policy import Policy, of_all_ranks, wrappers_of
from vlfix._verify.resuming import check_loaded
from vlfix._verify.verdicts import FAILED, Check, Verification, VerificationError, worst


def policy_of(trainer: Trainer, model: Module) -> Policy:
    processor = vars(trainer).get("processing_class") or vars(trainer).get("tokenizer")
    temperature = getattr(trainer, "temperature", None)
    temperature = temperature if isinstance(temperature, int | float) and temperature > 0 else 1.0
    is_known = temperature == 1 or hasattr(trainer, "num_iterations")  # GRPO and RLOO
    return Policy(model, processor, temperature, str(trainer.accelerator.mixed_precision), is_known)


def rows_in(inputs: object) -> list[Row]:
    """Returns the dataset's rows, where a trainer is given those and not tensors."""
    if isinstance(inputs, Mapping):
        return rows_of(inputs) if isinstance(inputs.get("prompt"), list) else []
    return list(inputs) if isinstance(inputs, list) and all(isinstance(row, Mapping) for row in inputs) else []


def obstacle_in(trainer: Trainer, policy: Policy) -> str | None:
    config = getattr(trainer.accelerator, "parallelism_config", None)
    sizes = [getattr(config, name, None) for name in ("cp_size", "sp_size", "tp_size")]
    sizes += [getattr(owner, "sequence_parallel_size", None) for owner in (trainer.args, vars(trainer).get("template"))]
    is_spread = any(isinstance(size, int) and size > 1 for size in sizes)
    return "each pass is spread over several ranks" if is_spread else policy.obstacle


class FirstStep:
    _makes_every_check = True

    def __init__(self, trainer: Trainer, on_failure: str) -> None:
        self.trainer, self.on_failure, self.verification = trainer, on_failure, Verification()
        self._examination: Examination | None = None
        self._resume: list[Check] = []
        self.is_done = False
        self.way_past = ""
        """For a run that lacks some fixes: how to go on without them."""
        self.must_check = False
        """Only these checks can show what those fixes are for, so a run on which none can be made stops."""
        self._hooks = Hooks(trainer, **self._own_hooks())

    def _own_hooks(self) -> dict[str, Callable[..., object]]:
        return {"training_step": self._step, "train": self._train, "_load_from_checkpoint": self._load}

    def _begin(self, policy: Policy, inputs: object) -> Examination:
        examination = Examination(policy, Online(self.trainer))
        examination.arrival.rows = rows_in(inputs)
        if not obstacle_in(self.trainer, policy) and policy.sees_images and not examination.arrival.rows:
            examination.arrival.collated = collate_some_rows(self.trainer)
        return examination

    def disarm(self) -> None:
        self.is_done = True
        self._hooks.remove()

    def _tell(self, policy: Policy) -> None:
        if self.must_check and self.on_failure == "raise" and (reason := self.verification.why_unchecked()):
            moved = state_of(self.trainer).what_moved
            raise VerificationError(f"vlfix: {moved} It cannot be checked, since {reason}. {self.way_past}")
        conclude(self.verification, policy, self.trainer, self.on_failure, self.way_past)

    def _load(self, stock: Any, folder: str, *args: object, **kwargs: object) -> object:
        result = stock(folder, *args, **kwargs)
        self.check_the_resume(folder)
        return result

    def check_the_resume(self, folder: str) -> None:
        if not (self.trainer.is_deepspeed_enabled or self.trainer.is_fsdp_enabled):
            self._resume = [check_loaded(wrappers_of(self.trainer.model)[-1], folder)]

    def _train(self, stock: Any, *args: object, **kwargs: object) -> object:
        result = stock(*args, **kwargs)
        if not self.is_done:
            self._examination = self._examination or Examination(policy_of(self.trainer, self.trainer.model))
            self._conclude("train() ended without a call to training_step")
        return result

    def _step(self, stock: Any, *args: Any, **kwargs: Any) -> object:
        trainer = self.trainer
        given = arguments_of_a_step(args, kwargs)
        model, inputs = given.get("model", trainer.model), given.get("inputs")
        if self._examination is None:
            self._examination = self._begin(policy := policy_of(trainer, model), inputs)
            obstacle = obstacle_in(trainer, policy)
            has_labels_to_check = self._makes_every_check and policy.is_an_encoder_decoder
            if obstacle and not (has_labels_to_check and obstacle == policy.obstacle):
                self._conclude(obstacle)
                return stock(*args, **kwargs)
        try:
            with contextlib.ExitStack() as watching:
                watching.enter_context(self._examination.micro_batch(inputs))
                if self._examination.online:
                    watching.enter_context(self._examination.online.watching(rows_in(inputs)))

                def end(changes_weights: bool) -> None:
                    watching.close()
                    self._end_micro_batch(changes_weights)

                with before_any_update(trainer, end):
                    return stock(*args, **kwargs)
        except Exception as error:
            # What has been found may be the cause. Other ranks may never come to an exchange.
            if not self.is_done and self._has_failed() and trainer.accelerator.num_processes == 1:
                self._conclude()
            self._name_what_moved(error)
            raise

    def _name_what_moved(self, error: Exception) -> None:
        """Keeps the error's type and its text, since `auto_find_batch_size` and scripts go by those."""
        moved, is_plain = state_of(self.trainer).what_moved, [type(each) for each in error.args] == [str]
        if moved and is_plain and not str(error).startswith("vlfix") and "out of memory" not in str(error):
            error.args = (f"vlfix: {moved} That may be why its first step failed: {error.args[0]}",)

    def _has_failed(self) -> bool:
        found = [*self._resume, *(self._examination.results.values() if self._examination else ())]
        has_wrong_labels = self._examination is not None and self._examination.labels.has_failed
        return has_wrong_labels or any(check.verdict == FAILED for check in found)

    def _end_micro_batch(self, changes_weights: bool) -> None:
        if changes_weights or self.trainer.accelerator.sync_gradients or any(of_all_ranks(self._has_failed())):
            self._conclude(is_reduced=changes_weights or self.trainer.accelerator.sync_gradients)

    def _conclude(self, obstacle: str | None = None, is_reduced: bool = False) -> None:
        examination, self._examination = self._examination, None
        assert examination is not None
        self.disarm()
        if is_reduced:
            examination.labels.end_the_step(of_all_ranks)
        of_this_rank = [*examination.finish(getattr(self.trainer, "ref_model", None), obstacle), *self._resume]
        if self._makes_every_check and self.trainer.accelerator.num_processes > 1 and not obstacle:
            of_this_rank.append(check_the_copies(examination.policy, is_reduced))
        self.verification.checks = [worst(same) for same in zip(*of_all_ranks(of_this_rank), strict=False)]
        self._tell(examination.policy)
