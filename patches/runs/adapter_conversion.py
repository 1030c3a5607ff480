"""`load_adapter` takes every model whose checkpoints it renames for a mixture of experts whose experts it must fuse.

`from_pretrained` calls it too, when it is given an adapter's folder.
"""

import sys

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import DECLINED, ErrorPattern, Fault, Wrap
from vlfix._engine.stack import is_loaded_within
from vlfix._seams.subject import Subject

_MODULE = "transformers.integrations.peft"


def keep_the_config(call: Call) -> object:
    tables = vars(sys.modules[_MODULE])
    kind = tables["_MODEL_TO_CONVERSION_PATTERN"].get(call.get("model_type"))
    if kind is None or kind in tables["_MOE_TARGET_MODULE_MAPPING"]:
        return DECLINED
    acted(__name__)
    return call.get("peft_config")


def _crashes_the_load(conversion: object) -> bool:
    names = {type(each).__name__ for each in getattr(conversion, "operations", ())}
    has_the_typo = is_loaded_within("transformers", "<5.2")  # which any conversion of the experts runs into
    return "Transpose" in names and (has_the_typo or names <= {"Transpose", "Force16BytesAlignment"})


def leave_out_the_transposes(call: Call) -> None:
    # An adapter on the experts themselves would need them, so its error stays.
    given = call.get("weight_conversions") or []
    if not getattr(call.get("peft_config"), "target_parameters", None) and any(map(_crashes_the_load, given)):
        acted(__name__)
        call.set("weight_conversions", [each for each in given if not _crashes_the_load(each)])


FAULT = Fault(
    id="adapter-conversion",
    kind="crash",
    trigger="Loading a VLM's adapter with load_adapter, or by giving its folder to from_pretrained.",
    setting="load_adapter",
    effect="Loading an adapter crashes, on 5.4 and 5.5 for many families, and up to 5.12 for Qwen3-VL-MoE.",
    remedy="The conversions that are meant for fused experts are left out.",
    affects={"transformers": ">=5.1,<5.2 or >=5.3,<5.13"},
    harms=Subject.sees_images,
    stock_runs=(),
    requires=["saved-names"],
    errors=[
        "'WeightConverter' object has no attribute 'quantizatin_operations'",
        "WeightConverter requires at least one operation",
        ErrorPattern("KeyError: '...'", inside=["_convert_peft_config_moe"], needs_a_traceback=True),
        "WeightConverter.__init__() got an unexpected keyword argument 'distributed_operation'",
    ],
    fixes=[
        Wrap(
            f"{_MODULE}:_convert_peft_config_moe",
            replace=keep_the_config,
            needs=("peft_config", "model_type"),
            only_on={"transformers": ">=5.4,<5.6"},
        ),
        *(
            Wrap(
                f"{_MODULE}:{name}",
                prepare=leave_out_the_transposes,
                needs=("weight_conversions", "peft_config"),
                only_on={"transformers": releases},
            )
            for name, releases in (("_build_peft_weight_mapping", "<5.4"), ("build_peft_weight_mapping", ">=5.4"))
        ),
    ],
)
