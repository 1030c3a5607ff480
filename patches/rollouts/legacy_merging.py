"""LLaVA takes any input with no image token for an old-style prompt, whose placeholders it expands itself.

A cached step then rebuilds its mask from the cache and attends to padding, and a text-only batch crashes.
Embeddings skip that path.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, ErrorPattern, Fault
from vlfix._seams import places
from vlfix._seams.models import cache_of, is_built_in, names_used


def pass_embeddings(call: Call) -> None:
    ids, mask, cache = call.get("input_ids"), call.get("attention_mask"), cache_of(call)
    if ids is None or any("pixel_values" in name and call.get(name) is not None for name in call.parameters.names):
        return
    cached = cache.get_seq_length() if hasattr(cache, "get_seq_length") else cache[0][0].shape[2] if cache else 0
    # After a real old-style prompt, the cache is longer than the mask.
    if mask is None or mask.ndim != 2 or mask.shape[1] == cached + ids.shape[1]:
        acted(__name__)
        call.set("inputs_embeds", call.instance.get_input_embeddings()(ids))
        call.set("input_ids", None)


FAULT = Fault(
    id="legacy-merging",
    kind="wrong",
    trigger="Generating from a padded batch with LLaVA, or giving it text alone.",
    setting="padded prompts",
    effect="LLaVA's rollout attends to padding, and a batch with no image crashes.",
    remedy="Inputs with no image stay out of the path for old-style prompts.",
    affects={"transformers": ">=4.46,<4.48"},
    stock_runs=(),
    errors=[
        ErrorPattern("'NoneType' object has no attribute 'shape'", inside=["modeling_llava.py"], needs_a_traceback=True)
    ],
    fixes=[
        EachClass(
            "forward",
            where=lambda cls: is_built_in(cls) and "legacy_processing" in names_used(cls, "forward"),
            expects={"llava.LlavaForConditionalGeneration": ">=4.46"},
            prepare=pass_embeddings,
            place=places.Forward.TEXT_EMBEDDINGS,
        )
    ],
)
