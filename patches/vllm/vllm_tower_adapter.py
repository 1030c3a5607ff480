"""From 1.21, TRL sends a server that has `--enable-lora` only the adapter, and vLLM ignores its part on the tower.

`all-linear` has such a part. TRL's other way, in which it sends the merged weights, is now taken for such an adapter.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.messages import announce
from vlfix._engine.records import Fault, Wrap
from vlfix._seams.models import beneath_peft, submodules, text_model_of
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.specs import VLLM


def send_the_merged_weights(call: Call, sends_only_the_adapter: bool) -> bool:
    model, served = beneath_peft(call.get("model")), call.get("server_info")["lora_config"]
    if not sends_only_the_adapter or served.get("enable_tower_connector_lora") or not Subject(model).sees_images():
        return sends_only_the_adapter
    of_the_text, active = set(submodules(text_model_of(model))), call.get("model").active_adapters
    outside = [part for part in submodules(model) if part not in of_the_text]
    if not any(name in part._modules.get("lora_A", ()) for part in outside for name in active):
        return True
    acted(__name__)
    announce(
        "the vLLM server gets the merged weights, since it would ignore the adapter's part on the vision tower. "
        "To send only the adapter, keep its target_modules in the text model"
    )
    return False


FAULT = Fault(
    id="vllm-tower-adapter",
    kind="wrong",
    trigger='Training an adapter with a part on the tower, as "all-linear" has, beside a server with --enable-lora.',
    effect="vLLM samples without the adapter's part on the tower and its projector.",
    remedy="The server is sent the merged weights.",
    affects={"trl": ">=1.21", "vllm": ">=0.10"},
    feature=VLLM,
    harms=Subject.sees_images,
    fixes=[
        Wrap(
            "trl.generation.vllm_generation:select_adapter_sync",
            after=send_the_merged_weights,
            needs=("server_info", "model"),
        )
    ],
)
