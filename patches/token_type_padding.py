"""TRL pads ids on the left, but takes token types from a processor call that pads on the processor's own side.

The loss then looks for the image in the wrong place. The policy and the reference share the error, so KL reads 0.
"""

from typing import Any

from vlfix._call import Call
from vlfix._fault import Fault, Wrap

from ._encodings import token_fields, token_rows
from ._trainer import ROLLOUT, processor_through, sees_images


def _padded_left(processor: Any, *args: Any, **options: Any) -> Any:
    if options.get("padding"):
        options.setdefault("padding_side", "left")
    try:
        return processor(*args, **options)
    except ValueError as error:
        if options.get("padding") or options.get("return_tensors") or "inhomogeneous shape" not in str(error):
            raise
    # Older processors work out token types on a rectangle, and newer trainers ask them for unpadded rows.
    output = processor(*args, **options | {"padding": True})
    output.update(token_fields(token_rows(output), pad_id=None, as_tensors=False))
    return output


def pad_left(call: Call) -> Any:
    if not sees_images(call.instance):
        return call.run()
    with processor_through(call.instance, _padded_left):
        return call.run()


FAULT = Fault(
    id="token-type-padding",
    effect="With a processor that pads on the right, the loss misplaces the image, while the logged KL reads 0.",
    remedy="The trainer's processor calls all pad on the left.",
    affects={"trl": ">=0.24"},
    upstream=["https://github.com/huggingface/trl/issues/5785"],
    fixes=[Wrap(ROLLOUT, around=pad_left)],
    probe="scoring:right_padding",
)
