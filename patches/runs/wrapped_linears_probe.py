"""The probe of wrapped-linears."""

import importlib.util
from collections.abc import Iterator

from vlfix._lab.case import Case, case
from vlfix._lab.families import present
from vlfix._lab.shrinking import tiny


def _adapted_by_bare_name(family: str) -> float:
    """Counts the `q_proj` layers that have no adapter, and the other layers that have one."""
    import peft

    model = tiny(family)[0]
    named = {name for name, _ in model.named_modules() if name.endswith(".q_proj")}
    peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    adapted = {name.removesuffix(".linear") for name, module in model.named_modules() if "lora_A" in module._modules}
    return len(named ^ adapted)


def cases() -> Iterator[Case]:
    for family in present("gemma4") if importlib.util.find_spec("peft") else ():
        yield case(_adapted_by_bare_name, family)
