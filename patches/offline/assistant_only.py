"""SFT refuses `assistant_only_loss` beside media, before TRL 1.15 and before transformers 5.18.

The constructor is now not told of it, and the collator's batch gets its labels from the processor's assistant mask.
"""

import importlib
import re
from typing import Any, cast

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault
from vlfix._engine.stack import is_loaded_within
from vlfix._seams import places
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.offline import Collation, collation_of
from vlfix._seams.trainers.specs import SFT
from vlfix._seams.trainers.state import state_of
from vlfix._seams.upstream import Trainer

_MARKS_THE_ANSWERS = re.compile(r"\{%-?\s*generation\s*-?%\}")


def _marking_template(trainer: Trainer) -> str:
    processor = trainer.processing_class
    if not collation_of(trainer.data_collator):
        raise ValueError("vlfix: assistant_only_loss beside media needs a processor as `processing_class`.")
    template: Any = processor.chat_template
    template = template.get("default") if isinstance(template, dict) else template
    if not _MARKS_THE_ANSWERS.search(template or "") and is_loaded_within("trl", ">=1.4"):
        # TRL has marked copies of the popular templates, and refuses the others by name.
        template = importlib.import_module("trl.chat_template_utils").get_training_chat_template(processor)
    if not _MARKS_THE_ANSWERS.search(template or ""):
        raise ValueError(
            "vlfix: assistant_only_loss needs a chat template that puts each answer between {% generation %} and "
            "{% endgeneration %}, and the processor's does not. Add those, or use `prompt` and `completion` columns."
        )
    return template


def build_without_the_refusal(call: Call) -> object:
    arguments = call.get("args")
    is_refused = is_loaded_within("trl", "<1.15") or is_loaded_within("transformers", "<5.18")
    if not is_refused or not getattr(arguments, "assistant_only_loss", False) or call.get("data_collator") is not None:
        return call.run()

    def hide_the_option() -> None:
        arguments.assistant_only_loss = False

    state_of(call.instance).at_conversations_with_media = hide_the_option
    try:
        result, was_hidden = call.run(), not arguments.assistant_only_loss
    finally:
        arguments.assistant_only_loss, state_of(call.instance).at_conversations_with_media = True, None
    if was_hidden:
        acted(__name__)
        template, collation = _marking_template(call.instance), collation_of(call.instance.data_collator)
        call.instance.args.assistant_only_loss, cast(Collation, collation).marking_template = True, template
    return result


FAULT = Fault(
    id="assistant-only",
    kind="crash",
    trigger="Running SFT with assistant_only_loss=True on conversations with media.",
    setting="assistant_only_loss",
    effect="TRL refuses assistant_only_loss beside media.",
    remedy="Exactly the assistant's tokens are trained.",
    affects={"trl": ">=0.22"},
    harms=Subject.sees_images,
    stock_runs=(),
    trainers=[SFT.name],
    requires=["offline-media", "assistant-mask"],
    errors=[
        "Assistant-only loss is not yet supported for vision",
        "Assistant-only loss for vision datasets requires transformers>=5.18.0",
    ],
    upstream=["https://github.com/huggingface/trl/issues/3751"],
    fixes=[
        AtTrainer(
            "constructor",
            around=build_without_the_refusal,
            place=places.Constructor.ASSISTANT_ONLY,
            needs=("args", "data_collator"),
        )
    ],
)
