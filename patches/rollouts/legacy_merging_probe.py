"""The probe of legacy-merging."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case, gap
from vlfix._lab.families import present
from vlfix._lab.models import build, logits
from vlfix._lab.references import cached_rollout_error
from vlfix._lab.samples import sample


def _text_only(family: str) -> float:
    model, batch = build(family), sample(family, [7]).inputs
    embeddings = model.get_input_embeddings()(batch["input_ids"].to(model.device))
    return gap(logits(model, batch), logits(model, batch, input_ids=None, inputs_embeds=embeddings))


def cases() -> Iterator[Case]:
    yield case(_text_only, "llava")
    for family in present("llava", "idefics3", "smolvlm", "mllama"):
        yield case(cached_rollout_error, family, name="cached")
