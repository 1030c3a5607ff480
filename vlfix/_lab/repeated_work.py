"""One judged step with two groups of four, and how much of each kind of work it did again."""

import contextlib
import functools
import statistics
from collections import defaultdict
from typing import Any

from vlfix._engine import selection
from vlfix._engine.report import in_force
from vlfix._lab.case import Case, case
from vlfix._lab.families import present
from vlfix._lab.steps.alone import checked_reference
from vlfix._lab.steps.judge import compare
from vlfix._lab.steps.plan import Plan
from vlfix._lab.steps.recorded import take_step
from vlfix._seams.upstream import Module, Tensor

_PROMPTS = 2
_SIZES = {"num_generations": 4, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}


def _watch(trainer: Any, excess: dict[str, list[float]], undo: contextlib.ExitStack) -> None:
    """Records each part's work done, over the least that would do, less 1."""
    parts = dict(trainer.model.named_modules())
    patches = next(part for name, part in parts.items() if name.endswith(("patch_embed", "patch_embedding")))
    mlp = next(part for name, part in parts.items() if name.endswith("layers.0.mlp") and "vis" not in name)
    images, score = trainer.processing_class.image_processor, trainer._get_per_token_logps_and_entropies
    preprocess, shapes = images.preprocess, []

    def counted(rows: Any, *args: object, **kwargs: object) -> Any:
        excess["preprocessing"].append(len(rows) / _PROMPTS - 1)
        return preprocess(rows, *args, **kwargs)

    def see_pixels(_: object, inputs: tuple[Tensor, ...]) -> None:
        excess["tower"].append(len(inputs[0]) / len(inputs[0].flatten(1).unique(dim=0)) - 1)

    def see_tokens(_: object, inputs: tuple[Tensor, ...]) -> None:
        shapes.append(inputs[0].shape[:2])
        excess["prefill"] = [shapes[0][0] / _PROMPTS - 1]

    def scored(model: Module, ids: Tensor, mask: Tensor, kept: int, *args: object, **kwargs: object) -> Any:
        result, prompts = score(model, ids, mask, kept, *args, **kwargs), ids[:, :-kept].unique(dim=0)
        excess["prompt"].append(shapes[-1].numel() / (prompts.numel() + len(ids) * kept) - 1)
        excess["micro-batch"].append(len(prompts) - 1)
        return result

    images.preprocess, trainer._get_per_token_logps_and_entropies = counted, scored
    undo.callback(delattr, images, "preprocess")
    patches.register_forward_pre_hook(see_pixels)
    mlp.register_forward_pre_hook(see_tokens)


@functools.cache
def _step(family: str, _in_force: tuple[str, ...]) -> dict[str, float] | Exception:
    """Takes the one step that five probes share."""
    plan, excess = Plan(family, ["s", "w"], settings=_SIZES), defaultdict[str, list[float]](list)
    try:
        reference = checked_reference(plan)
        with contextlib.ExitStack() as undo:
            gaps = compare(plan, take_step(plan, lambda trainer: _watch(trainer, excess, undo)), reference)
    except Exception as error:
        return error
    return {
        name: max(gaps.worst, statistics.mean(max(0, amount) for amount in found)) for name, found in excess.items()
    }


def _repeats(family: str, work: str) -> float:
    """Returns the repeated work or, if that is larger, the step's distance from one sample at a time."""
    found = _step(family, tuple(in_force(selection.status())))
    if isinstance(found, Exception):
        raise found
    return found[work]


def cases_for(work: str) -> list[Case]:
    return [case(_repeats, family, work) for family in present("qwen2_5_vl", "idefics3", "gemma3")]
