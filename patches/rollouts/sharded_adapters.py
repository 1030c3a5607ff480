"""FSDP2 gathers the outermost weights when the outermost model is called. Under adapters, `generate` never calls it."""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault
from vlfix._seams import places
from vlfix._seams.trainers.binding import AtTrainer
from vlfix._seams.trainers.specs import SEVERAL_RANKS


def gather_for_generate(call: Call) -> None:
    model = call.instance.model
    is_sharded = any(cls.__name__ == "FSDPModule" for cls in type(model).__mro__)
    if is_sharded and hasattr(model, "peft_config") and "generate" not in vars(model):
        from torch.distributed.fsdp import register_fsdp_forward_method

        acted(__name__)
        register_fsdp_forward_method(model, "generate")


FAULT = Fault(
    id="sharded-adapters",
    kind="crash",
    trigger="Training with LoRA under FSDP2.",
    setting="FSDP2",
    effect="The first rollout crashes on embeddings that are still sharded.",
    remedy="FSDP2 gathers those weights for generate, as it does for forward.",
    affects={"transformers": "<5", "trl": ">=0.20"},
    errors=["aten.embedding.default: got mixed torch.Tensor and DTensor"],
    feature=SEVERAL_RANKS,
    fixes=[
        AtTrainer(step, check=gather_for_generate, place=places.AtRollout.SHARDED_ADAPTERS)
        for step in ("rollout", "pairs")
    ],
)
