"""With the cache off, the Idefics line hands its images to the first step alone, though every step needs them."""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, ErrorPattern, Fault, Wrap
from vlfix._seams import places
from vlfix._seams.generate import PREPARE_INPUTS
from vlfix._seams.models import is_decoding, takes
from vlfix._seams.subject import having


def keep_images(call: Call) -> object:
    if call.get("use_cache") is not False:
        return call.run()
    if isinstance(call.get("past_key_values"), tuple):  # 4.45's Idefics2 makes a cache all the same
        call.set("past_key_values", None)
    inputs = call.run()
    if inputs.get("pixel_values") is None and inputs.get("image_hidden_states") is None:
        acted(__name__, call.get("pixel_values") is not None)
        inputs.update({name: call.get(name) for name in ("pixel_values", "pixel_attention_mask")})
    return inputs


def merge_once(call: Call, inputs: dict[str, object]) -> dict[str, object]:
    """Drops the images from a cached step."""
    # 4.45's Idefics2 takes a cached step for an uncached one, and looks for the images' places in it.
    if call.get("use_cache") is not False and is_decoding(call, call.get("input_ids").shape[1]):
        acted(__name__, any(inputs.get(name) is not None for name in ("pixel_values", "image_hidden_states")))
        inputs.update(pixel_values=None, pixel_attention_mask=None, image_hidden_states=None)
    return inputs


def _is_idefics(cls: type) -> bool:
    return takes(cls, "forward", "pixel_values", "pixel_attention_mask", "image_hidden_states")


FAULT = Fault(
    id="uncached-rollout",
    kind="wrong",
    trigger="Generating with use_cache=False.",
    setting="use_cache=False",
    effect="With use_cache=False, Idefics2, Idefics3 and SmolVLM lose the image after the first token, or crash.",
    remedy="Every uncached step gets the images.",
    affects={"transformers": ">=4.45,<4.46 or >=5.0,<5.4"},
    harms=having(_is_idefics),
    stock_runs=(),
    errors=[
        ErrorPattern(
            "'tuple' object has no attribute 'get_seq_length'", inside=["modeling_idefics", "modeling_smolvlm"]
        )
    ],
    fixes=[
        EachClass(
            PREPARE_INPUTS,
            where=_is_idefics,
            expects={"idefics2.Idefics2ForConditionalGeneration": ">=4.45"},
            around=keep_images,
        ),
        Wrap(
            "transformers.models.idefics2.modeling_idefics2:Idefics2ForConditionalGeneration"
            ".prepare_inputs_for_generation",
            after=merge_once,
            place=places.Decoding.MERGE_ONCE,
            only_on={"transformers": ">=4.45,<4.46"},
        ),
    ],
)
