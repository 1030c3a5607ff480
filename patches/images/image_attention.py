"""Gemma3 lets an image's tokens attend to each other in both directions, and early releases include other images.

An image then sees the ones that come after it, and with them the words in between.
"""

from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, Fault, Wrap
from vlfix._seams.models import is_built_in, names_used
from vlfix._seams.subject import built_on
from vlfix._seams.upstream import Tensor


def _image_numbers(types: Tensor) -> Tensor:
    is_image = (types == 1).long()
    return (is_image.diff(dim=1, prepend=is_image[:, :1] * 0) > 0).cumsum(1) * is_image


def number_the_images(call: Call) -> None:
    """Gives each image a token type of its own, since this mask builder joins all tokens whose types are equal."""
    if (types := call.get("token_type_ids")) is not None:
        call.set("token_type_ids", numbers := _image_numbers(types))
        acted(__name__, numbers > 1)


def within_one_image(call: Call, stock: Any) -> object:
    if stock is None:
        return None
    numbers = _image_numbers(call.get("token_type_ids"))
    acted(__name__, numbers > 1)
    return lambda row, head, query, key: stock(row, head, query, key) & (numbers[row, query] == numbers[row, key])


def _joins_equal_types(cls: type) -> bool:
    names = names_used(cls, "_update_causal_mask")
    return is_built_in(cls) and "token_type_mask" in names and "image_group_ids" not in names


FAULT = Fault(
    id="image-attention",
    kind="wrong",
    trigger="Giving Gemma3 several images in one sample.",
    setting="several images a row",
    effect="With several images in a sample, Gemma3's earlier images see the later ones.",
    remedy="Two-way attention stays inside each image.",
    affects={"transformers": ">=4.50,<4.52 or >=4.53,<4.54"},
    harms=built_on("gemma3"),
    stock_runs=[{"trl": ">=0.24"}],
    fixes=[
        EachClass(
            "_update_causal_mask",
            where=_joins_equal_types,
            prepare=number_the_images,
            expects={"gemma3.Gemma3ForConditionalGeneration": "<4.52"},
        ),
        Wrap(
            "transformers.models.gemma3.modeling_gemma3:token_type_ids_mask_function",
            after=within_one_image,
            needs=("token_type_ids",),
            only_on={"transformers": ">=4.53"},
        ),
    ],
)
