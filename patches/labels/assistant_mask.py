"""A processor measures the assistant's turns in the template's text, and marks them in a text that has grown since.

Each placeholder before a turn has become many by then, so the mask is empty or lies on other tokens. The turns are now
marked in the template's own text, and each one's tokens are then found among those that the processor has made.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import ErrorPattern, Fault, Wrap
from vlfix._seams import places
from vlfix._seams.context import context
from vlfix._seams.subject import Subject
from vlfix._seams.upstream import Processor

_FLAG = "return_assistant_tokens_mask"
_UNCUT = {"truncation": False, "max_length": None, "padding": True}


@dataclass
class Rendering:
    """What the chat template has written: each conversation's text, and where the assistant's turns lie in it."""

    texts: Sequence[str] = field(default_factory=list)
    turns: Sequence[Sequence[tuple[int, int]]] = field(default_factory=list)


def note_the_turns(call: Call) -> object:
    if context.rendering is None:
        return call.run()
    call.set(_FLAG, True)
    result = context.rendering.texts, context.rendering.turns = call.run()
    return result


def _starts_of(run: str, text: str) -> list[int]:
    starts = [text.find(run)]
    while starts[-1] >= 0:
        starts.append(text.find(run, starts[-1] + 1))
    return starts[:-1]


def _start_among(grown: str, written: str, start: int, end: int) -> int:
    """Returns where `written[start:end]` has gone. The same run may occur elsewhere, so its occurrences are counted."""
    # If an image's own tokens spell the run too, the counts differ, and more of what leads up to it is taken.
    for lead in range(start + 1):
        run = written[start - lead : end]
        before, after = _starts_of(run, written), _starts_of(run, grown)
        if len(before) == len(after):
            return after[before.index(start - lead)] + lead
        if not after:
            break
    raise ValueError(
        "vlfix: the processor rewrites an assistant's turn, so its tokens cannot be marked. Keep media out of the "
        "template's `generation` blocks, or make the labels yourself. (assistant-mask)"
    )


def _mask(tokenizer: Any, text: str, turns: Sequence[tuple[int, int]], ids: Sequence[int]) -> list[int]:
    plain = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    written, grown = ("".join(chr(token % 0x110000) for token in each) for each in (plain["input_ids"], ids))
    mask = [0] * len(ids)
    for first, last in turns:
        inside = [at for at, (start, end) in enumerate(plain["offset_mapping"]) if start < last and end > first]
        if inside:
            start, length = _start_among(grown, written, inside[0], inside[-1] + 1), inside[-1] + 1 - inside[0]
            mask[start : start + length] = [1] * length
    return mask


def _as_lists(rows: Any) -> list[list[int]]:
    return rows.tolist() if hasattr(rows, "tolist") else rows


def _uncut_ids(call: Call) -> list[list[int]] | None:
    """Returns the ids once more, without the cut, if the caller has asked for one."""
    nested = call.get("processor_kwargs") or {}
    homes = [call.kwargs, nested, call.kwargs.get("text_kwargs") or {}, nested.get("text_kwargs") or {}]
    if not any(home.get("truncation") or home.get("max_length") for home in homes):
        return None

    def uncut(options: Mapping[str, Any]) -> dict[str, Any]:
        inner = {name: uncut(options[name]) for name in ("processor_kwargs", "text_kwargs") if options.get(name)}
        return {**options, **inner} | (_UNCUT if options.keys() & {"truncation", "max_length"} else {})

    again = call.copy()
    again.kwargs = uncut(call.kwargs)
    output = again.run()
    pairs = zip(_as_lists(output["input_ids"]), _as_lists(output["attention_mask"]), strict=True)
    return [[token for token, is_real in zip(*pair, strict=True) if is_real] for pair in pairs]


def _masks(processor: Processor, rendering: Rendering, output: Any, uncut: list[list[int]] | None) -> list[list[int]]:
    masks, rows = [], _as_lists(output["input_ids"])
    attended = _as_lists(output["attention_mask"]) if "attention_mask" in output else [[1] * len(ids) for ids in rows]
    for row, ids in enumerate(rows):
        columns = [column for column, is_real in enumerate(attended[row]) if is_real]
        whole = uncut[row] if uncut else [ids[column] for column in columns]
        marks = _mask(processor.tokenizer, rendering.texts[row], rendering.turns[row], whole)
        marks = marks[-len(columns) :] if processor.tokenizer.truncation_side == "left" else marks
        marked = {column for column, is_marked in zip(columns, marks, strict=False) if is_marked}
        masks.append([int(column in marked) for column in range(len(ids))])
    return masks


def mark_the_turns(call: Call) -> object:
    is_fast = getattr(getattr(call.instance, "tokenizer", None), "is_fast", False)
    is_asked = call.get(_FLAG) and call.get("tokenize") and call.get("return_dict")
    if not is_asked or not is_fast or call.get("continue_final_message"):  # stock refuses the last two by name
        return call.run()
    call.set(_FLAG, False)
    uncut = _uncut_ids(call)
    with context.having(rendering=(rendering := Rendering())):
        output = call.run()
    masks, ids = _masks(call.instance, rendering, output, uncut), output["input_ids"]
    acted(__name__)
    if isinstance(ids, list):
        output["assistant_masks"] = masks
    else:
        output["assistant_masks"] = ids.new_tensor(masks) if hasattr(ids, "new_tensor") else ids * 0 + masks
    return output


_ASKING_THE_WRONG_OBJECT = "processing_utils.py:apply_chat_template feature_extraction_utils.py:__getattr__"
FAULT = Fault(
    id="assistant-mask",
    kind="wrong",
    trigger="Making labels from a processor's assistant mask, for conversations with media.",
    setting="a processor's assistant mask",
    effect="The assistant mask is empty or lies beside the answers, so other tokens are trained, or none.",
    remedy="The mask marks exactly the assistant's tokens.",
    affects={"transformers": ">=4.53"},
    requires=["turn-images"],
    harms=Subject.sees_images,
    stock_runs=(),
    evidence=lambda trainer, _: getattr(trainer.args, "assistant_only_loss", False),
    errors=[
        ErrorPattern(
            "list index out of range", inside=["processing_utils.py:apply_chat_template"], needs_a_traceback=True
        ),
        ErrorPattern("AttributeError", inside=[_ASKING_THE_WRONG_OBJECT], needs_a_traceback=True),
    ],
    upstream=["https://github.com/huggingface/transformers/issues/46559"],
    fixes=[
        Wrap(
            "transformers.processing_utils:ProcessorMixin.apply_chat_template",
            around=mark_the_turns,
            place=places.AtProcessor.ASSISTANT_MASK,
        ),
        Wrap("transformers.utils.chat_template_utils:render_jinja_template", around=note_the_turns, needs=(_FLAG,)),
    ],
)
