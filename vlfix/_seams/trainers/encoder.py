"""Model inputs for exactly the rows at hand, from the real processor.

It knows no input by name. Which inputs run along the tokens, and which have an entry for each row, it finds by trying
the processor on blank images.
"""

import contextlib
import functools
import inspect
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vlfix._engine.stack import is_loaded_within
from vlfix._seams.trainers.rollout import outside_the_rollout
from vlfix._seams.trainers.samples import Sample, blank, showing, source_of
from vlfix._seams.trainers.state import state_of
from vlfix._seams.upstream import Processor, Tensor, Trainer

_NOT_PASSED_ON = ("attention_mask", "labels")


@dataclass(frozen=True)
class Encoded:
    tokens: dict[Sample, dict[str, Tensor]]
    """Each sample's per-token inputs, [length, ...], without padding."""
    media: dict[str, Any]
    """All other inputs, for the samples in their order."""


def _groups(samples: Sequence[Sample]) -> list[list[Sample]]:
    """Groups the rows by their kinds of media, since processors mishandle a row that lacks what its neighbours have."""
    kinds = list(dict.fromkeys(sample.kinds for sample in samples))
    if any(one & other for one, other in itertools.combinations(kinds, 2)):
        return [group for has in (True, False) if (group := [s for s in samples if bool(s.kinds) is has])]
    return [[sample for sample in samples if sample.kinds == group_kinds] for group_kinds in kinds]


def _has_decoded_videos(samples: Sequence[Sample]) -> bool:
    return any(not isinstance(part.get("video", ""), str) for sample in samples for part in sample.media("video"))


