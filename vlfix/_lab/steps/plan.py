"""What a judged step is made of: its rows, its settings, and the completions that its rollout is steered to."""

import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy
from PIL import Image

from vlfix._lab.models import in_tower
from vlfix._lab.shrinking import tiny
from vlfix._seams.upstream import Module

LONGEST = 5
QUESTIONS = ("Hi", "What is it?", "Count", "Say all that you see")
_SIZES = {"s": (64, 64), "w": (192, 64), "t": (64, 128)}


def noise_image(seed: int, size: tuple[int, int]) -> object:
    pixels = numpy.random.RandomState(seed).randint(0, 255, (4, 4, 3), dtype="uint8")
    return Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR)


def letters(draw: int) -> str:
    """Returns a completion's letters. The first names the draw, their number varies, and an EOS follows them."""
    return chr(ord("A") + draw) + "xyz"[: 1 + draw % 3]


def reward_of(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [float(ids[0] ** 2 % 7 + ids[0] % 2 / 2) for ids in completion_ids]


@dataclass(frozen=True)
class Spelling:
    """How a completion is written, so that a tokenizer makes one token of each letter."""

    lead: str = ""
    gap: str = ""
    prompt: str = ""
    """One that it may follow. Some tokenizers treat the start of a text apart."""
    grows: bool = False
    """Later draws are longer, so that on two ranks the first one's rollout ends first."""

    def letters(self, draw: int) -> str:
        return letters(draw)[0] + "xyzu"[: (draw + 1) // 2] if self.grows else letters(draw)

    def text(self, draw: int) -> str:
        return self.lead + self.gap.join(self.letters(draw))

    def ids(self, tokenizer: Any, draw: int) -> list[int]:
        whole = tokenizer(self.prompt + self.text(draw), add_special_tokens=False)["input_ids"]
        return [*whole[-len(self.letters(draw)) :], tokenizer.eos_token_id]


@dataclass(frozen=True)
class Plan:
    family: str
    rows: Sequence[str]
    """A letter for each of a row's media: a `s`quare, `w`ide or `t`all image, or a `v`ideo. `-` is none."""
    trainer: Literal["GRPO", "RLOO", "Distillation", "OnlineDPO"] = "GRPO"
    source: Literal["column", "messages", "rollout_func", "environment"] = "column"
    is_lora: bool = False
    adapts_the_tower: bool = True
    is_reentrant: bool = False
    has_reference: bool = False
    has_one_question: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    """More arguments of the trainer's config."""
    maker: Callable[[], tuple[Module, Any]] | None = None
    """Gives a model and its processor, in place of the family's tiny ones."""
    spelling: Spelling = Spelling()
    is_steered: bool = True
    """Without this the rollout really samples, and no log-prob is recorded."""
    favourite: int | None = None
    """A token that the first completion ends with, if the rollout lets it."""
    reward: Callable[..., Any] = reward_of
    images: Sequence[Sequence[object]] | None = None
    """Each row's, in place of those that its letters stand for."""
    subclass: Callable[[Any], Any] | None = None
    """Gets TRL's trainer class, and gives the one that takes the step."""
    dataset: Any = None
    """The same rows, stored in another way. Each has its number in the column `row`."""
    precision: Literal["fp32", "autocast", "bf16"] = "fp32"
    """The last two set `bf16=True`, with fp32 and with bf16 weights."""
    conditions: Callable[[Module], contextlib.AbstractContextManager[Module]] = contextlib.nullcontext
    """Gets the model on its device, and holds while the step is taken. The reference is taken without it."""

    def build(self) -> tuple[Module, Any]:
        return self.maker() if self.maker else tiny(self.family)

    def question(self, row: int) -> str:
        return QUESTIONS[0 if self.has_one_question else row % len(QUESTIONS)]

    def media(self, row: int) -> list[dict[str, Any]]:
        if self.images is not None:
            return [{"type": "image", "image": image} for image in self.images[row]]
        parts = []
        for place, letter in enumerate(self.rows[row].strip("-")):
            seed = 100 * row + 10 * place
            if letter == "v":
                frames = [numpy.array(noise_image(seed + frame, _SIZES["s"])) for frame in range(4)]
                parts.append({"type": "video", "video": numpy.stack(frames)})
            else:
                parts.append({"type": "image", "image": noise_image(seed, _SIZES[letter])})
        return parts


def adapters(model: Module, in_the_tower: bool = True) -> Any:
    """Returns LoRA's config, for the linear layers inside the blocks of the text model and perhaps of the tower."""
    import peft

    wanted = re.compile(r"\.\d+\..*(q|v|qkv|fc1|q_b|up|query|query_key_value)(_proj)?(\.linear)?$")
    linear = [name for name, module in model.named_modules() if type(module).__name__ in ("Linear", "Linear4bit")]
    names = [name for name in linear if wanted.search(name) and (in_the_tower or not in_tower(name))]
    return peft.LoraConfig(r=4, target_modules=[name for name in names if "audio" not in name])
