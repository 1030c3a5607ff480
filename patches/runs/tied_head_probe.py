"""The probe of tied-head."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from safetensors.torch import load_file, save_file

from vlfix._lab.case import Case, case, gap
from vlfix._lab.families import present
from vlfix._lab.families.parts import RELEASE
from vlfix._lab.models import build
from vlfix._seams.upstream import Module


def save_the_old_way(model: Module, folder: Path) -> None:
    model.save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    headless = {key: value.clone() for key, value in weights.items() if "lm_head" not in key}
    save_file(headless, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_bytes())
    config.pop("tie_word_embeddings", None)
    config["text_config"]["tie_word_embeddings"] = True
    (folder / "config.json").write_text(json.dumps(config))


def _saved_the_old_way(family: str) -> float:
    model = build(family)
    with tempfile.TemporaryDirectory() as folder:
        save_the_old_way(model, Path(folder))
        return gap(model.from_pretrained(folder).lm_head.weight, model.get_input_embeddings().weight)


def cases() -> Iterator[Case]:
    for family in present("qwen2_5_vl", "qwen3_vl", "llava") if RELEASE >= (5,) else ():
        yield case(_saved_the_old_way, family)
