"""The probe of stop-tokens."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case, gap
from vlfix._lab.families.parts import EOS
from vlfix._lab.models import build
from vlfix._lab.training import RecordingTrainer, logps_alone, script


def _another_stop_token(family: str) -> float:
    """Measures a completion whose second word is a stop token. It must end there, and not count as truncated."""
    ended, model = tuple(script(3, 1)[:2]), build(family)
    trainer = RecordingTrainer(family, model=model, stops=(EOS, ended[1]), mask_truncated_completions=True, beta=0.1)
    batch = trainer.run().last_batch
    found = batch["completion_ids"][-1][batch["completion_mask"][-1].bool()]
    if tuple(found.tolist()) != ended:
        return 1
    return gap(batch["ref_per_token_logps"][-1, :2], logps_alone(trainer, build(family).eval(), ended))


def cases() -> Iterator[Case]:
    yield case(_another_stop_token, "llava")
