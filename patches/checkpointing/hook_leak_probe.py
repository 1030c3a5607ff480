"""The probe of hook-leak."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.families import present
from vlfix._lab.models import build, count_hooks, enable_checkpointing


def _hooks_added(family: str) -> int:
    """Counts the hooks added by switching checkpointing off and on, as TRL does round every rollout."""
    model, counts = build(family), []
    for _ in range(3):
        enable_checkpointing(model)
        counts.append(count_hooks(model))
        (getattr(model, "activation_checkpointing_disable", None) or model.gradient_checkpointing_disable)()
    return counts[-1] - counts[0]


def cases() -> Iterator[Case]:
    for family in present("qwen2_vl", "idefics3", "llava"):
        yield case(_hooks_added, family)
