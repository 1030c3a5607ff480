"""Real processors for the tiny models, with a tokenizer that spells text out by character."""

from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, processors

from ._families import BOS, FIRST_WORD, PATCH, RELEASE, TILE, part

TRAINED = ("qwen2_5_vl", "qwen3_vl", "idefics3", "smolvlm", "gemma3", "llava")
_END = "<end_of_utterance>"


def _tokenizer(*markers: str, adds_bos: bool = False, kind: Any = None, **named: str) -> Any:
    """`markers` take the ids from `IMAGE` on, in the order of `_families`."""
    specials = ["<pad>", "<s>", _END, *markers]
    specials += [f"<spare_{index}>" for index in range(len(specials), FIRST_WORD - 1)] + ["<unk>"]
    vocabulary = {token: index for index, token in enumerate([*specials, "\n", *map(chr, range(32, 127))])}
    core = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    core.add_special_tokens(specials)
    core.decoder = decoders.Fuse()
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return (kind or transformers.PreTrainedTokenizerFast)(
        tokenizer_object=core,
        model_input_names=["input_ids", "attention_mask"],
        padding_side="left",
        **{"pad_token": "<pad>", "bos_token": "<s>", "eos_token": _END, "unk_token": "<unk>"},
        **({"extra_special_tokens": named} if named else {}),
    )


def _template(image: str, opening: str = "") -> str:
    parts = "{% for part in turn.content %}{{ '" + image + "' if part.type == 'image' else part.text }}{% endfor %}"
    content = "{% if turn.content is string %}{{ turn.content }}{% else %}" + parts + "{% endif %}"
    turns = "{% for turn in messages %}Q:" + content + _END + "{% endfor %}"
    return opening + turns + "{% if add_generation_prompt %}Answer:{% endif %}"


def _qwen(family: str) -> Any:
    markers = ("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")
    bounds = {"min_pixels": 4 * PATCH**2, "max_pixels": (6 * PATCH) ** 2}
    parts = {
        "image_processor": transformers.Qwen2VLImageProcessor(patch_size=PATCH, **bounds),
        "tokenizer": _tokenizer(*markers, kind=transformers.Qwen2TokenizerFast if RELEASE < (5,) else None),
    }
    if RELEASE >= (4, 52):
        parts["video_processor"] = part(family if family == "qwen3_vl" else "qwen2_vl", "VideoProcessor")()
    return part(family, "Processor")(**parts, chat_template=_template(markers[2] + markers[0] + markers[3]))


def _tiled(family: str) -> Any:
    rows = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer = _tokenizer("<image>", "<video>", "<fake_token_around_image>", "<global-img>", *rows)
    sizes = {"size": {"longest_edge": 2 * TILE}, "max_image_size": {"longest_edge": TILE}}
    parts = {"image_processor": part(family, "ImageProcessor")(**sizes), "tokenizer": tokenizer}
    if family == "smolvlm":
        parts["video_processor"] = part(family, "VideoProcessor")()
    return part(family, "Processor")(**parts, image_seq_len=4, chat_template=_template("<image>"))


def _gemma3() -> Any:
    """As in the real one, both the template and the tokenizer write a BOS."""
    named = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    image, opening, closing = named.values()
    return transformers.Gemma3Processor(
        image_processor=transformers.Gemma3ImageProcessor(size={"height": TILE, "width": TILE}),
        tokenizer=_tokenizer(image, "<video>", opening, closing, adds_bos=True, kind=None, **named),
        image_seq_length=4,
        chat_template=_template(opening, "<s>"),
    )


def _llava() -> Any:
    sizes = {"size": {"shortest_edge": TILE}, "crop_size": {"height": TILE, "width": TILE}}
    return transformers.LlavaProcessor(
        image_processor=transformers.CLIPImageProcessor(**sizes),
        tokenizer=_tokenizer("<image>"),
        patch_size=2 * PATCH,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_template("<image>"),
    )


def processor(family: str) -> Any:
    if family.startswith("qwen"):
        return _qwen(family)
    return {"gemma3": _gemma3, "llava": _llava}[family]() if family in ("gemma3", "llava") else _tiled(family)
