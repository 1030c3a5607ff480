"""The probe of frozen-tower."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.families import present
from vlfix._lab.models import as_if_with_adapters, build, enable_checkpointing, in_tower, logits, train_only
from vlfix._lab.samples import padded, two_prompts


def _tower_layers_tracked(family: str) -> int:
    model, tracked = train_only(build(family), towers=False), []
    enable_checkpointing(as_if_with_adapters(model))
    layer = next(module for name, module in model.named_modules() if in_tower(name) and name.endswith(".0"))
    layer.register_forward_pre_hook(lambda _, inputs: tracked.append(inputs[0].requires_grad))
    logits(model, padded(two_prompts(family)))
    return int(max(tracked))


def cases() -> Iterator[Case]:
    for family in present("qwen2_5_vl", "idefics2", "idefics3", "smolvlm", "llava", "gemma3"):
        yield case(_tower_layers_tracked, family)
