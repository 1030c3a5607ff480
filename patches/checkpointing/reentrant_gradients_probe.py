"""The probe of reentrant-gradients."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case, relative_gap
from vlfix._lab.families import MAIN, present
from vlfix._lab.models import backward, build, enable_checkpointing, logits, train_only
from vlfix._lab.samples import padded, two_prompts
from vlfix._lab.steps.batches import reentrant_error


def _reentrant(family: str) -> float:
    batch = padded(two_prompts(family))
    model = train_only(build(family), towers=True)
    right = backward(model, logits(model, batch)[:, -3:])
    model = train_only(build(family), towers=True)
    enable_checkpointing(model, reentrant=True)
    model.enable_input_require_grads()
    return relative_gap(backward(model, logits(model, batch)[:, -3:]), right)


def cases() -> Iterator[Case]:
    for family in present(*MAIN):
        yield case(_reentrant, family)
    for family in present("gemma4", "llava_onevision1_5"):
        yield case(reentrant_error, family, name="containers")
