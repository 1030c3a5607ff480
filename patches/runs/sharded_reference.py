"""TRL wraps the reference model in FSDP1, with settings that are meant for FSDP2."""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import DECLINED, ErrorPattern, Fault, Wrap
from vlfix._seams.models import is_fsdp
from vlfix._seams.trainers.specs import SEVERAL_RANKS


def shard_like_the_policy(call: Call) -> object:
    model, accelerator = call.get("model"), call.get("accelerator")
    if getattr(accelerator.state.fsdp_plugin, "fsdp_version", 1) != 2:
        return DECLINED
    if is_fsdp(type(model)):
        return DECLINED
    from accelerate.utils import fsdp2_prepare_model

    acted(__name__)
    return fsdp2_prepare_model(accelerator, model.requires_grad_(False)).eval()  # it upcasts weights that train


FAULT = Fault(
    id="sharded-reference",
    kind="crash",
    trigger="A full fine-tune under FSDP2, with a beta above 0.",
    setting="FSDP2",
    effect="The trainer crashes while it prepares the reference model.",
    remedy="The reference model is sharded as the policy is.",
    affects={"trl": ">=0.20,<0.29"},
    errors=[
        "'MixedPrecisionPolicy' object has no attribute '_module_classes_to_ignore'",
        ErrorPattern("KeyError: True", inside=["prepare_fsdp"]),
    ],
    feature=SEVERAL_RANKS,
    fixes=[Wrap("trl.models.utils:prepare_fsdp", replace=shard_like_the_policy, needs=("model", "accelerator"))],
)
