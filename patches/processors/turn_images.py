"""On 4.56, `apply_chat_template` makes a list of images for each message, and a processor wants one for each text."""

import itertools
from collections.abc import Sequence
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import ErrorPattern, Fault, Wrap
from vlfix._seams import places
from vlfix._seams.subject import Subject


def _turns_with_images(conversation: Sequence[dict[str, Any]]) -> int:
    contents = [turn["content"] for turn in conversation if isinstance(turn.get("content"), list)]
    return sum(any(part.get("type") == "image" and len(part) > 1 for part in parts) for parts in contents)


def _joining(processor: Any, counts: list[int]) -> Any:
    """Returns a proxy of the processor, whose call joins this many lists of images for each conversation."""
    import wrapt

    class Joining(wrapt.ObjectProxy):  # type: ignore[type-arg]
        def __call__(self, *args: Any, images: Any = None, **options: Any) -> Any:
            if images and len(images) == sum(counts):
                acted(__name__, earns_credit=False)  # some processors flatten the lists anyway
                lists = iter(images)
                images = [list(itertools.chain(*itertools.islice(lists, count))) for count in counts if count]
            return processor(*args, images=images, **options)

    return Joining(processor)


def join_a_conversations_images(call: Call) -> object:
    given = call.get("conversation")
    if call.get("tokenize") and isinstance(given, list | tuple) and given:
        conversations = given if isinstance(given[0], list | tuple) else [given]
        counts = [_turns_with_images(turns) for turns in conversations]
        if max(counts) > 1:
            call.args[0] = _joining(call.instance, counts)
    return call.run()


_IN_THE_TEMPLATE = ["processing_utils.py:apply_chat_template"]
FAULT = Fault(
    id="turn-images",
    kind="crash",
    trigger="Tokenizing, with a processor's chat template, a conversation that has images in several turns.",
    setting="images in several turns",
    effect="The processors of Gemma 3, Idefics and SmolVLM crash, since they get more lists of images than texts.",
    remedy="Each conversation's images reach the processor as one list.",
    affects={"transformers": ">=4.56,<4.57"},
    harms=Subject.sees_images,
    stock_runs=(),
    errors=[
        ErrorPattern("Received inconsistently sized batches of images", _IN_THE_TEMPLATE, needs_a_traceback=True),
        ErrorPattern(
            "The number of images in the text ... should be the same", _IN_THE_TEMPLATE, needs_a_traceback=True
        ),
    ],
    fixes=[
        Wrap(
            "transformers.processing_utils:ProcessorMixin.apply_chat_template",
            around=join_a_conversations_images,
            place=places.AtProcessor.TURN_IMAGES,
            needs=("conversation",),
        )
    ],
)
