"""SFT and DPO tokenize a text-only dataset one row at a time, and treat a processor as they would a tokenizer.

Some processors, such as Pixtral's, return tensors where lists are expected. And before TRL 1.0, a row of plain text
comes back as a batch of one, if the trainer has not already crashed on the processor's missing `eos_token`.
"""

from collections.abc import Mapping
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import ErrorPattern, Fault
from vlfix._engine.stack import is_loaded_within
from vlfix._seams import errors, places
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.samples import showing
from vlfix._seams.trainers.specs import DPO, SFT
from vlfix._seams.trainers.stand_in import ProcessorStandIn
from vlfix._seams.upstream import Processor

_AS_A_TOKENIZER = "<1.0"


def _returns_tensors(processor: Processor) -> bool:
    if not hasattr(processor, "image_processor"):
        return False
    try:
        return hasattr(
            processor.apply_chat_template(showing([]).prompt, tokenize=True, return_dict=True)["input_ids"], "shape"
        )
    except Exception:  # the call is ours, and says nothing about the trainer's own
        return False


class _InLists(ProcessorStandIn):
    def apply_chat_template(self, *args: Any, **kwargs: Any) -> Any:
        """Some releases do not pass `return_tensors=None` on, so this converts the result."""
        result = self.beneath.apply_chat_template(*args, **kwargs)
        if isinstance(result, Mapping):
            return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in result.items()}
        return result.tolist() if hasattr(result, "tolist") else result


class _LikeItsTokenizer(ProcessorStandIn):
    """For rows of plain text. A processor would put each in a batch of one."""

    @property
    def eos_token(self) -> str:
        return self.beneath.tokenizer.eos_token

    def __call__(self, text: str, **options: Any) -> Any:
        acted(__name__)
        return self.beneath.tokenizer(text, **options)


def _is_taken_for_a_tokenizer(processor: Processor) -> bool:
    return is_loaded_within("trl", _AS_A_TOKENIZER) and hasattr(processor, "image_processor")


def make_it_like_a_tokenizer(call: Call) -> None:
    if _returns_tensors(processor := call.get("processing_class")):
        acted(__name__)
        processor = _InLists(processor)
    call.set("processing_class", _LikeItsTokenizer(processor) if _is_taken_for_a_tokenizer(processor) else processor)


FAULT = Fault(
    id="text-alone",
    kind="crash",
    trigger="Running SFT or DPO on text alone, with Pixtral's or Mistral 3's processor, or any before TRL 1.0.",
    setting="text alone in SFT or DPO",
    effect="SFT or DPO crashes as it tokenizes rows of text alone.",
    remedy="The trainer gets each row's ids as a tokenizer gives them.",
    affects={"transformers": ">=4.45,<5.27", "trl": ">=0.24"},
    harms=lambda subject: (
        subject.sees_images() and (_returns_tensors(subject.processor) or _is_taken_for_a_tokenizer(subject.processor))
    ),
    stock_runs=(),
    trainers=(SFT.name, DPO.name),
    errors=[
        *(
            ErrorPattern(text, inside=["tokenize_fn"], needs_a_traceback=True)
            for text in (errors.TENSOR_SIZES, "Boolean value of Tensor with more than one value is ambiguous")
        ),
        "'...Processor' object has no attribute 'eos_token'",
    ],
    fixes=[AtTrainer("dataset", prepare=make_it_like_a_tokenizer, place=places.Dataset.IDS_AS_LISTS)],
)
