"""Checks a run that lacks a fix because its target has moved. The new release may well be right without it."""

import contextlib
import functools
import importlib
from collections.abc import Sequence
from typing import Any

from vlfix._coverage import can_harm_the_run, features_of
from vlfix._engine import selection, stack
from vlfix._engine.patch import Failure
from vlfix._engine.records import Fault, bookkeeping
from vlfix._seams import places
from vlfix._seams.hooks import Hooks, arguments_of_a_step, before_any_update
from vlfix._seams.run import at_event, until_the_end
from vlfix._seams.subject import Subject
from vlfix._seams.towers import kinds_taken
from vlfix._seams.trainers.parts import is_online_dpo
from vlfix._seams.trainers.ranks import from_all_ranks
from vlfix._seams.trainers.specs import find_spec
from vlfix._seams.trainers.state import state_of
from vlfix._seams.upstream import Trainer
from vlfix._verify import arm
from vlfix._verify.verdicts import FAULTS_SEEN

_PATCHED = ("transformers", "trl")


def _check_the_selectors() -> None:
    """A selector that misses the class it expects may miss this model's too, which only that class can show."""
    if stack.newer_than_tested(dict.fromkeys(stack.PACKAGES) | {"transformers": stack.version_of("transformers")}):
        for module in selection.expected_modules():
            with contextlib.suppress(ImportError):
                importlib.import_module(module)


def _is_of_another_family(failure: Failure, trainer: Trainer) -> bool:
    homes = {cls.__module__ for cls in Subject.of(trainer).classes}
    return failure.module.startswith("transformers.models.") and failure.module not in homes


def _can_matter(fault: Fault, failure: Failure, trainer: Trainer) -> bool:
    # A library that rewrites the trainer, as Unsloth does, may have fixes of its own. `_outside` looks at its run.
    if not failure.moved_in or fault.kind in ("waste", "speed-up"):
        return False
    if is_online_dpo(trainer) and fault.id in FAULTS_SEEN:  # `harms` asks GRPO, which carries more of a model's inputs
        return True
    # Whom a fault harms is often told by the very selector that has missed.
    return failure.module.startswith("transformers.models.") or can_harm_the_run(fault, trainer)


def _what_moved(failures: Sequence[Failure]) -> str:
    packages = dict.fromkeys(f"{each.moved_in} {stack.version_of(str(each.moved_in))}" for each in failures)
    reasons = dict.fromkeys(each.reason for each in failures)
    return f"In {' and '.join(packages)}, {'; '.join(reasons)}, so vlfix lacks fixes that this run may need."


def _way_past(faults: Sequence[Fault]) -> str:
    ids = sorted({fault.id for fault in faults})
    return f"Upgrade vlfix, or install a release that it has been tested on. To go on regardless, pass skip={ids}."


def _stop(trainer: Trainer, faults: Sequence[Fault], verdict: str) -> None:
    effects = " ".join(dict.fromkeys(f"{fault.id}: {fault.effect}" for fault in faults))
    raise ValueError(f"vlfix: {state_of(trainer).what_moved} {verdict} {effects} {_way_past(faults)}")


def _look_for_evidence(
    trainer: Trainer, faults: Sequence[Fault], micro_batches: list[Any], stock: Any, *args: Any, **kwargs: Any
) -> object:
    """Runs a micro-batch. After a step's last, it stops the run if that step shows one of these faults."""
    given = arguments_of_a_step(args, kwargs)
    inputs = given.get("inputs")
    micro_batches.append((dict(inputs) if isinstance(inputs, dict) else inputs, given.get("num_items_in_batch")))

    def end(_: bool) -> None:
        if trainer.accelerator.sync_gradients:
            step, micro_batches[:] = list(micro_batches), []
            shown = from_all_ranks(trainer, [fault.id for fault in faults if fault.evidence(trainer, step)])  # type: ignore[misc]
            if shown:
                _stop(trainer, [fault for fault in faults if fault.id in shown], "This step shows the fault.")

    with before_any_update(trainer, end):
        return stock(*args, **kwargs)


def _check_a_run_without_its_fixes(trainer: Trainer) -> None:
    state, spec, has_a_tower = state_of(trainer), find_spec(trainer), bool(kinds_taken(trainer.model))
    state.what_moved, is_resumed = "", trainer.state.global_step > 0
    if has_a_tower:
        _check_the_selectors()
    lost = selection.begin_training(spec.name if spec else type(trainer).__name__, features_of(trainer, is_resumed))
    lost = [(fault, failure) for fault, failure in lost if has_a_tower and _can_matter(fault, failure, trainer)]
    if not lost:
        return
    state.what_moved = _what_moved([failure for _, failure in lost])
    silent = [
        fault
        for fault, failure in lost
        if fault.kind == "wrong" and failure.moved_in in _PATCHED and not _is_of_another_family(failure, trainer)
    ]
    if unseen := [fault for fault in silent if fault.id not in FAULTS_SEEN and not fault.evidence]:
        _stop(trainer, unseen, "No check can show whether this release still has the fault.")
    step = arm(trainer)
    step.way_past = _way_past([fault for fault, _ in lost])
    step.must_check = any(fault.id in FAULTS_SEEN for fault in silent)
    if is_resumed:
        newest = f"{trainer.args.output_dir}/checkpoint-{trainer.state.global_step}"
        step.check_the_resume(newest if state.resumed_from in (None, True) else str(state.resumed_from))
    if with_evidence := list({fault.id: fault for fault in silent if fault.evidence}.values()):
        hook = functools.partial(_look_for_evidence, trainer, with_evidence, [])
        until_the_end(trainer).callback(Hooks(trainer, training_step=hook).remove)


RECORD = bookkeeping(
    "the check for moved targets",
    at_event("on_train_begin", _check_a_run_without_its_fixes, places.Run.MOVED_TARGETS),
)
