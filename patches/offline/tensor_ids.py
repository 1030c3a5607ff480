"""Some processors, such as Pixtral's, return tensors unless they are told otherwise.

SFT and DPO tokenize a text-only dataset one row at a time, and take each result for lists.
"""

import copy
import functools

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


def ask_for_lists(call: Call) -> None:
    if _returns_tensors(processor := call.get("processing_class")):
        acted(__name__)
        call.set("processing_class", asking := copy.copy(processor))
        asking.apply_chat_template = functools.partial(processor.apply_chat_template, return_tensors=None)


FAULT = Fault(
    id="tensor-ids",
    kind="crash",
    trigger="Running SFT or DPO on text alone, with the processor of Pixtral or Mistral 3.",
    effect="The trainer crashes as it tokenizes the rows.",
    remedy="The processor is asked for lists.",
    affects={"transformers": ">=4.45,<5.27", "trl": ">=0.24"},
    harms=lambda subject: Subject.sees_images(subject) and _returns_tensors(subject.processor),
    stock_runs=(),
    trainers=(SFT.name, DPO.name),
    errors=[ErrorPattern(errors.TENSOR_SIZES, inside=["tokenize_fn"], needs_a_traceback=True)],
    fixes=[AtTrainer("dataset", prepare=ask_for_lists)],
)
