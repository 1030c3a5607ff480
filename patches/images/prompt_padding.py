"""Some processors pad unless they are told not to, and TRL takes whatever ids it gets for the prompt.

It then writes a mask of ones over them, so the rollout and the loss both attend to the pad tokens.
"""

import sys

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault
from vlfix._engine.releases import matches
from vlfix._engine.stack import detect
from vlfix._seams import places
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.rollout import Rollout, at_processor


def _pads_by_default(cls: type) -> bool:
    """Says whether the processor, or the class of its keywords, turns padding on."""
    classes = [value for value in vars(sys.modules[cls.__module__]).values() if isinstance(value, type)]
    defaults = [
        getattr(each, "_defaults", {}).get("text_kwargs") for each in classes if each.__name__.endswith("Kwargs")
    ]
    return any(each and each.get("padding") for each in (getattr(cls, "text_kwargs", None), *defaults))


def pad_only_on_request(rollout: Rollout, call: Call) -> object:
    is_asked = "padding" in call.kwargs or "padding" in (call.get("text_kwargs") or {})
    if is_asked or call.get("return_tensors") or getattr(rollout.trainer, "rollout_func", None) is not None:
        return call.run()
    call.kwargs |= {"padding": False, "return_tensors": None}  # some make tensors unasked too
    output = call.run()
    lengths = {len(ids) for ids in output.get("input_ids", ()) if isinstance(ids, list)}
    acted(__name__, _pads_by_default(type(call.instance)), earns_credit=len(lengths) > 1)
    return output


def _pads_unasked(subject: Subject) -> bool:
    if not subject.sees_images():
        return False
    prompts = [sample.prompt for sample in subject.unequal_rows()]
    if isinstance(prompts[0], str):
        return False
    options: dict[str, object] = {"tokenize": True, "return_dict": True}
    if matches({"trl": ">=1.21"}, detect()):  # it asks for unpadded lists
        options["processor_kwargs"] = {"padding": False, "return_tensors": None}
    elif matches({"trl": ">=1.20"}, detect()):
        options["return_tensors"] = None
    short, long = subject.processor.apply_chat_template(prompts, **options)["input_ids"]
    return len(short) == len(long)


FAULT = Fault(
    id="prompt-padding",
    kind="wrong",
    trigger="Training Gemma 4, Aya, Cohere2 or Hunyuan on prompts of different lengths.",
    effect="The processor pads unasked, and the rollout and the loss both attend to the pad tokens.",
    remedy="Where the trainer asks for no padding, the processor is told so.",
    affects={"trl": ">=0.29.1"},
    harms=_pads_unasked,
    fixes=[*at_processor("__call__", pad_only_on_request, places.AtProcessor.NO_PADDING)],
)
