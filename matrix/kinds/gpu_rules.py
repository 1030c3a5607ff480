"""The census's steps under a GPU's rules. Each changes one of the plain cases."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from trl import GRPOConfig

from vlfix._engine.stack import is_loaded_within
from vlfix._lab.steps.cases import CASES
from vlfix._lab.steps.conditions import on_cards, with_flash, with_qlora
from vlfix._lab.steps.plan import Plan

PLAINEST = "unequal images"
_FLASH = "kernels-community/flash-attn2" if is_loaded_within("transformers", ">=4.54") else "flash_attention_2"
IN_ONE_MICRO_BATCH = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
"""So that the speed-ups have something to share."""


@dataclass(frozen=True)
class Rule:
    change: Callable[[Plan], Plan]
    case: str = PLAINEST
    has_speedups: bool = False

    def plan(self, family: str, case: str | None = None) -> Plan:
        return self.change(
            Plan(family, **CASES[case or self.case], settings=IN_ONE_MICRO_BATCH if self.has_speedups else {})
        )


def with_every_expert(plan: Plan) -> Plan:
    """Rounding decides between two experts that nearly tie, and the other one's output is no small error."""

    def widened(model: Any) -> Any:
        for router in [part for part in model.modules() if {"top_k", "num_experts"} <= vars(part).keys()]:
            router.top_k = router.num_experts
        return model

    def make() -> tuple[Any, Any]:
        model, processor = plan.build()
        return widened(model), processor

    @contextlib.contextmanager
    def conditions(model: Any) -> Iterator[Any]:
        with plan.conditions(model) as trained:  # QLoRA's is another model, loaded from the config
            yield widened(trained)

    return replace(plan, maker=make, conditions=conditions)


RULES = {
    "one GPU": Rule(lambda plan: on_cards(plan, "one GPU"), "a text-only row"),
    "2 or 4 GPUs": Rule(lambda plan: on_cards(plan, "2 or 4 GPUs"), "several images"),
    "3B on 8 GPUs": Rule(lambda plan: on_cards(plan, "3B on 8 GPUs")),
    "7B on 8 GPUs": Rule(lambda plan: on_cards(plan, "7B on 8 GPUs"), has_speedups=True),
    "flash": Rule(lambda plan: with_flash(plan, _FLASH), has_speedups=True),
    "flash, autocast": Rule(lambda plan: with_flash(replace(plan, precision="autocast", is_lora=True))),
    "autocast": Rule(lambda plan: replace(plan, precision="autocast")),
    "bf16 weights": Rule(lambda plan: replace(plan, precision="bf16")),
    "QLoRA": Rule(with_qlora),
}
if "pad_to_multiple_of" in GRPOConfig.__dataclass_fields__:
    RULES["padded to 128"] = Rule(lambda plan: replace(plan, settings={"pad_to_multiple_of": 128}), "several images")