class Encoder:
    def __init__(self, processor: Processor) -> None:
        self.processor = processor

    def run(self, samples: Sequence[Sample], is_padded: bool = True) -> dict[str, Any]:
        """Returns the processor's output as the trainer's own call would get it: padded tensors, or else lists."""
        options: dict[str, Any] = {**samples[0].options, "return_tensors": "pt" if is_padded else None}
        prompts = [sample.prompt for sample in samples]
        with outside_the_rollout() if is_padded else contextlib.nullcontext():
            if isinstance(prompts[0], str):
                images = [list(sample.images) for sample in samples] if samples[0].images else None
                return dict(self.processor(text=prompts, images=images, **options | {"padding": is_padded}))
            if is_loaded_within("transformers", "<4.56") and _has_decoded_videos(samples):
                return self._run_on_rendered_prompts(samples, options, is_padded)
            apply = self.processor.apply_chat_template
            if self._reads_processor_kwargs(options):
                options["processor_kwargs"] = {**(options.get("processor_kwargs") or {}), "padding": is_padded}
            else:
                options["padding"] = is_padded
            return dict(apply(prompts, **options | {"tokenize": True, "return_dict": True}))

    def for_the_processor(self, options: dict[str, Any]) -> dict[str, Any]:
        """Returns them as `apply_chat_template` takes them in this release."""
        return {"processor_kwargs": options} if self._reads_processor_kwargs({}) else options

    def _reads_processor_kwargs(self, options: Mapping[str, object]) -> bool:
        """Says whether `processor_kwargs` would take effect."""
        # transformers drops that dict for any keyword which is neither its own nor a variable of the chat template.
        parameters = inspect.signature(self.processor.apply_chat_template).parameters
        words = re.findall(r"\w+", str(options.get("chat_template") or self.processor.chat_template))
        return "processor_kwargs" in parameters and not options.keys() - parameters.keys() - set(words)

    def _run_on_rendered_prompts(self, samples: Sequence[Sample], options: dict[str, object], is_padded: bool) -> Any:
        """Renders the prompts first, since before 4.56 `apply_chat_template` takes a video only as a path or URL."""
        texts = [
            self.processor.apply_chat_template(sample.prompt, **sample.options, tokenize=False) for sample in samples
        ]
        images = [list(map(source_of, sample.media("image"))) for sample in samples]
        videos = [part["video"] for sample in samples for part in sample.media("video")]
        given = {"padding": is_padded, "return_tensors": options["return_tensors"], "add_special_tokens": False}
        return dict(self.processor(text=texts, images=images if any(images) else None, videos=videos, **given))

    def showing(self, *media: Mapping[str, object], words: str = ".") -> Sample:
        if getattr(self.processor, "chat_template", None):
            return showing(media, words)
        return Sample(str(getattr(self.processor, "image_token", "")) * len(media) + words, [m["image"] for m in media])

    @functools.cached_property
    def with_one_image(self) -> dict[str, Any]:
        return self.run([self.showing(blank("image"))])

    @functools.cached_property
    def with_a_wide_image(self) -> dict[str, Any]:
        """A processor that tiles does so here. One that keeps an image's own size gets a small one, to save memory."""
        size = (192, 64) if "image_grid_thw" in self.with_one_image else (1536, 512)
        return self.run([self.showing(blank("image", *size))])

    @functools.cached_property
    def with_two_images(self) -> dict[str, Any]:
        """In one row."""
        return self.run([self.showing(blank("image"), blank("image"))])

    @functools.cached_property
    def per_token(self) -> frozenset[str]:
        """The inputs that grow with the text."""
        short, long = self.with_one_image, self.run([self.showing(blank("image"), words="One more time .")])
        shapes = {name: (getattr(short[name], "shape", ()), getattr(long[name], "shape", ())) for name in short}
        return frozenset(name for name, (one, other) in shapes.items() if one[1:2] != other[1:2])

    def _is_per_token(self, name: str, value: Any, ids: Tensor) -> bool:
        if getattr(value, "shape", ())[:2] != ids.shape:
            return False
        return name in ("input_ids", "assistant_masks") or name.endswith("token_type_ids") or name in self.per_token

    def _with_every_row(self, name: str, value: object, is_shown: Sequence[bool]) -> Any:
        """Adds a blank entry for each row that lacks this kind of media, to an input that has an entry for each row."""
        import torch

        if all(is_shown) or not torch.is_tensor(value) or len(value) != sum(is_shown):
            return value
        if name not in self.with_one_image or len(self.with_two_images[name]) != 1:
            return value
        if len(self.run([self.showing(blank("image"))] * 2)[name]) != 2:  # all rows are packed into one entry
            return value
        whole = value.new_zeros(len(is_shown), *value.shape[1:])
        whole[torch.tensor(is_shown, device=value.device)] = value
        return whole

    def encode(
        self, samples: Sequence[Sample], with_text_rows: bool = False, whole: Mapping[str, Any] | None = None
    ) -> Encoded:
        """Encodes these samples, and parts the per-token inputs from the media."""
        import torch

        # `whole` is the processor's padded output for these samples, where the trainer has already asked for it.
        encoded, groups = Encoded({}, {}), _groups([sample for sample in samples if sample.kinds or with_text_rows])
        is_whole = whole is not None and groups == [list(samples)]
        outputs = [dict(whole or {}) if is_whole else self.run(group) for group in groups]
        # InternVL's `pixel_values` hold the images and the videos' frames, in the order of their rows.
        if is_interleaved := sum("pixel_values" in output for output in outputs) > 1:
            chosen = [sample for sample in samples if sample.kinds or with_text_rows]
            groups = [list(group) for _, group in itertools.groupby(chosen, lambda sample: sample.kinds)]
            outputs = list(map(self.run, groups))
        for group, output in zip(groups, outputs, strict=True):
            ids, real = output["input_ids"], output["attention_mask"].bool()
            output = {name: value for name, value in output.items() if name not in _NOT_PASSED_ON}
            names = [name for name, value in output.items() if self._is_per_token(name, value, ids)]
            for row, sample in enumerate(group):
                encoded.tokens[sample] = {name: output[name][row][real[row]] for name in names}
            is_shown = [sample in group for sample in samples]
            for name in [name for name in output if name not in names and group[0].kinds]:
                encoded.media[name] = self._with_every_row(name, output[name], is_shown)
        if is_interleaved:
            encoded.media["pixel_values"] = torch.cat(
                [encoding["pixel_values"] for encoding in outputs if "pixel_values" in encoding]
            )
        return encoded


def encoder_of(trainer: Trainer) -> Encoder:
    state = state_of(trainer)
    if state.encoder is None or state.encoder.processor is not trainer.processing_class:
        state.encoder = Encoder(trainer.processing_class)
    return state.encoder
