"""One judged step with three groups of four, the last of them tied, and how much needless work it did."""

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
from vlfix._lab.steps.plan import Plan, letters
from vlfix._lab.steps.recorded import take_step
from vlfix._seams.upstream import Module, Tensor

_ROWS, _GROUP = ["s", "w", "t"], 4
_TIED = range(2 * _GROUP, 3 * _GROUP)
_SIZES = {"num_generations": _GROUP, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 6}


def _watch(trainer: Any, excess: dict[str, list[float]], undo: contextlib.ExitStack) -> None:
    """Records each part's work done, over the least that would do, less 1."""
    parts = dict(trainer.model.named_modules())
    patches = next(part for name, part in parts.items() if name.endswith(("patch_embed", "patch_embedding")))
    mlp = next(part for name, part in parts.items() if name.endswith("layers.0.mlp") and "vis" not in name)
    images, score = trainer.processing_class.image_processor, trainer._get_per_token_logps_and_entropies
    preprocess, shapes = images.preprocess, []

    def counted(rows: Any, *args: object, **kwargs: object) -> Any:
        excess["preprocessing"].append(len(rows) / len(_ROWS) - 1)
        return preprocess(rows, *args, **kwargs)

    def see_pixels(_: object, inputs: tuple[Tensor, ...]) -> None:
        excess["tower"].append(len(inputs[0]) / len(inputs[0].flatten(1).unique(dim=0)) - 1)

    def see_tokens(_: object, inputs: tuple[Tensor, ...]) -> None:
        shapes.append(inputs[0].shape[:2])

    def rewarded(completion_ids: list[list[int]], **_: object) -> list[float]:
        prefill, *steps = shapes
        excess["prefill"] = [prefill[0] / len(_ROWS) - 1]
        # On a GPU, a row leaves one step after its end.
        needed = sum(min(len(letters(draw)) + 1, len(steps)) for draw in range(len(completion_ids)))
        excess["decoding"] = [sum(rows for rows, _ in steps) / needed - 1]
        return [0.0 if draw in _TIED else draw for draw in range(len(completion_ids))]

    def scored(model: Module, ids: Tensor, mask: Tensor, kept: int, *args: object, **kwargs: object) -> Any:
        shapes.clear()
        result, rows = score(model, ids, mask, kept, *args, **kwargs), ids.tolist()
        prompts = [tuple(row[:-kept]) for row in rows]
        draws = [ord(trainer.processing_class.tokenizer.decode(row[-kept]).strip()) - ord("A") for row in rows]
        for work, left_out in (("prompt", ()), ("tied rows", _TIED)):
            live = [at for at, draw in enumerate(draws) if draw not in left_out]
            least = sum({prompts[at]: int(mask[at, :-kept].sum()) for at in live}.values())
            least += sum(len(letters(draws[at])) + 1 for at in live) + len(rows)
            excess[work].append(sum(shape.numel() for shape in shapes) / least - 1)
        excess["micro-batch"].append(len(set(prompts)) - 1)
        return result

    trainer.reward_funcs[0] = rewarded

    images.preprocess, trainer._get_per_token_logps_and_entropies = counted, scored
    undo.callback(delattr, images, "preprocess")
    patches.register_forward_pre_hook(see_pixels)
    mlp.register_forward_pre_hook(see_tokens)


@functools.cache
def _step(family: str, _in_force: tuple[str, ...]) -> dict[str, float] | Exception:
    """Takes the one step that all these probes share."""
    plan, excess = Plan(family, _ROWS, settings=_SIZES), defaultdict[str, list[float]](list)
    try:
        reference = checked_reference(plan)
        with contextlib.ExitStack() as undo:
            seen = take_step(plan, lambda trainer: _watch(trainer, excess, undo))
        seen.rows = {draw: row for draw, row in seen.rows.items() if draw not in _TIED}
        seen.advantages = {draw: each * len(seen.rows) / len(seen.advantages) for draw, each in seen.advantages.items()}
        gaps = compare(plan, seen, reference)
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
