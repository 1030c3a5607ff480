"""Finds a row's tokens in a batch of that one row, and which of them the loss is taken on."""

import itertools
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

from vlfix._preview.findings import Piece


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    trained: list[bool] | None
    """It is None where the batch does not say."""


def _rows(batch: Mapping[str, Any], name: str) -> list[list[int]] | None:
    value: Any = batch.get(name)
    rows = value.tolist() if hasattr(value, "tolist") else value
    return rows if isinstance(rows, list) and rows and isinstance(rows[0], list) else None


def _with_prefix(batch: Mapping[str, Any], prefix: str, is_an_encoder_decoder: bool) -> list[Tokens]:
    all_ids = _rows(batch, f"{prefix}input_ids") or []
    labels, marks, masks = (_rows(batch, prefix + name) for name in ("labels", "completion_mask", "attention_mask"))
    found = []
    for place, ids in enumerate(all_ids):
        trained, answer = None if marks is None else list(map(bool, marks[place])), []
        if labels and is_an_encoder_decoder:
            trained, answer = [False] * len(ids), [label for label in labels[place] if label >= 0]
        elif labels and len(labels[place]) == len(ids):
            # Nothing predicts a sequence's first token.
            trained = [label >= 0 and at > 0 for at, label in enumerate(labels[place])]
        # Padding stays in sight where it is trained.
        kept = [at for at in range(len(ids)) if not masks or masks[place][at] or (trained and trained[at])]
        marked = None if trained is None else [trained[at] for at in kept] + [True] * len(answer)
        found.append(Tokens([ids[at] for at in kept] + answer, marked))
    return found


def sequences_in(batch: Mapping[str, Any], is_an_encoder_decoder: bool) -> list[Tokens]:
    prefixes = [name.removesuffix("input_ids") for name in batch if name.endswith("input_ids")]
    # KTO's second pass pairs the prompt with another row's answer.
    prefixes = [prefix for prefix in prefixes if not prefix.startswith(("KL_", "decoder_"))]
    found = {prefix: _with_prefix(batch, prefix, is_an_encoder_decoder) for prefix in prefixes}
    if marked := [each for sequences in found.values() for each in sequences if each.trained is not None]:
        return marked
    if found.keys() >= {"prompt_", "chosen_", "rejected_"}:  # DPO joins these in its loss, before TRL 0.29
        prompt, answers = found["prompt_"][0].ids, [found[prefix][0].ids for prefix in ("chosen_", "rejected_")]
        return [Tokens(prompt + answer, [False] * len(prompt) + [True] * len(answer)) for answer in answers]
    return [each for sequences in found.values() for each in sequences]


def pieces_of(tokens: Tokens, placeholders: Container[int], tokenizer: Any) -> list[Piece]:
    def decoded(ids: list[int]) -> str:
        if not hasattr(tokenizer, "decode"):
            return f"{' '.join(map(str, ids))} "
        return tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    pieces, before = [], list[int]()
    pairs = zip(tokens.ids, tokens.trained or [False] * len(tokens.ids), strict=True)
    for (is_trained, marker), run in itertools.groupby(pairs, lambda p: (p[1], p[0] if p[0] in placeholders else None)):
        ids = [token for token, _ in run]
        if marker is not None:
            pieces.append(Piece(f"{decoded([marker]).strip()}×{len(ids)}", is_trained, is_folded=True))
        else:  # SentencePiece drops the space that opens a text, so each piece is decoded after the token before it
            lead, whole = decoded(before) if before else "", decoded(before + ids)
            pieces.append(Piece(whole[len(lead) :] if whole.startswith(lead) else decoded(ids), is_trained))
        before = ids[-1:]
    return pieces
