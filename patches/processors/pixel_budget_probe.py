"""The probe of pixel-budget."""

import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import transformers

from vlfix._lab.case import Case, case
from vlfix._lab.families.parts import RELEASE
from vlfix._lab.steps.plan import noise_image

LEAST, BUDGET, SAVED = 56**2, 112**2, 448**2
CHECKPOINTS: dict[str, dict[str, Any]] = {
    "qwen2_5_vl": {"min_pixels": LEAST, "max_pixels": SAVED},
    "qwen3_vl": {"size": {"shortest_edge": LEAST, "longest_edge": SAVED}},
}
"""How each family's released checkpoints state their budget."""
WAYS: dict[str, Callable[[Callable[..., Any]], Any]] = {
    "loaded-with-max-pixels": lambda load: load(max_pixels=BUDGET),
    "loaded-with-a-size": lambda load: load(size={"shortest_edge": LEAST, "longest_edge": BUDGET}),
    "max-pixels-set": lambda load: _with(load(), max_pixels=BUDGET),
    "size-set": lambda load: _with(load(), size={"shortest_edge": LEAST, "longest_edge": BUDGET}),
}


def _with(images: Any, **attributes: object) -> Any:
    vars(images).update(attributes)
    return images


def loader(family: str, folder: str) -> Callable[..., Any]:
    saved = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 14, "merge_size": 2} | CHECKPOINTS[family]
    (Path(folder) / "preprocessor_config.json").write_text(json.dumps(saved))
    return lambda **options: transformers.AutoImageProcessor.from_pretrained(folder, **options)


def pixels_of(images: Any, **options: object) -> int:
    grid = images([noise_image(0, (448, 448))], return_tensors="pt", **options)["image_grid_thw"]
    return int(grid.prod()) * images.patch_size**2


def _used_and_saved(family: str, way: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        load = loader(family, folder)
        found = pixels_of(images := WAYS[way](load))
        images.save_pretrained(folder)
        return max(abs(pixels / BUDGET - 1) for pixels in (found, pixels_of(load())))


def _passed_in_a_call(family: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        images = loader(family, folder)()
        return abs(pixels_of(images, max_pixels=BUDGET) / BUDGET - 1) + abs(pixels_of(images) / SAVED - 1)


def cases() -> Iterator[Case]:
    for family in CHECKPOINTS if RELEASE >= (4, 49) else ():
        yield from (case(_used_and_saved, family, way) for way in WAYS)
        yield case(_passed_in_a_call, family)
