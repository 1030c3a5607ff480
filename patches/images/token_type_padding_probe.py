"""The probe of token-type-padding."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case, gap
from vlfix._lab.families import present
from vlfix._lab.samples import takes_kinds
from vlfix._lab.training import RecordingTrainer


def _padded_right(family: str) -> float:
    """Measures a run against the same one padded on the left, so that a second BOS shifts both alike."""
    right, trainer = RecordingTrainer(family).run(), RecordingTrainer(family)
    trainer.processing_class.tokenizer.padding_side = "right"
    found = trainer.run().loss_logps
    return max(gap(found[tokens], logps) for tokens, logps in right.loss_logps.items())


def cases() -> Iterator[Case]:
    for family in [*filter(takes_kinds, present("qwen3_vl")), "gemma3"]:
        yield case(_padded_right, family)
