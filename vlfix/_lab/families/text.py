"""A tokenizer that spells text out by character, and a chat template, for the real processors."""

from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, processors

from vlfix._lab.families.parts import BOS, FIRST_WORD

_END = "<end_of_utterance>"


def spelling_tokenizer(*markers: str, adds_bos: bool = False, kind: Any = None, **named: str) -> object:
    """Builds a tokenizer whose `markers` take the ids from `IMAGE` on, in the order of `parts`."""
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


def chat_template(image: str, opening: str = "") -> str:
    parts = "{% for part in turn.content %}{{ '" + image + "' if part.type == 'image' else part.text }}{% endfor %}"
    content = "{% if turn.content is string %}{{ turn.content }}{% else %}" + parts + "{% endif %}"
    turns = "{% for turn in messages %}Q:" + content + _END + "{% endfor %}"
    return opening + turns + "{% if add_generation_prompt %}Answer:{% endif %}"
