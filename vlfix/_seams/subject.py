"""One user's model, as a fault's `harms` sees it. Nothing here reads a weight, so the model may be on `meta`."""

import functools
import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from vlfix._seams.models import beneath_peft, submodules
from vlfix._seams.trainers.encoder import Encoder
from vlfix._seams.trainers.parts import bare_model
from vlfix._seams.trainers.redeeming import inputs_taken
from vlfix._seams.trainers.samples import blank
from vlfix._seams.trainers.specs import GRPO
from vlfix._seams.upstream import Module, Processor, Trainer


@dataclass(frozen=True)
class Subject:
    model: Module
    processor: Processor = None
    """Its own, or one of its family's class. A `harms` that fails for want of one counts as true."""
    tokenizer: Any = None
    """Only ever its own."""
    saved_config: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, trainer: Trainer) -> "Subject":
        processor = vars(trainer).get("processing_class") or vars(trainer).get("tokenizer")  # its name before 4.46
        return cls(beneath_peft(bare_model(trainer)), processor, getattr(processor, "tokenizer", processor))

    @functools.cached_property
    def classes(self) -> set[type]:
        return {base for cls in set(map(type, submodules(self.model))) for base in cls.__mro__}

    def has_class(self, where: Callable[[type], object]) -> bool:
        return any(where(cls) for cls in self.classes if "forward" in vars(cls))

    def is_built_on(self, *families: str) -> bool:
        return self.has_class(lambda cls: cls.__module__.rpartition(".modeling_")[2] in families)

    def takes(self, *words: str) -> bool:
        """Says whether the name of one of its inputs holds one of these."""
        return any(word in name for name in inputs_taken(self.model) for word in words)

    def sees_images(self) -> bool:
        return self.takes("pixel", "image")

    @functools.cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.processor)

    def gets_token_types(self) -> bool:
        if not self.sees_images() or not self.takes("token_type_ids"):
            return False
        return any(
            name.endswith("token_type_ids") for name in self.encoder.with_one_image.keys() & inputs_taken(self.model)
        )

    def unequal_rows(self) -> list[Any]:
        return [self.encoder.showing(blank("image"), words=words) for words in (".", "One more time .")]

    def in_a_trainer(self) -> Any:
        """Returns a `GRPOTrainer` that holds the two and was never set up, to ask a fix whether it is needed."""
        trainer: Trainer = object.__new__(getattr(importlib.import_module(GRPO.module), GRPO.name))
        trainer.model, trainer.processing_class = self.model, self.processor
        return trainer


def built_on(*families: str) -> Callable[[Subject], bool]:
    return lambda subject: subject.is_built_on(*families)


def having(where: Callable[[type], object]) -> Callable[[Subject], bool]:
    return lambda subject: subject.has_class(where)
