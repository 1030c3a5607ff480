"""An architecture's real processor class, round a tokenizer that spells bytes. It needs no download."""

import collections
import copy
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

import tokenizers
import transformers
from PIL import Image
from transformers.models import auto

from vlfix._engine.stack import is_loaded_within
from vlfix._lab.shrinking.configs import BOS, EOS, Settings, setting, tile_side
from vlfix._lab.shrinking.hints import Hints
from vlfix._seams.upstream import Processor

_MARKER_ID = re.compile(r"(?!forced_|decoder_start|sep_)(\w+_token)_(id|index)")


def _class(names: Mapping[str, Any], *families: str | None) -> Any:
    name = next(names[family] for family in families if family and names.get(family))
    choices = [name.get("torchvision"), name.get("pil")] if isinstance(name, dict) else name[::-1]
    return getattr(transformers, name if isinstance(name, str) else next(filter(None, choices)))


def _tokenizer(source: str, settings: Settings, hints: Hints) -> Any:
    """Builds a tokenizer with each marker that the processor spells out or asks for, or that the config numbers."""
    names = set(re.findall(r'tokenizer(?:\.|, ")(\w+_token)(?:_id)?\b', source))
    names |= {match[1] for key in settings if (match := _MARKER_ID.fullmatch(key))}
    named = {name: f"<{name}>" for name in sorted(names) if not re.match("(pad|bos|eos|unk)_token|add_", name)}
    named |= dict(re.findall(r'self\.(\w+_token) = \(?\s*"(<[|\w]+>)" if not hasattr', source)) | hints.named
    spelled = re.findall(r"[\"'](<[|/\w-]+>|\[IMG\w*\])[\"']", source)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<pad>", "<bos>", "<eos>", "<turn>", *named.values(), *spelled, *hints.tokens])
    if hints.adds_bos:
        core.post_processor = tokenizers.processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        **{f"{name}_token": f"<{name}>" for name in ("pad", "bos", "eos")},
        extra_special_tokens=named,
        model_input_names=["input_ids", "attention_mask"],
        padding_side="left",
    )


