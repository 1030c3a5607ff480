"""Some processors, such as Pixtral's, return tensors unless they are told otherwise.

SFT and DPO tokenize a text-only dataset one row at a time, and take each result for lists.
"""

import copy
import functools
from collections.abc import Mapping
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import ErrorPattern, Fault
from vlfix._seams import errors
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.samples import showing
from vlfix._seams.trainers.specs import DPO, SFT
from vlfix._seams.upstream import Processor


def _returns_tensors(processor: Processor) -> bool:
    if not hasattr(processor, "image_processor"):
        return False
    try:
        return hasattr(
            processor.apply_chat_template(showing([]).prompt, tokenize=True, return_dict=True)["input_ids"], "shape"
        )
    except Exception:  # the call is ours, and says nothing about the trainer's own
        return False


def _in_lists(processor: Processor, *args: Any, **kwargs: Any) -> Any:
    """Some releases do not pass `return_tensors=None` on, so this converts the result."""
    result = processor.apply_chat_template(*args, **kwargs)
    if isinstance(result, Mapping):
        return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in result.items()}
    return result.tolist() if hasattr(result, "tolist") else result


def ask_for_lists(call: Call) -> None:
    if _returns_tensors(processor := call.get("processing_class")):
        acted(__name__)
        call.set("processing_class", asking := copy.copy(processor))
        asking.apply_chat_template = functools.partial(_in_lists, processor)


FAULT = Fault(
    id="tensor-ids",
    kind="crash",
    trigger="Running SFT or DPO on text alone, with the processor of Pixtral or Mistral 3.",
    effect="The trainer crashes as it tokenizes the rows.",
    remedy="The trainer gets the ids as lists.",
    affects={"transformers": ">=4.45,<5.27", "trl": ">=0.24"},
    harms=lambda subject: Subject.sees_images(subject) and _returns_tensors(subject.processor),
    stock_runs=(),
    trainers=(SFT.name, DPO.name),
    errors=[
        ErrorPattern(text, inside=["tokenize_fn"], needs_a_traceback=True)
        for text in (errors.TENSOR_SIZES, "Boolean value of Tensor with more than one value is ambiguous")
    ],
    fixes=[AtTrainer("dataset", prepare=ask_for_lists)],
)
