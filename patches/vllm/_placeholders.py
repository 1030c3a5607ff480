"""Turns a prompt's expanded images back into placeholders, wherever in it they stand.

The real processor shows what each image becomes, so no family's layout is known here. All other ids stay as they
are: a later turn holds sampled tokens, which no tokenizer would give back from their text.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vlfix._seams.trainers.rollout import outside_the_rollout
from vlfix._seams.trainers.samples import blank, showing
from vlfix._seams.upstream import Processor


@dataclass(frozen=True)
class Expansion:
    """What a placeholder becomes. Text at its edges, such as Gemma3's blank lines, merges with its neighbours."""

    before: str
    core: list[int]
    """From its first special token to its last."""
    after: str


class Placeholders:
    def __init__(self, processor: Processor) -> None:
        self.processor, self._tokenizer = processor, processor.tokenizer
        self._added = {id_ for id_, token in self._tokenizer.added_tokens_decoder.items() if token.content.strip()}
        self._known: dict[tuple[Any, ...], list[Expansion]] = {}
        with outside_the_rollout():
            rendered = processor.apply_chat_template(showing([blank("image")]).prompt, tokenize=False)
        names = [str(getattr(processor, name, None)) for name in ("image_token", "boi_token")]
        self._placeholder = next((name for name in names if name in rendered), None)

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False)["input_ids"])

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def _expansion(self, ids: list[int]) -> Expansion:
        first, *_, last = [place for place, token in enumerate(ids) if token in self._added] * 2
        return Expansion(self._decode(ids[:first]), ids[first : last + 1], self._decode(ids[last + 1 :]))

    def _expansions(self, images: Sequence[object], options: dict[str, object]) -> list[Expansion]:
        """Expands a row's images together, since some processors tile an image only when it is alone."""
        key = tuple(getattr(image, "shape", None) or getattr(image, "size", image) for image in images)
        if key not in self._known:
            fence = self._tokenizer.eos_token
            text = fence + "".join(f"{self._placeholder}{fence}" for _ in images)
            with outside_the_rollout():
                output = self.processor(text=[text], images=[list(images)], **options, return_tensors="pt")
            ids = output["input_ids"][0][output["attention_mask"][0].bool()].tolist()
            edges = [place for place, token in enumerate(ids) if token == self._tokenizer.eos_token_id]
            self._known[key] = [
                self._expansion(ids[start + 1 : end]) for start, end in itertools.pairwise(edges[: len(images) + 1])
            ]
        return self._known[key]

    def _without(self, edge: str, ids: list[int], at_end: bool) -> list[int]:
        """Takes an edge's text off one end of the ids, and touches as few of them as it can."""
        for count in range(1, min(len(ids), len(edge)) + 1):
            text = self._decode(ids[-count:] if at_end else ids[:count])
            if at_end and text.endswith(edge):
                return ids[:-count] + self._encode(text.removesuffix(edge))
            if not at_end and text.startswith(edge):
                return self._encode(text.removeprefix(edge)) + ids[count:]
        return ids

    def frame_length(self, marker: int | None) -> int:
        """Returns how many other tokens a small image's placeholder becomes. vLLM may count them as the image's."""
        if self._placeholder is None:
            return 0
        (expansion,) = self._expansions([blank("image")["image"]], {})
        return len(
            self._encode(expansion.before) + expansion.core + self._encode(expansion.after)
        ) - expansion.core.count(marker or -1)

    def collapse(self, ids: list[int], images: Sequence[object], options: dict[str, object]) -> list[int] | None:
        """Returns the ids with a placeholder for each image, or None unless each expansion is found, in order."""
        if self._placeholder is None:
            return None
        done, rest = [], list(ids)
        for expansion in self._expansions(images, options):
            starts = (place for place, token in enumerate(rest) if token == expansion.core[0])
            if (
                start := next((s for s in starts if rest[s : s + len(expansion.core)] == expansion.core), None)
            ) is None:
                return None
            done += self._without(expansion.before, rest[:start], at_end=True) + self._encode(self._placeholder)
            rest = self._without(expansion.after, rest[start + len(expansion.core) :], at_end=False)
        return done + rest
