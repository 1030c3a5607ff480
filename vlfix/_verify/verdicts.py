"""The result of each check, the table, and the error."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from vlfix._engine.report import Report, describe_stack

PASSED, NOT_CHECKED, WARNING, FAILED = "passed", "not checked", "warning", "failed"
_SEVERITY = (NOT_CHECKED, PASSED, WARNING, FAILED)
_SCORING = ("token-type-padding", "token-type-shift", "pixel-routing", "missing-token-types", "stale-positions")
_DECODING: tuple[str, ...] = (
    "rollout-checkpointing",
    "decode-positions",
    "legacy-merging",
    "sliding-cache",
    "uncached-rollout",
)
_DECODING += ("vllm-prompts", "vllm-settings")
CHECKS = {
    "rollout": ("The rollout and the loss give different log-probs", (*_DECODING, *_SCORING, "training-positions")),
    "alone": ("A sample scores differently alone and in its batch", (*_SCORING, "merger-mismatch")),
    "image": ("The completion's log-probs do not depend on the image", ("ignored-images", "pixel-routing")),
    "gradients": ("Gradients are wrong or missing", ("reentrant-gradients", "checkpoint-replay")),
    "reference": ("The reference model disagrees with the policy", ("rotary-precision", *_SCORING)),
    "rotary": ("Rotary frequencies have been rounded", ("rotary-precision",)),
}
"""Each check's complaint, and the known faults that would cause it."""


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


def worst_of_ranks(ranks: Sequence[Sequence[Check]]) -> list[Check]:
    return [max(same, key=lambda c: (_SEVERITY.index(c.verdict), c.figure or 0)) for same in zip(*ranks, strict=True)]


@dataclass
class Verification:
    checks: list[Check] = field(default_factory=list)
    """Empty until the first step has run."""

    def __getitem__(self, name: str) -> Check:
        return {check.name: check for check in self.checks}[name]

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


def explain(checks: Sequence[Check], report: Report) -> str:
    lines = []
    for check in checks:
        complaint, causes = CHECKS[check.name]
        figures = "" if check.figure is None else f" ({check.figure:.2g}, against a tolerance of {check.tolerance:.2g})"
        lines.append(f"{complaint}{figures}. {check.detail}".strip())
        if unpatched := [name for name in causes if report[name].state not in ("applied", "not needed")]:
            lines.append(f"  Known faults that this stack has and that would explain it: {', '.join(unpatched)}.")
            lines.append("  Call vlfix.apply() before building the model.")
        else:
            lines.append("  No known fault explains it. Look at your model, processor and overrides, or report it.")
    return "\n".join([*lines, f"Versions: {describe_stack(report)}"])
