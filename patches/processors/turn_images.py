"""On 4.56, `apply_chat_template` makes a list of images for each message, and a processor wants one for each text."""

import itertools
from collections.abc import Sequence
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import ErrorPattern, Fault, Wrap
from vlfix._seams import places
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.samples import parts_of, source_of


def _turns_with_images(conversation: Sequence[dict[str, Any]]) -> int:
    return sum(
        any(part.get("type") == "image" and source_of(part) is not None for part in parts_of([turn]))
        for turn in conversation
    )


def _joining(processor: Any, counts: list[int]) -> Any:
    """Returns a proxy of the processor, whose call may join this many lists of images for each conversation."""
    import wrapt

    class Joining(wrapt.ObjectProxy):  # type: ignore[type-arg]
        def __call__(self, *args: Any, images: Any = None, **options: Any) -> Any:
            try:  # most processors take these lists, and OneVision would tile joined images in another way
                return processor(*args, images=images, **options)
            except ValueError:
                if not images or len(images) != sum(counts):
                    raise
            lists = iter(images)
            joined = [list(itertools.chain(*itertools.islice(lists, count))) for count in counts if count]
            result = processor(*args, images=joined, **options)
            acted(__name__)
            return result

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
    remedy="A processor that refuses those lists gets each conversation's images as one.",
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
