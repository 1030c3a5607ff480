"""Whether a step's media reach the model at all, and the right rows. This makes no pass of its own."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from vlfix._seams.models import submodules, token_id
from vlfix._seams.trainers.redeeming import inputs_taken
from vlfix._seams.trainers.rows import Row, images_of
from vlfix._seams.trainers.samples import Sample, sample_of
from vlfix._seams.trainers.tickets import are_tickets
from vlfix._seams.upstream import Module, Trainer
from vlfix._verify.calls import ModelCall, media_in
from vlfix._verify.collating import Collated
from vlfix._verify.evidence import unseen_columns
from vlfix._verify.own_sample import encodings
from vlfix._verify.pairing import has_swapped_images
from vlfix._verify.policy import Policy
from vlfix._verify.rollout import Rollouts
from vlfix._verify.rows import sample_alone
from vlfix._verify.spans import spans_of

_MOST_ENCODED = 8
_SWAPPED = "Some rows have the images of other rows"


def sample_of_row(row: Row) -> Sample:
    return sample_of(row.get("prompt", row.get("messages")), images_of(row))


def unfilled_placeholders(policy: Policy, call: ModelCall, rollouts: Rollouts) -> str | None:
    """Returns the kind of media for which the call has a run of placeholders, and no pixels."""
    media, ids = media_in(call.inputs), call.inputs.get("input_ids")
    if call.has_embeddings or are_tickets(call.inputs.get("pixel_values")) or ids is None:
        return None
    lacks_videos = "pixel_values_videos" in inputs_taken(policy.core) and not any("video" in name for name in media)
    # Some families have one id for both.
    lacks_videos &= token_id(policy.core.config, "video") != token_id(policy.core.config, "image")
    for kind, lacks in (("image", not media), ("video", lacks_videos)):
        marker = token_id(policy.core.config, kind)
        # A model may sample a placeholder, and a text may mention one.
        is_sampled = any(marker in turn.tokens for turn in rollouts.turns)
        if lacks and marker is not None and not is_sampled and ((ids[:, 1:] == marker) & (ids[:, :-1] == marker)).any():
            return kind
    return None


@dataclass
class Arrival:
    policy: Policy
    rollouts: Rollouts
    trainer: Trainer | None = None
    rows: list[Row] = field(default_factory=list)
    """Of an online trainer, as its first micro-batch had them."""
    collated: Collated = field(default_factory=Collated)
    has_media: bool = False
    """Some call of the loss had pixels, or embeddings that may hold them."""
    complaints: list[str] = field(default_factory=list)
    _calls: list[ModelCall] = field(default_factory=list)
    _is_by_the_collator: bool = False

    @functools.cached_property
    def has_media_in_every_row(self) -> bool:
        is_online = bool(self.rows) and all(sample_of_row(row).kinds for row in self.rows)
        return is_online or self.collated.rows_with_media == 1

    def see(self, call: ModelCall) -> None:
        self.has_media |= call.has_embeddings or bool(media_in(call.inputs))
        self._calls.append(call)

    def end_micro_batch(self, inputs: object) -> None:
        calls, self._calls = self._calls, []
        kinds = [unfilled_placeholders(self.policy, call, self.rollouts) for call in calls]
        # Beside a call that has the pixels, one without them is a contrast, and meant.
        if any(kinds) and all(kind or not media_in(call.inputs) for kind, call in zip(kinds, calls, strict=True)):
            self.complaints.append(
                f"The rows have {next(filter(None, kinds))} placeholders, but the loss gets no pixels."
            )
        if calls and isinstance(inputs, Mapping) and (media := media_in(inputs)):
            self._is_by_the_collator = True
            if any(calls[0].inputs.get(name) is not value for name, value in media.items()):
                self._compare_with_the_batch(inputs, calls[0])

    def _compare_with_the_batch(self, inputs: Mapping[str, Any], call: ModelCall) -> None:
        with contextlib.suppress(Exception):  # a collator may add inputs of any form
            batch = ModelCall(call.module, {name: inputs[name] for name in call.inputs if name in inputs})
            spans = spans_of(self.policy, batch)
            if has_swapped_images(
                [sample_alone(self.policy, batch, spans, span).inputs for span in spans], call.inputs
            ):
                self.complaints.append(f"{_SWAPPED}, which they had not in the collator's batch.")

    def _are_swapped_in_the_rollout(self) -> bool:
        pixels = self.rollouts.first_inputs.get("pixel_values")
        if pixels is None or are_tickets(pixels) or not hasattr(self.policy.processor, "image_processor"):
            return False
        with contextlib.suppress(Exception):  # the trainer may read its rows in a way of its own
            rows = [row for place, row in enumerate(self.rows) if not place or row != self.rows[place - 1]]
            if 1 < len(rows) <= _MOST_ENCODED:
                samples = [next(encodings(self.policy.processor, sample_of_row(row))) for row in rows]
                return has_swapped_images(samples, self.rollouts.first_inputs)
        return False

    def complaint(self) -> str | None:
        """Returns what is wrong, once the step's calls have been seen."""
        if not self.policy.sees_images:
            return None
        if self.complaints:
            return self.complaints[0]
        if self.collated.is_swapped:
            return f"{_SWAPPED} when the collator is given several."
        if self.collated.dropped and (self._is_by_the_collator or not self.has_media):
            return f"{self.collated.dropped} Check the collator and `remove_unused_columns`, or remove the column."
        if self.has_media:
            return f"{_SWAPPED} in the rollout." if self._are_swapped_in_the_rollout() else None
        # The step's micro-batches may hold only those rows of a rollout that have no image.
        is_blind = self.rollouts.calls and not media_in(self.rollouts.first_inputs)
        kinds = [sample_of_row(row).kinds - {"audio"} or images_of(row) for row in self.rows]
        if any(kinds) and (is_blind or all(kinds)):
            return "The rows have images, but the loss gets no pixels."
        if self.trainer and not any(kinds) and not media_in(self.rollouts.first_inputs):
            for column in unseen_columns(self.trainer, self.rows):
                remedy = "Rename it to `image`, put its videos in the prompts, or name it in the reward that reads it."
                return f"The model never sees the column `{column}`. {remedy}"
        return None


@contextlib.contextmanager
def noting_detached_parts(policy: Policy, detached: list[str]) -> Iterator[None]:
    """Names the trainable parts beside the decoder that run during a step, and that its backward pass never reaches.

    That is all that shows of a tower whose features the trainer puts into the embeddings by itself.
    """
    path, names = policy.round_the_decoder, {module: name for name, module in policy.model.named_modules()}
    parts = [
        part
        for holder in path[:-1]
        for part in filter(None, holder._modules.values())
        if path[-1] not in submodules(part)
    ]
    ran, reached = set[Module](), set[Module]()

    def note(part: Module, _: Module, __: object, output: object) -> None:
        if not torch.is_tensor(output) or output.is_floating_point():
            ran.add(part)

    with contextlib.ExitStack() as stack:
        for part in [part for part in parts if part is not policy.head]:
            for weight in [weight for weight in part.parameters() if weight.requires_grad]:
                stack.enter_context(weight.register_post_accumulate_grad_hook(lambda _, part=part: reached.add(part)))
            if any(weight.requires_grad for weight in part.parameters()):
                stack.enter_context(part.register_forward_hook(functools.partial(note, part)))
        yield
    detached += sorted(names[part] for part in (ran & names.keys()) - reached)  # a deep copy has the hooks too
