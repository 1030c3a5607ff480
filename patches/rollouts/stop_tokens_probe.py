"""The probe of stop-tokens."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case, gap
from vlfix._lab.families.parts import EOS
from vlfix._lab.steps.written import WrittenStep, script


def _another_stop_token(family: str) -> float:
    """Measures a completion whose last letter is a stop token. It must end there, and not count as truncated."""
    ended = script(7)[:-1]
    step = WrittenStep(family, stops=(EOS, ended[-1]), mask_truncated_completions=True, beta=0.1).run()
    if step.batch["completion_ids"][-1][step.batch["completion_mask"][-1].bool()].tolist() != ended:
        return 1
    return gap(step.seen.reference[7][: len(ended)], step.reference().logps_of(3, ended))


def cases() -> Iterator[Case]:
    yield case(_another_stop_token, "llava")
