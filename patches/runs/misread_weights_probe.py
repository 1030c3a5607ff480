"""The probe of misread-weights."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors.torch import load_file

from vlfix._lab.case import Case, case
from vlfix._lab.families import present
from vlfix._lab.families.parts import RELEASE
from vlfix._lab.shrinking import tiny

_BEFORE_4_52 = {
    "llava": {"model.language_model.": "language_model.model.", "lm_head.": "language_model.lm_head.", "model.": ""},
}


def _strange_names(family: str) -> float:
    """Counts the saved names that are neither the model's own nor those of its released checkpoints."""
    model = tiny(family)[0]
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        saved, in_the_model = set(load_file(Path(folder) / "model.safetensors")), set(model.state_dict())

    def as_released(name: str) -> str:
        pairs = _BEFORE_4_52.get(family, {}).items()
        return next((new + name.removeprefix(old) for old, new in pairs if name.startswith(old)), name)

    def in_any_tower(names: Iterable[str]) -> set[str]:  # 5.6 has dropped this level
        return {name.replace(".vision_model.", ".") for name in names}

    return min(len(in_any_tower(saved) - in_any_tower(form)) for form in (in_the_model, map(as_released, in_the_model)))


def cases() -> Iterator[Case]:
    for family in present("llava", "qwen3_5", "qwen3_vl_moe") if RELEASE >= (5,) else ():
        yield case(_strange_names, family)
