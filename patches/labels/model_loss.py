"""Most models take their loss from `ForCausalLMLoss`, and some tell it the wrong things.

They pass a vocabulary size that `resize_token_embeddings` has left behind. Or they have already put each label beside
its logits, as an encoder-decoder does, and the function shifts the labels once more.
"""

from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, ErrorPattern, Fault, Wrap
from vlfix._seams import places
from vlfix._seams.context import context
from vlfix._seams.models import names_used, takes
from vlfix._seams.upstream import Tensor

_LOSS = "transformers.loss.loss_utils:ForCausalLMLoss"


def _shifts_its_decoders_ids(cls: type) -> bool:
    names = names_used(cls, "forward") if takes(cls, "forward", "decoder_input_ids", "labels") else set()
    return {"loss_function", "shift_tokens_right"} <= names and "shift_labels" not in names


def _shifts_its_logits(cls: type) -> bool:
    names = names_used(cls, "forward")
    return {"loss_function", "shifted_logits"} <= names and "shift_labels" not in names


def _lead_the_labels_by_one(ids: Tensor, labels: Tensor) -> Tensor | bool:
    """Says whether the caller's `decoder_input_ids` are the labels, moved right."""
    # People who know the fault pass them unmoved, and stock is then right.
    if ids.shape != labels.shape:
        return False
    labels = labels.to(ids.device)
    are_moved = ((ids[:, 1:] == labels[:, :-1]) | (labels[:, :-1] < 0)).all()
    return are_moved & ~((ids == labels) | (labels < 0)).all()


def note_aligned_labels(call: Call) -> object:
    ids, labels = call.get("decoder_input_ids"), call.get("labels")
    if labels is None or call.get("decoder_inputs_embeds") is not None:
        return call.run()
    with context.having(labels_are_aligned=ids is None or _lead_the_labels_by_one(ids, labels)):
        return call.run()


def _keep_the_labels_in_place(call: Call, labels: Tensor) -> None:
    import torch

    are_aligned = torch.as_tensor(context.labels_are_aligned, device=labels.device)
    acted(__name__, are_aligned)
    if call.accepts("shift_labels"):
        shifted = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=-100)
        call.set("shift_labels", labels.where(are_aligned, shifted).contiguous())
    elif are_aligned:  # before 4.50 it always shifts, so both get one more position
        call.set("labels", torch.nn.functional.pad(labels, (1, 0), value=-100))
        call.set("logits", torch.nn.functional.pad(call.get("logits"), (0, 0, 0, 1)))


def go_by_the_logits(call: Call) -> None:
    logits: Any = call.get("logits")
    labels, shifted = call.get("labels"), call.get("shift_labels")
    targets = labels if shifted is None else shifted
    if getattr(logits, "ndim", 0) < 2 or targets is None or logits.shape[:-1] != targets.shape:
        return
    if call.get("vocab_size") != logits.shape[-1]:
        acted(__name__)
        call.set("vocab_size", logits.shape[-1])
    if shifted is None and context.labels_are_aligned is not False:
        _keep_the_labels_in_place(call, labels)


FAULT = Fault(
    id="model-loss",
    kind="wrong",
    trigger="Training on a model's own loss after adding tokens, or on that of Florence-2, GIT, TrOCR or Donut.",
    setting="added tokens",
    effect="The loss crashes on the old size of the vocabulary, or trains each position to skip a token.",
    remedy="The loss is the cross-entropy of the logits.",
    affects={"transformers": ">=4.46"},
    harms=lambda subject: subject.has_class(lambda cls: _shifts_its_decoders_ids(cls) or _shifts_its_logits(cls)),
    stock_runs=(),
    requires=["legacy-merging", "packed-samples"],
    errors=[
        ErrorPattern("shape '[-1, 151936]' is invalid for input of size 1", inside=["loss_utils.py:ForCausalLMLoss"])
    ],
    fixes=[
        Wrap(_LOSS, prepare=go_by_the_logits, needs=("logits", "labels", "vocab_size")),
        *(
            EachClass("forward", where=where, around=note_aligned_labels, place=places.Forward.ALIGNED_LABELS)
            for where in (_shifts_its_decoders_ids, _shifts_its_logits)
        ),
    ],
)
