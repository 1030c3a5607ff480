"""The probe of image-loading."""

import tempfile
from collections.abc import Iterator
from typing import Any

import datasets
from PIL import Image, ImageChops

from vlfix._lab.case import Case, case
from vlfix._lab.installed_trl import has_trl
from vlfix._lab.steps.written import WrittenStep, dataset


def on_a_transparent_page(grey: Any) -> Any:
    """Returns black ink on a transparent page, which shows these grey levels on white."""
    return Image.merge("RGBA", [Image.new("L", grey.size)] * 3 + [ImageChops.invert(grey)])


def _transparent_background(family: str, form: str) -> float:
    columns = dataset()[:]
    shown = datasets.Dataset.from_dict(
        columns | {"image": [each.convert("L").convert("RGB") for each in columns["image"]]}
    )
    with tempfile.TemporaryDirectory() as folder:
        images = [on_a_transparent_page(image.convert("L")) for image in shown["image"]]
        paths = [f"{folder}/{row}.png" for row in range(len(images))]
        for image, path in zip(images, paths, strict=True):
            image.save(path)
        cells = paths if form == "path" else images
        stored = shown.with_transform(lambda batch: batch | {"image": [cells[row] for row in batch["row"]]})
        return WrittenStep(family, stored, shown=shown).run().loss_error(with_rollout=True)


def cases() -> Iterator[Case]:
    yield case(_transparent_background, "llava", "object")
    if has_trl(">=0.25"):
        yield case(_transparent_background, "llava", "path")
