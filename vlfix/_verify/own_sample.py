"""One row, encoded by its processor and scored by the bare model. It shares no input with the rollout or the loss."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from vlfix._engine.stack import is_loaded_within
from vlfix._seams.hooks import overridden
from vlfix._seams.models import token_id
from vlfix._seams.trainers.continuation import has_two_way_prefix
from vlfix._seams.trainers.parts import bare_model
from vlfix._seams.trainers.redeeming import inputs_taken
from vlfix._seams.trainers.rollout import outside_the_rollout
from vlfix._seams.trainers.rows import images_of
from vlfix._seams.trainers.samples import Sample, sample_of
from vlfix._seams.upstream import Processor, Tensor, Trainer
from vlfix._verify.calls import ModelCall, Targets
from vlfix._verify.rollout import MatchedTurn
from vlfix._verify.spans import Span
from vlfix._verify.verdicts import CannotCheck

_MOST_TOKENS = 64
_INPUT_STEPS = ("_generate", "_tokenize_prompts", "_generate_single_turn")


def samples_of(trainer: Trainer, prompts: list[object], images: list[Any] | None) -> list[Sample]:
    options = dict(getattr(trainer, "chat_template_kwargs", None) or {})
    columns = images or [()] * len(prompts)
    # Copies, since a reward may draw on an image before the sample is looked at.
    return [sample_of(prompt, cell or (), **options).snapshot() for prompt, cell in zip(prompts, columns, strict=False)]


@contextlib.contextmanager
def noting_samples(trainer: Trainer, samples: list[Sample]) -> Iterator[None]:
    """Records the rows as the stock code gets them, after a subclass's edits. It records none if that may do more."""
    owners = [next((cls for cls in type(trainer).__mro__ if name in vars(cls)), None) for name in _INPUT_STEPS]
    has_own_steps = any(owner and not owner.__module__.startswith("trl.") for owner in owners)
    if (
        has_own_steps
        or not is_loaded_within("trl", ">=0.20")
        or any(getattr(trainer, name, None) for name in ("tools", "rollout_func"))
    ):
        yield
        return
    name = "_generate" if hasattr(trainer, "_generate") else "_calculate_rewards"
    stock = getattr(trainer, name)

    def noted(first: list[Any], *args: Any, **kwargs: Any) -> object:
        if name == "_generate":
            samples[:] = samples_of(trainer, first, args[0] if args else kwargs.get("images"))
        else:
            shown = [images_of({"image": row.get("image")}) for row in first]
            samples[:] = samples_of(trainer, [row["prompt"] for row in first], shown)
        return stock(first, *args, **kwargs)

    with overridden(trainer, **{name: noted}):
        yield


def encodings(processor: Processor, sample: Sample) -> Iterator[dict[str, Any]]:
    """Yields the sample's encodings with and without a BOS, since trainers differ on that."""
    text, images = sample.prompt, list(sample.images)
    if not isinstance(sample.prompt, str):
        apply = functools.partial(processor.apply_chat_template, [sample.prompt], **sample.options)
        yield dict(apply(tokenize=True, return_dict=True, return_tensors="pt"))
        text, images = apply(tokenize=False)[0], [part["image"] for part in sample.media("image")]
    for adds in (False, True):
        yield dict(
            processor(text=[text], images=[images] if images else None, add_special_tokens=adds, return_tensors="pt")
        )


def _without_pads(ids: list[int], pad: int | None) -> list[int]:
    real = [place for place, token in enumerate(ids) if token != pad]
    return ids[real[0] : real[-1] + 1] if real else []


def _continued(trainer: Trainer, encoded: dict[str, Any], tokens: Tensor) -> tuple[dict[str, Any], Tensor]:
    """Extends a prompt's inputs over its completion."""
    # Where it is not plain how an input goes on over the completion, the first token alone is scored.
    ids = encoded["input_ids"]
    along = [name for name, value in encoded.items() if getattr(value, "shape", ())[:2] == ids.shape]
    types = [name for name in along if name.endswith("token_type_ids")]
    is_plain = set(along) <= {"input_ids", "attention_mask", *types} and not has_two_way_prefix(
        trainer.processing_class
    )
    tokens = tokens[: _MOST_TOKENS if is_plain else 1].cpu()
    tail = tokens[None, :-1]
    tails = {"input_ids": tail, "attention_mask": tail * 0 + 1} | dict.fromkeys(types, tail * 0)
    longer = {
        name: torch.cat([encoded[name], more.to(encoded[name])], 1) for name, more in tails.items() if name in along
    }
    return encoded | longer, tokens


def _placed(trainer: Trainer, inputs: dict[str, object]) -> dict[str, Any]:
    model = bare_model(trainer)
    taken = inputs_taken(model) - {"labels"}
    kept = {name: value for name, value in inputs.items() if name in taken or "pixel" in name}
    for name, value in kept.items():
        if torch.is_tensor(value) and value.is_floating_point() and value.ndim > 1:
            kept[name] = value.to(model.dtype if min(value.element_size(), model.dtype.itemsize) < 4 else value.dtype)
    return dict(trainer._prepare_input(kept))


def call_for(
    trainer: Trainer, sample: Sample, call: ModelCall, span: Span, match: MatchedTurn, targets: Targets
) -> tuple[ModelCall, Span, Targets, int]:
    """Returns a sample's call, its span and targets, and how many pads the trainer's prompt has beyond the processor's.

    It needs the processor to give the trainer's prompt, but for pads, and the same pixels twice.
    """
    processor, config = trainer.processing_class, bare_model(trainer).config
    column, step = min(match.steps.items())
    start = span.columns.index(column) - step  # the first tokens that were drawn may be pads
    prompt, tokens = span.tokens[:start], span.tokens[start:]
    markers = {token_id(config, kind) for kind in ("image", "video")}
    if not hasattr(processor, "image_processor") or not markers.isdisjoint(tokens):
        raise CannotCheck
    pad = processor.tokenizer.pad_token_id
    with outside_the_rollout():  # the call is ours, and no fix of the rollout may edit it
        pairs = zip(encodings(processor, sample), encodings(processor, sample), strict=True)
        for encoded, again in pairs:
            ours = encoded["input_ids"][0].tolist()
            if _without_pads(ours, pad) != _without_pads(prompt, pad) or len(prompt) < len(ours):
                continue
            if not all(value.equal(again[name]) for name, value in encoded.items() if torch.is_tensor(value)):
                break
            inputs, kept = _continued(trainer, encoded, torch.tensor(tokens))
            columns = span.columns[start - len(ours) : start + len(kept)]
            scored = {place: token for place, token in targets.items() if place[1] in columns[len(ours) :]}
            single = ModelCall(call.module, _placed(trainer, inputs) | {"use_cache": False})
            return single, Span(span.row, columns, []), scored, len(prompt) - len(ours)
    raise CannotCheck
