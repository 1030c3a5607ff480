"""Stops a run whose trainer goes round a fix, if its first step shows that very fault.

It acts unasked, so it goes by exact evidence in the loss's inputs, and makes no pass of its own without that.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from vlfix._engine.report import FaultStatus
from vlfix._seams.models import token_id
from vlfix._seams.run import until_the_end
from vlfix._seams.upstream import Module, Trainer
from vlfix._verify.calls import ModelCall, media_in
from vlfix._verify.checks import Checks
from vlfix._verify.evidence import are_misplaced
from vlfix._verify.examination import Examination
from vlfix._verify.first_step import FirstStep
from vlfix._verify.passes import ExtraPasses
from vlfix._verify.policy import Policy
from vlfix._verify.verdicts import FAILED, PASSED, Check
from vlfix._verify.watch import watching_the_loss

_SIGNS = {
    "token types": ("token-type-shift", "token-type-padding", "prompt-padding"),
    "pads": ("prompt-padding", "token-type-padding"),
}
"""What may be seen, and the faults that it would show."""


class _Signs(Examination):
    def __init__(self, policy: Policy, signs: Sequence[str]) -> None:
        super().__init__(policy)
        self._signs, self._has_looked_closer = signs, False

    @contextlib.contextmanager
    def micro_batch(self, inputs: object) -> Iterator[None]:
        self._calls = []
        with watching_the_loss(self.policy, self._look_for_signs):
            yield
        self._calls = []

    def _look_for_signs(self, call: ModelCall) -> None:
        self._calls.append(call)
        if self._has_looked_closer or (self.policy.is_in_lockstep and len(self._calls) > 1):
            return
        passes, image_id = ExtraPasses(self.policy, call), token_id(self.policy.core.config, "image")
        has_sign = {
            "token types": bool(media_in(call.inputs) and are_misplaced(call.inputs, image_id)),
            "pads": any("pad tokens" in span.complaint for span in passes.spans),
        }
        if any(self.policy.of_each_rank(any(has_sign.get(sign) for sign in self._signs))):
            self._has_looked_closer = True
            check = Checks(passes, self.rollouts).run("alone")
            sign = "token types" if "token_type_ids" in check.detail else "pads"
            if check.verdict == FAILED and check.figure is None and sign in self._signs:
                self.note(Check(sign, FAILED, detail=check.detail))

    def finish(self, reference: Module | None = None, obstacle: str | None = None) -> list[Check]:
        return [self.results.get(sign, Check(sign, PASSED)) for sign in self._signs]


class _Sentry(FirstStep):
    _makes_every_check = False

    def __init__(self, trainer: Trainer, causes: dict[str, list[FaultStatus]]) -> None:
        super().__init__(trainer, "raise")
        self._causes = causes

    def _own_hooks(self) -> dict[str, Callable[..., object]]:
        return {"training_step": self._step}

    def _begin(self, policy: Policy, inputs: object) -> Examination:
        return _Signs(policy, list(self._causes))

    def _tell(self, policy: Policy) -> None:
        for check in [check for check in self.verification.checks if check.verdict == FAILED]:
            causes = self._causes[check.name]
            raise ValueError(
                f"vlfix: {check.detail} This trainer goes round the fix for that "
                f"({'; '.join(dict.fromkeys(cause.reason for cause in causes))}). Have that method call super(), or "
                f"correct the inputs in it. To go on regardless, pass skip={[cause.id for cause in causes]}."
            )


def stop_at_their_signs(trainer: Trainer, left_open: Sequence[FaultStatus]) -> None:
    causes = {sign: [entry for entry in left_open if entry.id in ids] for sign, ids in _SIGNS.items()}
    if causes := {sign: entries for sign, entries in causes.items() if entries}:
        until_the_end(trainer).callback(_Sentry(trainer, causes).disarm)
