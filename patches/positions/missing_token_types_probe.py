"""The probe of missing-token-types."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case, gap
from vlfix._lab.families import M_ROPE, present
from vlfix._lab.models import build, logits, rollout
from vlfix._lab.samples import padded, sample, takes_kinds, two_prompts


def _types_left_out(family: str, content: str) -> float:
    batch = sample(family, [7]).inputs if content == "text" else padded(two_prompts(family))
    bare = {name: value for name, value in batch.items() if not name.endswith("token_type_ids")}
    if content == "rollout":
        return gap(rollout(build(family).eval(), bare, 2)[1], rollout(build(family).eval(), batch, 2)[1])
    return gap(logits(build(family), bare)[:, -3:], logits(build(family), batch)[:, -3:])


def cases() -> Iterator[Case]:
    for family in [*filter(takes_kinds, present(*M_ROPE)), *present("gemma3")]:
        for content in ("image", "text", "rollout"):
            yield case(_types_left_out, family, content)
