"""The probe of token-type-padding."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case, gap
from vlfix._lab.families import present
from vlfix._lab.samples import takes_kinds
from vlfix._lab.steps.written import WrittenStep


def _padded_right(family: str) -> float:
    """Measures a run against the same one padded on the left, so that a second BOS shifts both alike."""
    right, step = WrittenStep(family).run(), WrittenStep(family)
    step.trainer.processing_class.tokenizer.padding_side = "right"
    found = step.run().seen.loss
    return max(gap(found[draw], logps) for draw, logps in right.seen.loss.items())


def cases() -> Iterator[Case]:
    for family in [*filter(takes_kinds, present("qwen3_vl")), "gemma3"]:
        yield case(_padded_right, family)
