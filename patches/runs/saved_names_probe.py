"""The probe of saved-names."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from safetensors.torch import save_file

from vlfix._lab.case import Case, case, gap
from vlfix._lab.families import present
from vlfix._lab.families.parts import RELEASE
from vlfix._lab.models import build
from vlfix._seams.upstream import Module

_AS_SAVED_BY_5_4 = {
    "llava": {"model.language_model.": "model.language_model.model.", "lm_head.": "language_model.lm_head."},
    "qwen3_5": {
        "model.language_model.": "model.language_model.language_model.language_model.",
        "model.visual.": "model.language_model.visual.",
    },
}


def loaded_from(model: Module, renamed: Callable[[str], str]) -> Module:
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        weights = {renamed(name): value.clone() for name, value in model.state_dict().items()}
        save_file(weights, Path(folder) / "model.safetensors")
        return model.from_pretrained(folder)


def _saved_by_another_release(family: str) -> float:
    def renamed(name: str) -> str:
        pairs = _AS_SAVED_BY_5_4[family].items()
        return next((new + name.removeprefix(old) for old, new in pairs if name.startswith(old)), name)

    loaded = loaded_from(model := build(family), renamed)
    return max(gap(loaded.get_parameter(name), weight) for name, weight in model.named_parameters())


def cases() -> Iterator[Case]:
    for family in present(*_AS_SAVED_BY_5_4) if RELEASE >= (5,) else ():
        yield case(_saved_by_another_release, family)
