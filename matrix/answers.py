"""One fixed checkpoint and input for each family, and the log-probs that the installed release gives for them.

`python -m matrix.answers FAMILY` saves a family. Run it on the oldest release that has the family, since newer
releases read older checkpoints and not the other way round.
"""

import inspect
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from vlfix._engine.releases import matches
from vlfix._engine.stack import detect
from vlfix._lab import families
from vlfix._lab.case import Unavailable
from vlfix._lab.families import M_ROPE
from vlfix._lab.models import build, logits
from vlfix._lab.samples import Clip, ImageGrid, Layout, padded, samples
from vlfix._seams.upstream import Module

FOLDER = Path(__file__).parent / "checkpoints"
SCORED_TOKENS = 3
STEPPED = ("llava", "qwen2_5_vl")


def save(family: str) -> None:
    layouts: list[Layout] = [[2, ImageGrid(2, 3), 1, ImageGrid(), 4], [1, ImageGrid(3, 1), 5]]
    if family == "mllama":
        layouts[0] = [2, ImageGrid(), 7]
    if family in M_ROPE and family != "glm4v":  # which cannot take images and videos in one batch
        layouts.append([2, Clip(4, 1, 2, 0.75), 4])
    rows = samples(family, *layouts)
    batch = padded(rows)
    if family in M_ROPE:
        width = batch["input_ids"].shape[1]
        batch["mm_token_type_ids"] = torch.tensor([[0] * (width - len(row.kinds)) + row.kinds for row in rows])
    build(family).save_pretrained(FOLDER / family)
    (FOLDER / family / "generation_config.json").unlink()
    save_file(batch, FOLDER / family / "input.safetensors")


def _saved(family: str) -> Module:
    return families.part(family, "ForConditionalGeneration").from_pretrained(FOLDER / family)


def _step(family: str) -> list[float]:
    from .whole_step import step_answer

    return step_answer(family, lambda: _saved(family))


def answer(family: str) -> list[float]:
    model = _saved(family)
    batch = load_file(FOLDER / family / "input.safetensors")
    if "mm_token_type_ids" not in inspect.signature(model.forward).parameters:
        batch.pop("mm_token_type_ids", None)
    with torch.no_grad():
        scores = logits(model, batch)[:, -SCORED_TOKENS - 1 : -1].log_softmax(-1).cpu()
    chosen = scores.gather(2, batch["input_ids"][:, -SCORED_TOKENS:, None])
    return [round(value, 5) for value in chosen.flatten().tolist()]


def answers() -> dict[str, list[float] | str]:
    """For each family that this release has, its log-probs or its error. With TRL, also a whole step's figures."""
    found: dict[str, list[float] | str] = {}
    tasks = [(family, answer, family) for family in families.present(*sorted(path.name for path in FOLDER.iterdir()))]
    if matches({"trl": ">=0.20"}, detect()):
        tasks += [(f"{family}, a GRPO step", _step, family) for family in STEPPED]
    for name, task, family in tasks:
        try:
            found[name] = task(family)
        except Unavailable:
            continue
        except Exception as error:
            found[name] = f"{type(error).__name__}: {' '.join(str(error).split())}"[:120]
    return found


if __name__ == "__main__":
    for name in sys.argv[1:]:
        save(name)
