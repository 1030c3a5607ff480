"""A chat template writes the BOS, and the trainers tokenize a text with the special tokens, which adds another.

The model then trains on a start that it never meets when it is served.
"""

from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap
from vlfix._seams import places
from vlfix._seams.context import context
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.issuing import LOSS_SIDE
from vlfix._seams.trainers.rollout import Rollout, at_processor
from vlfix._seams.trainers.stand_in import ProcessorStandIn
from vlfix._seams.upstream import Processor


def _bos_added_by(processor: Processor) -> str | None:
    tokenizer = getattr(processor, "tokenizer", processor)
    bos = getattr(tokenizer, "bos_token", None)
    with context.having(rollout=None):
        return str(bos) if bos and tokenizer.encode("a")[:1] == [tokenizer.bos_token_id] else None


def _with_one_bos(processor: Processor, text: Any, adds_special_tokens: bool | None) -> dict[str, Any]:
    """Returns the keywords to change in a call that tokenizes this text, or list of texts."""
    texts = [text] if isinstance(text, str) else text if isinstance(text, list) else []
    bos = str(getattr(getattr(processor, "tokenizer", processor), "bos_token", None))
    has_one = [isinstance(each, str) and each.startswith(bos) for each in texts]
    if adds_special_tokens is False or not any(has_one) or not _bos_added_by(processor):
        return {}
    acted(__name__)
    return {"add_special_tokens": False} if all(has_one) else {"text": [each.removeprefix(bos) for each in texts]}


class _OneBos(ProcessorStandIn):
    def __call__(self, *args: Any, **options: Any) -> Any:
        changes = _with_one_bos(self.beneath, options.get("text"), options.get("add_special_tokens"))
        return self.beneath(*args, **options | changes)


def tokenize_with_one_bos(call: Call) -> None:
    if _bos_added_by(processor := call.get("processing_class")):
        call.set("processing_class", _OneBos(processor))


def _edit(call: Call) -> None:
    for name, value in _with_one_bos(call.instance, call.get("text"), call.get("add_special_tokens")).items():
        call.set(name, value)


def at_a_processor(_: Rollout, call: Call) -> object:
    if call.kwargs.keys() != LOSS_SIDE:  # TRL drops that call's ids, and the tickets know it by its keywords
        _edit(call)
    return call.run()


def at_a_tokenizer(call: Call) -> None:
    if context.rollout and call.instance is context.rollout.trainer.processing_class:
        _edit(call)


FAULT = Fault(
    id="double-bos",
    kind="wrong",
    trigger="Training on text that has been through the chat template, with a tokenizer that adds a BOS.",
    setting="templated text",
    effect="Each sample starts with two BOS tokens.",
    remedy="A text that starts with the BOS gets no other.",
    affects={"trl": ">=0.22,<1.21"},
    harms=lambda subject: _bos_added_by(subject.tokenizer),
    stock_runs=(),
    requires=["text-alone"],
    fixes=[
        AtTrainer("dataset", prepare=tokenize_with_one_bos, place=places.Dataset.ONE_BOS),
        *at_processor("__call__", at_a_processor, places.AtProcessor.ONE_BOS),
        Wrap(
            "transformers.tokenization_utils_base:PreTrainedTokenizerBase.__call__",
            prepare=at_a_tokenizer,
            needs=("text",),
        ),
    ],
)
