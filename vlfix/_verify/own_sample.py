"""One row, encoded by its processor and scored by the bare model. It shares no input with the rollout or the loss."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from vlfix._seams.models import beneath_peft, takes, token_id
from vlfix._seams.trainers.continuation import has_two_way_prefix
from vlfix._seams.trainers.parts import bare_model
from vlfix._seams.trainers.redeeming import inputs_taken
from vlfix._seams.trainers.rows import images_of
from vlfix._seams.trainers.samples import Sample, sample_of
from vlfix._seams.upstream import Module, Processor, Tensor, Trainer
from vlfix._verify.state import overridden

_MOST_TOKENS = 64
_INPUT_STEPS = ("_generate", "_tokenize_prompts", "_generate_single_turn")


def samples_of(trainer: Trainer, prompts: list[object], images: list[Any] | None) -> list[Sample]:
    options = dict(getattr(trainer, "chat_template_kwargs", None) or {})
    columns = images or [()] * len(prompts)
    return [sample_of(prompt, cell or (), **options) for prompt, cell in zip(prompts, columns, strict=False)]


@contextlib.contextmanager
def noting_samples(trainer: Trainer, samples: list[Sample]) -> Iterator[None]:
    """Records the rows as the stock code gets them, after a subclass's edits. It records none if that may do more."""
    owners = [next((cls for cls in type(trainer).__mro__ if name in vars(cls)), None) for name in _INPUT_STEPS]
    has_own_steps = any(owner and not owner.__module__.startswith("trl.") for owner in owners)
    if has_own_steps or any(getattr(trainer, name, None) for name in ("tools", "rollout_func")):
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


def _encodings(processor: Processor, sample: Sample) -> Iterator[dict[str, Any]]:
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


@dataclass(frozen=True)
class OwnSample:
    inputs: dict[str, Any]
    """Of the prompt, and of all but the last of the tokens."""
    tokens: Tensor
    attended_pads: int
    """How many the trainer's prompt has beyond the processor's."""

    def logps(self, trainer: Trainer, model: Module, temperature: float, head: Module | None = None) -> Tensor:
        """Returns the tokens' log-probs. With `head`, they come from that layer's output, before any scale or cap."""
        count, seen = len(self.tokens), []
        is_sparing = takes(type(beneath_peft(bare_model(trainer))), "forward", "logits_to_keep")
        with contextlib.ExitStack() as stack, trainer.accelerator.autocast():
            if head is not None:
                stack.enter_context(head.register_forward_hook(lambda *hooked: seen.append(hooked[2])))
            logits = model(**self.inputs, use_cache=False, **{"logits_to_keep": count} if is_sparing else {}).logits
        scores = (seen[0] if seen else logits)[0, -count:].float() / temperature
        return scores.log_softmax(-1).gather(1, self.tokens[:, None].to(scores.device)).T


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


def encode(trainer: Trainer, sample: Sample, prompt: Tensor, tokens: Tensor) -> OwnSample | None:
    """Encodes a sample."""
    # Returns None unless that gives the trainer's prompt, but for pads, and the same pixels twice.
    processor, config = trainer.processing_class, bare_model(trainer).config
    markers = {token_id(config, kind) for kind in ("image", "video")}
    if not hasattr(processor, "image_processor") or not len(tokens) or not markers.isdisjoint(tokens.tolist()):
        return None
    pad, theirs = processor.tokenizer.pad_token_id, prompt.tolist()
    for encoded, again in zip(_encodings(processor, sample), _encodings(processor, sample), strict=True):
        ours = encoded["input_ids"][0].tolist()
        if _without_pads(ours, pad) == _without_pads(theirs, pad) and len(theirs) >= len(ours):
            if not all(value.equal(again[name]) for name, value in encoded.items() if torch.is_tensor(value)):
                return None
            inputs, tokens = _continued(trainer, encoded, tokens)
            return OwnSample(_placed(trainer, inputs), tokens, len(theirs) - len(ours))
    return None
