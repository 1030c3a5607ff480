"""TRL takes token types from a second processor call, which adds a BOS that the chat template has already written.

The types are then one column wider than the ids, and Gemma3 reads them from the left. The extra column is that BOS.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault
from vlfix._seams import places
from vlfix._seams.models import token_id
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.parts import bare_model
from vlfix._seams.trainers.scoring import at_scoring
from vlfix._seams.upstream import Tensor


def _mark_the_placeholders(types: Tensor, call: Call) -> bool:
    """Says whether the token types already lie on the image placeholders."""
    # A subclass that trims its completions leaves spare columns on the right, which Gemma3 never reads.
    ids, marker = call.get("input_ids"), token_id(bare_model(call.instance).config, "image")
    return marker is not None and (types[:, : ids.shape[1]] == 1).equal((ids == marker).to(types.device))


def drop_second_bos(call: Call) -> None:
    width = call.get("input_ids").shape[1]
    for name in ("token_type_ids", "mm_token_type_ids"):
        types = call.get(name)
        if types is not None and types.shape[1] > width and not _mark_the_placeholders(types, call):
            acted(__name__)
            call.set(name, types[:, -width:])


def _adds_a_token(subject: Subject) -> bool:
    return subject.gets_token_types() and bool(subject.processor.tokenizer("")["input_ids"])


FAULT = Fault(
    id="token-type-shift",
    kind="wrong",
    trigger="Training Gemma3 on images.",
    effect="The loss sees Gemma3's image one token to the right of where the rollout saw it.",
    remedy="Token types are lined up with the ids.",
    affects={"trl": ">=0.24,<1.21"},
    harms=_adds_a_token,
    fixes=[
        at_scoring(prepare=drop_second_bos, place=places.Scoring.SECOND_BOS),
        AtTrainer("hidden states", prepare=drop_second_bos, place=places.Scoring.SECOND_BOS),
    ],
)
