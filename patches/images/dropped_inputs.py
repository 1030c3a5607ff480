"""TRL hands the loss a fixed list of the processor's tensors, and cuts them into rows by guessing their layout.

A family with another input loses it, and one that tiles its images gets other rows' tiles. Blank images show
whether this processor's output survives that route always or never. Otherwise each batch's real output decides.
"""

import functools
from collections.abc import Mapping

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import ErrorPattern, Fault
from vlfix._seams import places
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.binding import AtTrainer, InOverrides
from vlfix._seams.trainers.continuation import has_two_way_prefix
from vlfix._seams.trainers.encodings import PER_TOKEN
from vlfix._seams.trainers.media_route import media_route
from vlfix._seams.trainers.parts import (
    bare_model,
    is_online_dpo,
)
from vlfix._seams.trainers.rollout import Rollout, current_rollout
from vlfix.patches.images._later_images import CHECK_LATER_IMAGES
from vlfix.patches.images._sliding_completions import CHECK_SLIDING_COMPLETIONS
from vlfix.patches.images._trls_route import at_their_defaults, how_often_carried, trls_route


def leave_out_defaults(call: Call) -> None:
    """Drops the inputs that hold only the model's defaults."""
    # TRL's reference pass gives its scoring method all of the processor's inputs, and it does not take these.
    if current_rollout(call.instance) and not call.parameters.takes_any_keyword:
        for name in [name for name in at_their_defaults(call.kwargs) if not call.accepts(name)]:
            acted(__name__)
            del call.kwargs[name]


def _real_output_survives(rollout: Rollout, output: Mapping[str, object]) -> bool:
    """Says whether TRL's route carries this very output."""
    # Newer trainers ask for lists, and turn them into tensors in this way.
    import numpy
    import torch

    try:
        tensors = {
            name: value if name in PER_TOKEN or torch.is_tensor(value) else torch.from_numpy(numpy.array(value))
            for name, value in output.items()
        }
    except (TypeError, ValueError):  # ragged, or in bf16
        return False
    counts = [len(sample.media("image")) for sample in rollout.samples]
    return trls_route(rollout.trainer).carries(rollout.trainer, counts, tensors)


def would_be_dropped(rollout: Rollout) -> bool:
    trainer, route = rollout.trainer, trls_route(rollout.trainer)
    if getattr(trainer, "use_vllm", False) and is_online_dpo(trainer):
        return False  # online DPO orders vLLM's rows its own way
    if getattr(trainer, "tools", None):
        carried = how_often_carried(trainer, 1, has_text_rows=True)
        rollout.needs_route_for_tools |= not route.takes_any_tool_image(trainer, carried)
    if not any(counts := [len(sample.media("image")) for sample in rollout.samples]):
        return False
    if has_two_way_prefix(trainer.processing_class):
        return False  # what TRL drops here is prefix-attention's fault, so skipping that one must give stock's route
    if route.pads_more_than_tokens(trainer):
        return True
    carried = how_often_carried(trainer, min(max(counts), 2), not all(counts))
    if carried in ("sometimes", "unknown") and route.can_be_left_late:
        rollout.is_carried = functools.partial(_real_output_survives, rollout)
    return carried == "never"


def recognise_the_vision_model(call: Call) -> None:
    """Tells online DPO that its model takes images."""
    # Online DPO looks the model's type up in a list, which misses remote code, and Qwen-VL on transformers 4.57.1.
    trainer, rollout = call.instance, current_rollout(call.instance)
    if rollout and "image" in rollout.kinds and Subject(bare_model(trainer)).sees_images():
        acted(__name__, not trainer.is_vision_model)
        trainer.is_vision_model = True


def refuse_pairs_without_images(call: Call) -> None:
    """Refuses images in online DPO with vLLM, where TRL never encodes them for the loss."""
    rollout = current_rollout(call.instance)
    if (
        rollout
        and "image" in rollout.kinds
        and getattr(call.instance, "use_vllm", False)
        and not call.get("vision_inputs")
    ):
        raise ValueError(
            "vlfix: with vLLM, OnlineDPOTrainer scores the completions without their images. Set use_vllm=False. "
            "To go on regardless, skip dropped-inputs."
        )


def _loses_inputs(subject: Subject) -> bool:
    if not subject.sees_images():
        return False
    return not subject.processor or how_often_carried(subject.in_a_trainer(), 2, has_text_rows=True) != "always"


def _setting_for(subject: Subject) -> str:
    takes_one_image = subject.processor and how_often_carried(subject.in_a_trainer(), 1, False) == "always"
    return "rows with several images or none" if takes_one_image else ""


FAULT = Fault(
    id="dropped-inputs",
    kind="wrong",
    trigger="Training a family whose processor tiles its images, or makes inputs that TRL does not list.",
    effect="The loss gets only some of the processor's inputs, or other rows' tiles, and is wrong or crashes.",
    remedy="The model's inputs come from its own processor, for exactly the rows that are scored.",
    affects={"trl": ">=0.20"},
    harms=_loses_inputs,
    setting_for=_setting_for,
    errors=[
        ErrorPattern(
            "The following `model_kwargs` are not used by the model: [",
            ["grpo_trainer.py:_tool_call_loop"],
            needs_a_traceback=True,
        ),
        ErrorPattern(
            "shape '[0, 4, -1]' is invalid for input of size 128", ["_tool_call_loop"], needs_a_traceback=True
        ),
        ErrorPattern("'list' object has no attribute '", ["_tool_call_loop"], needs_a_traceback=True),
        "`aspect_ratio_ids` must be provided if `pixel_values` is provided",
        ErrorPattern(
            "The size of tensor a (21) must match the size of tensor b (4) at non-singleton dimension 2",
            inside=["modeling_mllama.py"],
            needs_a_traceback=True,
        ),
        ErrorPattern(
            "expected m1 and m2 to have the same dtype", inside=["modeling_llama4.py"], needs_a_traceback=True
        ),
        "KeyError: 'num_patches'",
        ErrorPattern("Mismatch: sum(lengths) = 64 != pixel_values.size(0) = 4", inside=["split_pixel_values_by_grid"]),
        ErrorPattern("Image features and image tokens do not match", ["_tool_call_loop"], needs_a_traceback=True),
        "Prompt contained 0 image tokens but received 1 images",
        ErrorPattern("split_with_sizes expects split_sizes to sum exactly to 6", inside=["get_image_features"]),
        ErrorPattern("'list' object has no attribute 'shape'", inside=["_pad_for_batching"], needs_a_traceback=True),
        ErrorPattern("Got unsupported ScalarType BFloat16", inside=["_generate_single_turn"]),
    ],
    fixes=[
        *media_route(would_be_dropped, place=places.AtRollout.DROPPED_INPUTS),
        AtTrainer(
            "scoring", prepare=leave_out_defaults, place=places.Scoring.DEFAULT_INPUTS, reads=("_tokenize_prompts",)
        ),
        InOverrides(
            "scoring", prepare=leave_out_defaults, place=places.Scoring.DEFAULT_INPUTS, needs=("pixel_values",)
        ),
        AtTrainer("pair sampling", prepare=recognise_the_vision_model, reads=("is_vision_model",)),
        AtTrainer("pair scoring", check=refuse_pairs_without_images),
        CHECK_LATER_IMAGES,
        CHECK_SLIDING_COMPLETIONS,
    ],
)
