"""Decides which of a step's calls to check, and keeps each check's worst result."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch

from vlfix._engine import registry
from vlfix._engine.report import in_force
from vlfix._engine.selection import status
from vlfix._seams.autocast import with_detached_casts
from vlfix._seams.upstream import Module
from vlfix._verify.arrival import Arrival, noting_detached_parts
from vlfix._verify.attention import kernels_in_use
from vlfix._verify.calls import ModelCall, media_in, scores_in
from vlfix._verify.checks import Checks
from vlfix._verify.gradients import named
from vlfix._verify.labels import Labels
from vlfix._verify.online import Online
from vlfix._verify.passes import ExtraPasses
from vlfix._verify.policy import Policy
from vlfix._verify.precision import check_rotary
from vlfix._verify.rollout import Rollouts
from vlfix._verify.sharded_gradients import RecordedPass
from vlfix._verify.verdicts import EVERY_RUN, FAILED, NOT_CHECKED, PASSED, Check, at_most, worst
from vlfix._verify.watch import watching_the_loss

_WORTH_ANOTHER_LOOK = {
    "call": ("rollout", "alone", "image", "gradients", "reference", "attention", "shared"),
    "scored token": ("rollout", "alone", "image", "gradients", "reference", "attention", "shared"),
    "media": ("rollout", "alone", "image", "gradients", "attention"),
    "padding": ("rollout", "alone"),
    "turn": ("rollout",),
    "later turn": ("rollout",),
}
"""What a call may be the first to have, and the checks that are then made on it."""


class Examination:
    def __init__(self, policy: Policy, online: Online | None = None) -> None:
        self.policy, self.online, self.rollouts = policy, online, Rollouts()
        self.arrival = Arrival(policy, self.rollouts, online.trainer if online else None)
        self.labels = Labels(policy)
        self.results: dict[str, Check] = {}
        speedups = {fault.id for fault in registry.faults() if fault.kind == "speed-up"}
        self._names = [*EVERY_RUN, *["attention"] * bool(kernels_in_use(policy.core))]
        self._names += ["shared"] * bool(speedups.intersection(in_force(status())))
        self._seen: set[str] = set()
        self._calls: list[ModelCall] = []
        self._recorded: tuple[RecordedPass, float] | None = None
        self._pending = contextlib.ExitStack()

    def note(self, check: Check) -> None:
        self.results[check.name] = worst([self.results.get(check.name, check), check])

    @contextlib.contextmanager
    def micro_batch(self, inputs: object) -> Iterator[None]:
        """Watches one micro-batch, from its rollout to the end of its backward pass."""
        self._calls, detached = [], list[str]()
        with contextlib.ExitStack() as self._pending:
            if not self.policy.obstacle:
                self._pending.enter_context(self.rollouts.watching(self.policy))
                self._pending.enter_context(watching_the_loss(self.policy, self._look_at))
            if not self.policy.obstacle and not self.policy.is_sharded:
                self._pending.enter_context(noting_detached_parts(self.policy, detached))
            self._pending.enter_context(self.labels.watching(inputs))
            yield
        self.arrival.end_micro_batch(inputs)
        if detached and self._calls and all(call.has_embeddings for call in self._calls) and not self.rollouts.calls:
            self.note(Check("gradients", FAILED, detail=named(detached)))
        if self._recorded:
            (recorded, tolerance), self._recorded = self._recorded, None
            self.note(recorded.verdict(tolerance))
        self._calls = []

    def look_at_a_batch(self, call: ModelCall) -> None:
        """Checks a call that no step is about to make."""
        self._check(call)
        self.arrival.end_micro_batch(None)

    def _traits(self, passes: ExtraPasses) -> set[str]:
        turns = 0 if "later turn" in self._seen else max(map(len, map(passes.matches, passes.spans)), default=0)
        has_padding = any(len(span.columns) < passes.call.shape[1] for span in passes.spans)
        found = {"media": media_in(passes.call.inputs), "padding": has_padding, "turn": turns, "later turn": turns > 1}
        found["scored token"] = bool(passes.targets)  # every completion may be masked
        return {"call", *(trait for trait, value in found.items() if value)}

    def _check(self, call: ModelCall) -> tuple[Checks, list[str]] | None:
        """Makes the checks for which this call has something new, and returns their names."""
        self.arrival.see(call)
        self._calls.append(call)
        # The extra passes empty autocast's cache, and so would mend this for the one step that is checked.
        if torch.is_grad_enabled() and (detached := with_detached_casts(self.policy.model)):
            cause = "A pass without gradients has cast them, earlier in the same autocast block."
            self.note(Check("gradients", FAILED, detail=f"{named(detached)} {cause}"))
        if self.policy.is_in_lockstep and len(self._calls) > 1:  # only the first is sure to be made on every rank
            return None
        passes = ExtraPasses(self.policy, call, self.rollouts.turns, self.rollouts.pads)
        new = set[str]().union(*self.policy.of_each_rank(self._traits(passes))) - self._seen
        self._seen |= new
        names = [name for name in self._names if any(name in _WORTH_ANOTHER_LOOK[trait] for trait in new)]
        checks = Checks(passes, self.rollouts, self.online, self.arrival.has_media_in_every_row)
        for name in names:
            self.note(checks.run(name))
        return (checks, names) if names else None

    def _look_at(self, call: ModelCall) -> Callable[[object], None] | None:
        if (checked := self._check(call)) is None or (tolerance := checked[0].tolerance_of_the_real_pass()) is None:
            return None
        (checks, names), recorded = checked, None
        if self.policy.is_sharded and "gradients" in names and not self._recorded:
            recorded = RecordedPass(self.policy)
            self._recorded = recorded, checks.passes.gradient_tolerance
            self._pending.enter_context(recorded.watching())
        return functools.partial(self._look_at_the_output, checks, tolerance, recorded)

    def _look_at_the_output(
        self, checks: Checks, tolerance: float, recorded: RecordedPass | None, output: object
    ) -> None:
        """Compares the step's own pass, which takes gradients, with the extra one on which the checks were made."""
        passes = checks.passes
        figure = passes.gap(scores_in(self.policy, passes.call, output, passes.targets_in_the_loss))
        name = "rollout" if self.rollouts.calls else "alone"
        if not figure <= tolerance and self.results[name].verdict != FAILED:
            detail = "The step's own pass differs from the same call without gradients."
            self.note(at_most(name, figure, tolerance, detail))
        if recorded:
            recorded.find_cut_off(output, checks.batch_logps)

    def finish(self, reference: Module | None = None, obstacle: str | None = None) -> list[Check]:
        """Returns a result for every check, with the reason for each that was not made."""
        if self._seen and (complaint := self.arrival.complaint()):
            self.results["image"] = Check("image", FAILED, detail=complaint)
        elif (image := self.results.get("image")) and image.verdict == PASSED and self.arrival.collated.obstacle:
            detail = f"the dataset's media were not followed: {self.arrival.collated.obstacle}"
            self.results["image"] = Check("image", PASSED, image.figure, image.tolerance, detail)
        self.note(check_rotary(self.policy.model, reference))
        reason = (
            obstacle or self.policy.obstacle or "the step made no call to the model with gradients and whole sequences"
        )
        names = dict.fromkeys([*self._names, *self.results])
        found = [self.results.get(name) or Check(name, NOT_CHECKED, detail=reason) for name in names]
        return [*found, *self.labels.checks()]
