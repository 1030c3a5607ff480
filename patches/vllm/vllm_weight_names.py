"""transformers takes a level out of some towers' names as it loads them, and TRL sends vLLM those shorter names.

vLLM knows only the checkpoint's, so such a weight is sent under the name that it was saved with.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap
from vlfix._seams.models import beneath_peft
from vlfix._seams.subject import built_on
from vlfix._seams.trainers.specs import VLLM


def as_in_the_checkpoint(call: Call, name: str) -> str:
    model = beneath_peft(call.instance.model)
    conversions = getattr(model, "_weight_conversions", None) or ()
    changes = [each for each in conversions if type(each).__name__ == "PrefixChange"]
    if all(change.reverse_transform().rename_source_key(name)[0] == name for change in changes):
        return name
    import torch
    from transformers.core_model_loading import revert_weight_conversion

    acted(__name__)
    return str(next(iter(revert_weight_conversion(model, {name: torch.empty(0)}))))


FAULT = Fault(
    id="vllm-weight-names",
    kind="crash",
    trigger="Sampling with vLLM from Gemma3, or another model with a SigLIP or CLIP tower.",
    effect="A weight sync sends vLLM names that it does not know, and crashes or leaves the tower as it was.",
    remedy="Those weights are sent under the checkpoint's names.",
    affects={"transformers": ">=5.6", "trl": ">=0.28", "vllm": ">=0.10"},
    feature=VLLM,
    harms=built_on("siglip", "siglip2", "clip"),
    requires=["vllm-prompts"],
    errors=["There is no module or parameter named 'vision_tower.embeddings' in"],
    fixes=[Wrap("trl.generation.vllm_generation:VLLMGeneration._fix_param_name_to_vllm", after=as_in_the_checkpoint)],
)
