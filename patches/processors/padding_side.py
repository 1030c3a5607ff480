"""A `padding_side` is meant for the text, and a processor hands it to the wrong part, or to none.

`from_pretrained` gives it to the feature extractor too, which then pads a sound before its start. Set on the processor,
it is never read. Set on the tokenizer, it is saved only if the checkpoint already had that key.
"""

from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap
from vlfix._engine.wrappers import attributes_set
from vlfix._seams import places
from vlfix._seams.subject import Subject
from vlfix._seams.upstream import Processor, Trainer

_PROCESSOR = "transformers.processing_utils:ProcessorMixin"
_SIDE = "padding_side"
_OF_THE_HUB = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")


def _is_for_chats(processor: Processor) -> bool:
    """A speech recogniser's padding side may well be meant for its sound."""
    return hasattr(processor, "tokenizer") and bool(hasattr(processor, "image_processor") or processor.chat_template)


def keep_the_sounds_own_side(call: Call, result: Processor) -> object:
    processor = result[0] if isinstance(result, tuple) else result
    extractor: Any = getattr(processor, "feature_extractor", None)
    if _SIDE in call.kwargs and hasattr(extractor, "sampling_rate") and _is_for_chats(processor):
        options = {name: value for name in _OF_THE_HUB if (value := call.get(name)) is not None}
        saved, _ = extractor.get_feature_extractor_dict(call.get("pretrained_model_name_or_path"), **options)
        acted(__name__, extractor.padding_side != saved.get(_SIDE, "right"))
        extractor.padding_side = saved.get(_SIDE, "right")
    return result


def hand_down(call: Call, _: None) -> None:
    processor, name, side = call.args
    tokenizer = vars(processor).get("tokenizer") if name == _SIDE and side in ("left", "right") else None
    if tokenizer is not None and name not in (attributes_set(processor.__class__) or ()):
        acted(__name__, tokenizer.padding_side != side)
        # Without the key there, some processors put a default of their own over the tokenizer's.
        tokenizer.padding_side = tokenizer.init_kwargs[_SIDE] = side


def save_the_side(call: Call) -> None:
    tokenizer: Any = vars(call.instance).get("tokenizer")
    saved = getattr(tokenizer, "init_kwargs", {_SIDE: None})
    if _SIDE not in saved and tokenizer.padding_side != type(tokenizer).padding_side:
        acted(__name__)
        saved[_SIDE] = tokenizer.padding_side


def _has_a_side_astray(trainer: Trainer, _: object) -> bool:
    processor = Subject.of(trainer).processor
    if not hasattr(processor, "tokenizer"):
        return False
    pads_sound_on_the_left = getattr(getattr(processor, "feature_extractor", None), _SIDE, None) == "left"
    return pads_sound_on_the_left or vars(processor).get(_SIDE) not in (None, processor.tokenizer.padding_side)


FAULT = Fault(
    id="padding-side",
    kind="wrong",
    trigger="Giving a processor a padding_side.",
    setting="padding_side",
    effect="Sounds are padded before their start, or the text is padded on the other side than the one chosen.",
    remedy="The side counts for the text alone, and is saved.",
    affects={"transformers": ">=4.45"},
    harms=Subject.sees_images,
    stock_runs=(),
    evidence=_has_a_side_astray,
    upstream=["https://github.com/unslothai/unsloth/issues/6157"],
    fixes=[
        Wrap(f"{_PROCESSOR}.from_pretrained", after=keep_the_sounds_own_side, needs=("pretrained_model_name_or_path",)),
        Wrap(f"{_PROCESSOR}.__setattr__", after=hand_down, place=places.AtProcessor.PADDING_SIDE),
        Wrap(f"{_PROCESSOR}.save_pretrained", prepare=save_the_side, place=places.AtProcessor.PADDING_SIDE),
    ],
)
