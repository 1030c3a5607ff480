"""Finds the samples in a call: a row without its padding, or one part of a packed row."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from vlfix._verify.calls import ModelCall, Targets
from vlfix._verify.policy import Policy
from vlfix._verify.verdicts import CannotCheck

_Item = TypeVar("_Item")
MOST_TARGETS = 64
_FEWEST_TARGETS = 8
_WITHOUT_LABELS = 32


@dataclass(frozen=True)
class Span:
    row: int
    columns: list[int]
    tokens: list[int]
    complaint: str = ""
    """What is wrong with its mask, as far as the ids show."""
    masked: Sequence[int] = ()
    """The rest of its row. A dummy image's placeholders may be there."""

    @property
    def with_padding(self) -> list[int]:
        return [*self.tokens, *self.masked]

    def count(self, ids: set[int]) -> int:
        return sum(token in ids for token in self.tokens)


def spread(items: Sequence[_Item], most: int) -> list[_Item]:
    """Returns evenly spaced items, with the first among them."""
    return list(items[:: -(-len(items) // max(most, 1)) or 1])


def as_text(tokens: Sequence[int]) -> str:
    """Returns one character for each id, so that `str.find` can look for a run of them."""
    return "".join(chr(token % 0x110000) for token in tokens)


def _mask_of(call: ModelCall) -> list[list[int]]:
    """Returns each column's mask. Some packers number their samples there."""
    mask, (rows, width) = call.inputs.get("attention_mask"), call.shape
    if mask is None:
        return [[1] * width] * rows
    if getattr(mask, "ndim", 0) == 4 and mask.shape[-2:] == (width, width):
        diagonal = mask[:, 0].diagonal(dim1=1, dim2=2).expand(rows, -1)
        return (diagonal == 0 if diagonal.is_floating_point() else diagonal).long().tolist()
    if getattr(mask, "shape", None) != (rows, width):
        raise CannotCheck("the attention mask has a form that cannot be split by row")
    return mask.long().tolist()


def _starts(call: ModelCall) -> set[tuple[int, int]]:
    """Returns the places at which the positions or the given lengths say that a sample begins."""
    rows, width = call.shape
    starts = set()
    if torch.is_tensor(edges := call.inputs.get("cu_seq_lens_q")) and rows == 1:
        starts |= {(0, edge) for edge in edges.flatten().tolist()}
    if torch.is_tensor(positions := call.inputs.get("position_ids")) and positions.shape[-1] == width:
        if positions.ndim == 3:  # M-RoPE. With four planes, the first counts the tokens
            positions = positions[0] if len(positions) == 4 else positions.amax(0)
        starts |= set(map(tuple, (positions == 0).expand(rows, width).nonzero().tolist()))
    return starts


def _leading(tokens: Sequence[int], token: int | None) -> int:
    return sum(1 for _ in itertools.takewhile(lambda each: each == token, tokens))


def _unpacked(policy: Policy, row: int, tokens: list[int], mask: list[int]) -> Span:
    """Returns a row's real tokens. The ids overrule the mask only where they plainly show it to be out of place."""
    pad, width = policy.special_id("pad"), len(tokens)
    attended = [column for column in range(width) if mask[column]]
    first, last, pads, complaint = attended[0], attended[-1], _leading(tokens, pad), ""
    # One attended pad may be a BOS, or the end of the document before.
    may_open_a_row = pad in (policy.special_id("bos"), policy.special_id("eos"))
    ends_in_pads = tokens[last:] == [pad] * (width - last) and last + 1 < width and not may_open_a_row
    if pads >= 2 and pads - first > may_open_a_row and pads <= last:
        first, complaint = pads, f"Its prompt has {pads - first} pad tokens that are not masked."
    elif pads < first and len(set(tokens[pads:first]) - {pad}) == first - pads and (pads >= 2 or ends_in_pads):
        first, complaint = pads, f"Its mask hides its first {first - pads} tokens, and so lies beside the ids."
    columns = [column for column in range(first, last + 1) if mask[column] or tokens[column] != pad]
    return Span(row, columns, [tokens[column] for column in columns], complaint, tokens[:first] + tokens[last + 1 :])


def spans_of(policy: Policy, call: ModelCall) -> list[Span]:
    spans, starts = [], _starts(call)
    for row, (tokens, mask) in enumerate(zip(call.tokens(), _mask_of(call), strict=True)):
        parts: list[list[int]] = []
        for column in filter(mask.__getitem__, range(len(mask))):
            if not parts or (row, column) in starts or mask[column] != mask[parts[-1][-1]]:
                parts.append([])
            parts[-1].append(column)
        if not parts:
            spans.append(Span(row, [], [], masked=tokens))
        elif len(parts) > 1:
            spans += [Span(row, columns, [tokens[column] for column in columns]) for columns in parts]
        elif getattr(call.inputs.get("attention_mask"), "ndim", 2) == 2:
            spans.append(_unpacked(policy, row, tokens, mask))
        else:
            spans.append(replace(_unpacked(policy, row, tokens, mask), complaint=""))
    return spans


def targets_of(policy: Policy, call: ModelCall, span: Span) -> Targets:
    """Returns tokens that the loss is likely to use: those with labels, or else the sample's last."""
    tokens = dict(zip(span.columns[1:], span.tokens[1:], strict=True))
    text = [column for column, token in tokens.items() if token not in policy.placeholders]
    # BLIP-2's processor pads inside a row. The token after such a gap is predicted from a pad, and no loss uses it.
    real = set(span.columns)
    chosen = [column for column in text if column - 1 in real][-_WITHOUT_LABELS:]
    if call.labels is not None and call.labels.shape == call.shape:
        labels = call.labels[span.row].tolist()
        chosen = [column for column in text if labels[column] >= 0]
    elif isinstance(call.logits_to_keep, int) and call.logits_to_keep > 1:
        chosen = [column for column in text if column > call.shape[1] - call.logits_to_keep]
    return {(span.row, column): tokens[column] for column in spread(chosen, MOST_TARGETS) or text[-_FEWEST_TARGETS:]}


def hides_an_image(policy: Policy, call: ModelCall) -> bool:
    """Says whether a row attends to some of its tokens, and to none of its placeholders."""
    for tokens, mask in zip(call.tokens(), _mask_of(call), strict=True):
        marked = [is_attended for token, is_attended in zip(tokens, mask, strict=True) if token in policy.placeholders]
        if marked and any(mask) and not any(marked):
            return True
    return False
