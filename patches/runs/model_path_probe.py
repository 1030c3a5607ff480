"""The probe of model-path."""

import tempfile
from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.families import present
from vlfix._lab.models import build


def _loaded_from(family: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        (model := build(family)).save_pretrained(folder)
        return float(model.from_pretrained(folder).config._name_or_path != folder)


def cases() -> Iterator[Case]:
    for family in present("qwen2_vl", "qwen2_5_vl"):
        yield case(_loaded_from, family)
