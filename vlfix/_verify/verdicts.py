"""The result of each check, the table, and the error."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from vlfix._engine.report import Report, describe_stack, in_force

PASSED, NOT_CHECKED, WARNING, FAILED = "passed", "not checked", "warning", "failed"
_SEVERITY = (NOT_CHECKED, PASSED, WARNING, FAILED)
_SCORING = (
    "token-type-padding token-type-shift pixel-routing missing-token-types stale-positions dropped-inputs "
    "prefix-attention left-padding image-numbering batch-statistics fused-head mixed-tiles"
)
_DECODING = (
    "rollout-checkpointing decode-positions legacy-merging sliding-cache uncached-rollout training-positions "
    "shared-keys dropped-video inline-pictures vllm-prompts vllm-settings vllm-stale-features "
    "vllm-tower-adapter several-returns edited-images masked-images image-options"
)
EVERY_RUN = ("rollout", "alone", "image", "gradients", "reference", "rotary")
CHECKS = {
    "rollout": ("The rollout and the loss give different log-probs", f"{_DECODING} {_SCORING}"),
    "alone": (
        "A sample scores differently alone and in its batch",
        f"{_SCORING} prompt-padding merger-mismatch tower-attention padded-images dropped-video "
        "packed-samples packed-overlays packed-cache image-attention",
    ),
    "image": (
        "The image does not reach the completion's log-probs as it should",
        "ignored-images unseen-columns pixel-routing inline-pictures patch-positions dropped-video offline-media",
    ),
    "attention": (
        "The attention in use and eager attention disagree, and either may be the wrong one",
        "tower-attention packed-samples sound-mask",
    ),
    "labels": ("The step trains on other tokens than it should", "placeholder-labels"),
    "loss": ("The model's loss is not the cross-entropy of its logits", "model-loss"),
    "gradients": (
        "Gradients are wrong or missing",
        "reentrant-gradients checkpoint-replay detached-casts checkpointing-settings zero-recorded-states",
    ),
    "ranks": ("The ranks would step on different gradients", "unused-tower"),
    "reference": ("The reference model disagrees with the policy", f"rotary-precision {_SCORING}"),
    "rotary": ("Rotary frequencies have been rounded", "rotary-precision"),
    "shared": ("The speed-ups change the result; turn them off, and report it", ""),
    "resume": ("Trained weights of the checkpoint were not loaded", "resume-weights"),
}
"""Each check's complaint, and the known faults that would cause it."""
FAULTS_SEEN = {name for _, causes in CHECKS.values() for name in causes.split()}


class CannotCheck(Exception):
    """Its text says why."""


@dataclass(frozen=True)
class Check:
    name: str
    verdict: str
    figure: float | None = None
    tolerance: float | None = None
    """The most that the figure may be; for `image`, the least."""
    detail: str = ""


def at_most(name: str, figure: float, tolerance: float, detail: str = "", otherwise: str = FAILED) -> Check:
    return Check(name, PASSED if figure <= tolerance else otherwise, figure, tolerance, detail)


def worst(results: Sequence[Check]) -> Check:
    """Returns the worst of one check's results, on several calls or ranks."""
    return max(results, key=lambda c: (_SEVERITY.index(c.verdict), (c.figure or 0) * (-1 if c.name == "image" else 1)))


@dataclass
class Verification:
    checks: list[Check] = field(default_factory=list)
    """Empty until the first step has run."""
    unpatched: list[str] = field(default_factory=list)
    """Known silent faults that can harm this model on this stack, and are not patched."""

    def __getitem__(self, name: str) -> Check:
        return {check.name: check for check in self.checks}[name]

    def why_unchecked(self) -> str | None:
        """Returns the reason, if none of the checks that take a pass was made."""
        is_unchecked = all(self[name].verdict == NOT_CHECKED for name in ("rollout", "alone", "image", "gradients"))
        return self["gradients"].detail if is_unchecked else None

    def __str__(self) -> str:
        def number(value: float | None, sign: str = "") -> str:
            return "" if value is None else f"{sign}{value:.2g}"

        rows = [("check", "figure", "tolerance", "verdict")]
        for check in self.checks:
            tolerance = number(check.tolerance, "> " if check.name == "image" else "<= ")
            rows.append(
                (check.name, number(check.figure), tolerance, ": ".join(filter(None, (check.verdict, check.detail))))
            )
        return "\n".join(f"{name:11}{figure:10}{tolerance:11}{verdict}" for name, figure, tolerance, verdict in rows)


class VerificationError(Exception):
    """The first step would not have trained correctly. No weight has changed."""

    def __init__(self, message: str, checks: Sequence[Check] = ()) -> None:
        super().__init__(message)
        self.checks = list(checks)


def how_to_patch(names: Sequence[str], report: Report) -> str:
    """A fix that has failed, or that the trainer goes round, has had a warning of its own."""
    skipped = [report[name] for name in names if report[name].state == "skipped"]
    if not in_force(report):
        return "Call vlfix.apply() before building the model." if skipped else ""
    return "Take them out of `skip` and VLFIX_SKIP, or add them to `only`." if skipped else ""


def explain(checks: Sequence[Check], report: Report, suspects: Sequence[str]) -> str:
    """Words the failed checks for the user. `suspects` are the unpatched faults that can harm this model."""
    lines = []
    for check in checks:
        complaint, causes = CHECKS[check.name]
        figures = "" if check.figure is None else f" ({check.figure:.2g}, against a tolerance of {check.tolerance:.2g})"
        lines.append(f"{complaint}{figures}. {check.detail}".strip())
        if unpatched := [name for name in causes.split() if name in suspects]:
            lines.append(f"  Known faults that this stack has and that would explain it: {', '.join(unpatched)}.")
            lines += [f"  {advice}"] if (advice := how_to_patch(unpatched, report)) else []
        elif check.figure is not None or check.name not in ("image", "labels"):
            lines.append("  No known fault explains it. Look at your model, processor and overrides, or report it.")
    return "\n".join([*lines, f"Versions: {describe_stack(report)}"])