def _small(cls: Any, settings: Settings, changes: Mapping[str, Any]) -> Any:
    """Returns an image or video processor, with each size that it has made small."""
    default, side = cls(), tile_side(settings)
    size = {key: value for key, value in dict(getattr(default, "size", None) or {}).items() if value}
    areas = {"shortest_edge": side**2 // 4, "longest_edge": 8 * side**2}
    edges = areas if max(size.values(), default=0) > 10_000 else {"longest_edge": 2 * side}
    is_square = isinstance(getattr(default, "patch_size", 0), int)
    small = {
        "size": {key: edges.get(key, side) for key in size},
        "crop_size": {"height": side, "width": side},
        "tile_size": side,
        "max_image_size": {"longest_edge": side},
        "min_pixels": areas["shortest_edge"],
        "max_pixels": areas["longest_edge"],
        "max_patches": 4,
        "image_grid_pinpoints": settings.get("image_grid_pinpoints"),
        "merge_size": setting(settings, "spatial_merge_size", "merge_size"),
        "temporal_patch_size": setting(settings, "temporal_patch_size"),
        "patch_size": side // 4 if is_square else {"height": side // 4, "width": side // 4},
    }
    # On 4.56, Qwen2-VL's video processor overwrites its class's limits with None, unless a checkpoint gives them.
    taken = {key for key in small if getattr(cls if key.endswith("_pixels") else default, key, None)}
    taken |= {key for key in small if getattr(default, key, None)}
    return cls(**{key: value for key, value in small.items() if value and key in taken} | dict(changes))


def _template(image: str, video: str, bos: str) -> str:
    return (
        bos + "{% for m in messages %}<turn>{% if m['content'] is string %}{{ m['content'] }}{% else %}"
        "{% for c in m['content'] %}{% if c['type'] == 'image' %}" + image + "{% elif c['type'] == 'video' %}" + video +
        "{% else %}{{ c['text'] }}{% endif %}{% endfor %}{% endif %}<eos>{% endfor %}"
        "{% if add_generation_prompt %}<turn>A:{% endif %}"
    )  # fmt: skip


def _built(family: str, settings: Settings, hints: Hints) -> Any:
    families = family, hints.like
    cls = _class(auto.processing_auto.PROCESSOR_MAPPING_NAMES, *families)
    modules = [sys.modules[base.__module__] for base in cls.__mro__ if ".models." in base.__module__]
    pooled = setting(settings, "downsample_factor", "scale_factor", "downsample_ratio", "pixel_shuffle_ratio")
    count = setting(settings, "image_seq_length", "mm_tokens_per_image") or (4 if pooled else 16)
    parts: dict[str, Callable[[], Any]] = {
        "tokenizer": lambda: _tokenizer("".join(map(inspect.getsource, modules)), settings, hints),
        "image_processor": lambda: _small(
            _class(auto.image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES, *families), settings, hints.images
        ),
        "video_processor": lambda: _small(
            _class(auto.video_processing_auto.VIDEO_PROCESSOR_MAPPING_NAMES, *families, "qwen2_vl"),
            settings,
            hints.videos,
        ),
        "feature_extractor": lambda: getattr(transformers, hints.audio)(),
    }
    shared = ("vision_feature_select_strategy", "spatial_merge_size", "downsample_factor")
    values = {key: setting(settings, key) for key in shared}
    values |= {"patch_size": tile_side(settings) // 4, "img_size": tile_side(settings)}
    values |= dict.fromkeys(("image_seq_length", "image_seq_len", "num_image_tokens"), count)
    values["num_additional_image_tokens"] = int("clip" in (settings.get("vision_config") or {}).get("model_type", ""))
    wanted = inspect.signature(cls.__init__).parameters
    arguments = {key: make() for key, make in parts.items() if key in wanted}
    arguments |= {key: value for key, value in values.items() if key in wanted and value is not None}
    # 4.x wants the family's own class of tokenizer.
    check = "check_argument_for_proper_class"
    unchecked = {check: mock.DEFAULT} if hasattr(cls, check) else {"tokenizer_class": "AutoTokenizer"}
    with mock.patch.multiple(cls, **unchecked):
        return cls(**arguments | hints.processor)


def processor_for(family: str, settings: Settings, hints: Hints) -> object:
    """Builds the processor, and writes the tokenizer's ids into the settings. The commonest marker is the image's."""
    processor = _built(family, settings, hints)
    vars(processor).update(hints.attributes)
    tokenizer = processor.tokenizer
    for key in settings:
        if match := _MARKER_ID.fullmatch(key):
            marker = getattr(processor, match[1], None) or getattr(tokenizer, match[1])
            settings[key] = tokenizer.convert_tokens_to_ids(str(marker))
    image = hints.image or str(processor.image_token)
    video = hints.video or str(getattr(processor, "video_token", ""))
    ids = processor(text=[image], images=[[Image.new("RGB", (128, 64), "red")]], return_tensors="pt")["input_ids"]
    counts = collections.Counter(token for token in ids[0].tolist() if token != BOS)
    commonest = max((token for token in counts if token > EOS), key=counts.__getitem__)
    settings |= {key: commonest for key in ("image_token_id", "image_token_index") if key in settings}
    pairs = [[settings.get(f"{kind}_{end}_token_id") for end in ("start", "end")] for kind in ("vision", "image")]
    if len(counts) == 1 and (pair := next((pair for pair in pairs if None not in pair), None)):
        image, video = (text.join(tokenizer.convert_ids_to_tokens(pair)) for text in (image, video))
    settings |= {key: tokenizer.convert_tokens_to_ids(token) for key, token in hints.ids.items()}
    processor.chat_template = _template(image, video, "<bos>" * hints.adds_bos)
    return processor


def with_tool_calls(processor: Processor) -> Any:
    """Returns a copy that writes and reads a call as JSON in brackets."""
    processor = copy.deepcopy(processor)
    calls = "{% for call in m.get('tool_calls', []) %}({{ call['function'] | tojson }}){% endfor %}<eos>"
    processor.chat_template = processor.chat_template.replace("<eos>", calls)
    call = {"open": "(", "close": ")", "repeats": True, "content": "json"}
    call["transform"] = {"type": "function", "function": "{content}"}
    fields = {"tool_calls": call, "content": {"close": "<eos>", "content": "text"}}
    if is_loaded_within("trl", "<1.8"):
        wrapping = {"transform": "{type: 'function', function: @}"}
        each = {"x-parser": "json", "x-parser-args": wrapping, "type": "object", "additionalProperties": {}}
        properties = {"role": {"const": "assistant"}, "content": {"type": "string"}}
        listed = {"tool_calls": {"type": "array", "x-regex-iterator": r"\((.+?)\)", "items": each}}
        pattern = r"^(?P<content>[^(<]*)(?P<tool_calls>\(.*\))?"
        schema = {"x-regex": pattern, "type": "object", "properties": properties | listed}
        processor.tokenizer.response_schema = schema
        return processor
    processor.tokenizer.response_template = {
        "defaults": {"role": "assistant"},
        "start_anchor": "<turn>A:",
        "fields": fields,
    }
    return processor
