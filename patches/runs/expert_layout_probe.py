"""The probe of expert-layout."""

import copy
import tempfile
from collections.abc import Iterator
from pathlib import Path

import transformers
from safetensors.torch import save_file

from vlfix._lab.case import Case, case, gap
from vlfix._lab.families.parts import RELEASE, text_settings
from vlfix._seams.upstream import Module, Tensor


def _as_saved_by(release: str, name: str, value: Tensor) -> dict[str, Tensor]:
    if ".experts." not in name or release == "5.2":
        return {name: value}
    if release == "4.57":
        return {name: value.mT}
    owner, parts = name.rpartition(".")[0], ("gate", "up") if "gate_up" in name else ("down",)
    return {
        f"{owner}.{number}.{part}_proj.weight": piece
        for number, expert in enumerate(value.mT)
        for part, piece in zip(parts, expert.chunk(len(parts)), strict=True)
    }


def saved_and_loaded(inner: int, release: str) -> tuple[Module, Module]:
    """Returns a model whose experts have this inner width, and what loads from it as that release saves it."""
    rotary = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    sizes = {
        "hidden_size": 16,
        "head_dim": 8,
        "moe_intermediate_size": inner,
        "num_experts": 2,
        "num_experts_per_tok": 1,
    }
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    config = transformers.AutoConfig.for_model(
        "qwen3_vl_moe",
        text_config=text_settings() | sizes | {"rope_parameters": rotary},
        vision_config=tower | {"deepstack_visual_indexes": [0]},
        tie_word_embeddings=False,
    )
    model = transformers.Qwen3VLMoeForConditionalGeneration(copy.deepcopy(config))
    layers = [_as_saved_by(release, name, value) for name, value in model.state_dict().items()]
    weights = {name: value.clone() for layer in layers for name, value in layer.items()}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        save_file({name: value.contiguous() for name, value in weights.items()}, Path(folder) / "model.safetensors")
        return model, model.from_pretrained(folder)


def _saved_by(_: str, release: str, inner: int) -> float:
    model, loaded = saved_and_loaded(inner, release)
    return max(gap(loaded.get_parameter(name), weight) for name, weight in model.named_parameters())


def cases() -> Iterator[Case]:
    for release, inner in (("4.57", 6), ("4.57", 8), ("4.57", 16), ("5.0", 6)) if RELEASE >= (5,) else ():
        yield case(_saved_by, "qwen3_vl_moe", release, inner)
