"""A GRPO step on a small copy of the user's model, with its real processor."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from vlfix._advice.loading import NoModel, Saved, brief
from vlfix._engine import selection
from vlfix._engine.stack import version_of
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.shrinking import randomise
from vlfix._lab.shrinking.configs import small_settings, with_the_inputs_of
from vlfix._lab.shrinking.hints import HINTS, Hints
from vlfix._lab.steps.cases import CASES, FAULTS_OF_ONE_SAMPLE, Judged, attempted, judged, keep_only, side_by_side
from vlfix._lab.steps.plan import Plan, Spelling, letters
from vlfix._lab.steps.recorded import Recorded
from vlfix._lab.verdicts import NOT_RUN
from vlfix._seams.models import token_id
from vlfix._seams.upstream import Config, Processor

_SMALL_ALREADY, _MOST_WEIGHTS = 5e6, 200e6
_DRAWS = range(4)
_BEYOND_ONE_STEP = "rows without images, tools, packed rows, half precision, resuming, several GPUs and vLLM"


def _weights(saved: Saved, config: Config) -> tuple[int, type]:
    with torch.device("meta"):
        model = saved.build(config)
    return sum(weight.numel() for weight in model.parameters()), type(model)


def _small_config(saved: Saved) -> object:
    config = copy.deepcopy(saved.config)
    vars(config).pop("quantization_config", None)
    count, cls = _weights(saved, config)
    if count <= _SMALL_ALREADY:
        return config
    try:
        small = small_settings(config, cls, HINTS.get(config.model_type, Hints()))
        config = type(config)(**with_the_inputs_of(config.to_dict(), small))
        count = _weights(saved, config)[0]
    except Exception as error:
        raise NoModel(_cannot_shrink(saved, brief(error))) from error
    if count > _MOST_WEIGHTS:
        raise NoModel(_cannot_shrink(saved, f"it still has {count:,} weights"))
    return config


def _cannot_shrink(saved: Saved, cause: str) -> str:
    return (
        f"{saved.source} cannot be shrunk to a model that takes a sample ({cause}). "
        "Use vlfix.verify(trainer), which checks the real model in its first step."
    )


def _spelling(processor: Processor) -> Spelling:
    turn = {"role": "user", "content": [{"type": "text", "text": "Hi"}]}
    try:
        prompt = processor.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)
    except Exception as error:
        raise NoModel(f"the processor's chat template takes no question: {brief(error)}") from error
    tokenizer = processor.tokenizer
    for spelling in (Spelling(lead, gap, prompt) for lead, gap in ((" ", " "), ("", " "), ("", ""))):
        spelt = [[tokenizer.decode(token).strip() for token in spelling.ids(tokenizer, draw)[:-1]] for draw in _DRAWS]
        if spelt == [list(letters(draw)) for draw in _DRAWS]:
            return spelling
    raise NoModel(
        "this tokenizer has no token for a single letter, which the step's completions need. Use vlfix.verify."
    )


def _limit_tiles(images: Any) -> None:
    """Limits the processor to five tiles an image."""
    # The Idefics line enlarges even a small image to 17 tiles. Five take the same path, in far less time.
    with contextlib.suppress(AttributeError, KeyError, TypeError):  # other processors lack these sizes
        images.size["longest_edge"] = min(images.size["longest_edge"], 2 * images.max_image_size["longest_edge"])


def _maker(saved: Saved, processor: Processor) -> Callable[[], tuple[Any, Any]]:
    with torch.random.fork_rng([]):
        config = _small_config(saved)
    for part in (config, *(value for value in vars(config).values() if hasattr(value, "to_dict"))):
        vars(part).update({name: torch.float32 for name in ("dtype", "torch_dtype") if name in vars(part)})
        vars(part).update({name: 0.0 for name, rate in vars(part).items() if "drop" in name and type(rate) is float})

    def make() -> tuple[Any, Any]:
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return randomise(saved.build(config).float()).eval(), copy.deepcopy(processor)

    return make


def _not_tried(saved: Saved, processor: Processor) -> dict[str, str]:
    """Returns what a run may have and these steps lack, each with the reason."""
    takes_videos = hasattr(processor, "video_processor") or token_id(saved.config, "video") is not None
    reasons = {
        "a video": "the model takes none" * (not takes_videos) or "this TRL takes none" * (not has_trl(">=0.25")),
        "several images": "that step has adapters, and needs peft" * (not version_of("peft")),
        _BEYOND_ONE_STEP: "`vlfix doctor` without --model has probes for their faults",
    }
    return {name: reason for name, reason in reasons.items() if reason}


def take_steps(saved: Saved, progress: Callable[[str], None]) -> tuple[dict[str, dict[str, Any]], dict[str, str]]:
    """Returns each case's verdicts, stock and patched, and what was not tried. Call it inside `test_bench`."""
    processor = saved.processor()
    if not hasattr(processor, "image_processor"):
        raise NoModel(f"{saved.source} has no image processor. Save the model's processor beside its config.")
    _limit_tiles(processor.image_processor)
    plan = functools.partial(
        Plan, saved.config.model_type, maker=_maker(saved, processor), spelling=_spelling(processor)
    )
    not_tried, settings = _not_tried(saved, processor), CASES | {"a video": {"rows": ["v", "v"], "source": "messages"}}
    names = [name for name in ("unequal images", "several images", "a video") if name not in not_tried]
    plans = {name: plan(**settings[name]) for name in names}
    steps: dict[str, list[Recorded | Judged]] = {name: [] for name in names}
    for side, switch in (("stock", selection.undo), ("patched", selection.apply)):
        switch()
        for name in names:
            progress(f"{side}: {name}")
            steps[name].append(attempted(plans[name]))
    keep_only(FAULTS_OF_ONE_SAMPLE)  # all of them, since a model of any name may be built on these families
    verdicts = {name: judged(plans[name], steps[name]) for name in names}
    cases = {name: side_by_side(stock, patched) for name, (stock, patched) in verdicts.items()}
    if all(case["patched"] == NOT_RUN for case in cases.values()):
        raise NoModel(_cannot_shrink(saved, cases[names[0]]["patched detail"]))
    return cases, not_tried
