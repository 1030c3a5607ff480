"""Gemma 4's towers wrap each linear layer in a module that clips its values, and PEFT cannot adapt that module.

The usual targets, such as `q_proj`, name those wrappers too. The config now names the layer inside each, so the
adapter that is saved loads without vlfix.
"""

import re

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import ErrorPattern, Fault, Wrap
from vlfix._seams.subject import built_on
from vlfix._seams.upstream import Module


def _wraps_a_linear(module: Module) -> bool:
    is_built_in = type(module).__module__.startswith("transformers.models.")
    return is_built_in and list(module._modules) == ["linear"] and not module._parameters


def aim_inside_the_wrappers(call: Call) -> None:
    from peft.tuners.tuners_utils import check_target_module_exists

    config = call.instance.peft_config[call.get("adapter_name")]
    targets, excluded = getattr(config, "target_modules", None), getattr(config, "exclude_modules", None)
    if not targets or targets == "all-linear" or getattr(config, "_custom_modules", None):
        return
    wrappers = [name for name, module in call.get("model").named_modules() if _wraps_a_linear(module)]
    if not (hit := [name for name in wrappers if check_target_module_exists(config, name)]):
        return
    acted(__name__)
    inner = [f"{name}.linear" for name in hit]
    config.target_modules = _either(targets, inner)
    config.exclude_modules = _either(excluded or set(), hit)


def _either(given: str | set[str], names: list[str]) -> str | set[str]:
    """PEFT takes a string for a regular expression."""
    return "|".join([f"(?:{given})", *map(re.escape, names)]) if isinstance(given, str) else {*given, *names}


FAULT = Fault(
    id="wrapped-linears",
    kind="crash",
    trigger="Giving Gemma 4 a LoRA adapter on q_proj, v_proj or other layers by their bare names.",
    setting="LoRA",
    effect="PEFT refuses the layers of Gemma 4's towers that share a name with the decoder's.",
    remedy="The adapter goes on the linear layer inside each.",
    affects={"transformers": ">=5.5"},
    harms=built_on("gemma4"),
    stock_runs=(),
    errors=[ErrorPattern("Target module Gemma4ClippableLinear(")],
    upstream=["https://github.com/huggingface/peft/issues/3129"],
    fixes=[
        Wrap(
            "peft.tuners.tuners_utils:BaseTuner.inject_adapter",
            prepare=aim_inside_the_wrappers,
            needs=("model", "adapter_name"),
        )
    ],
)
