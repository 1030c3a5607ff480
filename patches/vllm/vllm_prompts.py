"""TRL hands vLLM a prompt whose images the processor has already expanded, and vLLM expands them again.

The policy then samples from one prompt, and is scored on another. Here vLLM gets the placeholders back, and the prompt
that it makes of them must equal the trainer's.
"""

import itertools
from collections.abc import Sequence

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault
from vlfix._seams import places
from vlfix._seams.models import token_id
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.image_options import image_options
from vlfix._seams.trainers.parts import bare_model
from vlfix._seams.trainers.rollout import Rollout
from vlfix._seams.trainers.specs import VLLM
from vlfix._seams.trainers.state import once_per_trainer, state_of
from vlfix._seams.upstream import Processor, Trainer
from vlfix._seams.vllm import CLIENT, at_the_engine, in_rollouts
from vlfix.patches.vllm._placeholders import Placeholders

_LIKELY_CAUSE = (
    "Its processor probably has other settings, such as max_pixels. Save the trainer's processor into the folder that "
    "vLLM loads, with processor.save_pretrained(folder), and start vLLM again."
)


@once_per_trainer
def _placeholders(_: Trainer, processor: Processor) -> Placeholders:
    return Placeholders(processor)


def _for_vllm(rollout: Rollout, ids: Sequence[int], images: object) -> list[int] | None:
    """Returns the ids with placeholders, or None if there is no image or a `rollout_func` has left them unexpanded."""
    trainer = rollout.trainer
    images = images if isinstance(images, list | tuple | None) else [images]
    if not images:
        return None
    found = _placeholders(trainer, trainer.processing_class).collapse(list(ids), images, image_options(trainer))
    acted(__name__, found is not None and found != list(ids))
    return list(ids) if found is None and not getattr(trainer, "rollout_func", None) else found


def _check_lengths(ours: int, theirs: int) -> None:
    if ours != theirs:
        raise ValueError(f"vlfix: the loss would score {ours} prompt tokens where vLLM made {theirs}. {_LIKELY_CAUSE}")


def _check(ours: Sequence[int], theirs: Sequence[int]) -> None:
    _check_lengths(len(ours), len(theirs))
    if list(ours) != list(theirs):
        raise ValueError(f"vlfix: the loss's {len(ours)} prompt tokens are not vLLM's {len(theirs)}. {_LIKELY_CAUSE}")


def _refuse_videos(rollout: Rollout) -> None:
    if "video" in state_of(rollout.trainer).kinds and not getattr(rollout.trainer, "rollout_func", None):
        raise ValueError("vlfix: TRL hands vLLM no videos, so it would sample without them. Set use_vllm=False.")


def colocated(rollout: Rollout, call: Call) -> object:
    _refuse_videos(rollout)
    if not isinstance(rows := call.get("prompts"), list):
        return call.run()
    sent = {
        place: collapsed
        for place, row in enumerate(rows)
        if isinstance(row, dict) and "prompt_token_ids" in row
        if (collapsed := _for_vllm(rollout, row["prompt_token_ids"], (row.get("multi_modal_data") or {}).get("image")))
    }
    call.set("prompts", [row | {"prompt_token_ids": sent[p]} if p in sent else row for p, row in enumerate(rows)])
    outputs = call.run()
    for place in sent:
        _check(rows[place]["prompt_token_ids"], outputs[place].prompt_token_ids)
    return outputs


def through_the_server(rollout: Rollout, call: Call) -> object:
    """Sends a server unexpanded prompts, and checks its expansion. Newer ones get features, and expand nothing."""
    _refuse_videos(rollout)
    rows, images = call.get("prompts"), call.get("images")
    if not images or isinstance(rows[0], str):
        return call.run()
    sent = [_for_vllm(rollout, ids, row_images) for ids, row_images in zip(rows, images, strict=True)]
    call.set("prompts", [collapsed or ids for collapsed, ids in zip(sent, rows, strict=True)])
    output = call.run()
    for collapsed, ours, theirs in zip(sent, rows, output["prompt_ids"], strict=True):
        if collapsed:
            _check(ours, theirs)
    return output


def place_the_features(rollout: Rollout, call: Call) -> object:
    """Checks that each image's features fit its placeholders."""
    # The server puts each image's features on one unbroken range, and does not say when it is of another size.
    features, ids = call.get("features"), call.get("prompt_ids")
    if features is None:
        return call.run()
    marker, ranges = token_id(bare_model(rollout.trainer).config, "image"), features["mm_placeholders"]["image"]
    runs = [len(list(run)) for token, run in itertools.groupby(ids) if token == marker]
    if len(runs) > len(ranges):
        raise ValueError(
            "vlfix: this TRL cannot send a vLLM server an image whose tiles have other tokens between them. "
            'Set vllm_mode="colocate".'
        )
    frame = _placeholders(rollout.trainer, rollout.trainer.processing_class).frame_length(marker)
    gaps = [span["length"] - run for run, span in zip(runs, ranges, strict=False)]
    if len(runs) == len(ranges) and not all(0 <= gap <= frame for gap in gaps):
        _check_lengths(len(ids), len(ids) + (sum(gaps) or max(gaps)))
    return call.run()


FAULT = Fault(
    id="vllm-prompts",
    kind="wrong",
    trigger="Sampling with vLLM, from prompts that have images.",
    effect="vLLM expands each image's tokens a second time, so it samples from another prompt than the loss scores.",
    remedy="vLLM gets the placeholders unexpanded, and the run stops if its prompt still differs.",
    affects={"trl": ">=0.29.1", "vllm": ">=0.10"},
    feature=VLLM,
    harms=Subject.sees_images,
    upstream=["https://github.com/huggingface/trl/issues/6294", "https://github.com/huggingface/trl/issues/6401"],
    fixes=[
        *at_the_engine(colocated, places.Vllm.PROMPTS),
        in_rollouts(f"{CLIENT}.generate", through_the_server, place=places.Vllm.PROMPTS),
        in_rollouts(
            "trl.generation.vllm_generation:VLLMGeneration._place_features",
            place_the_features,
            needs=("features", "prompt_ids"),
            only_on={"trl": ">=1.11"},
        ),
    ],
)
