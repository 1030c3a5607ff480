"""On 4.57, Qwen3-VL-MoE writes its routing weights, in the dtype of its input, into a tensor in that of its logits.

Under autocast with fp32 weights the two differ. The block now gets its input in autocast's dtype.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import ErrorPattern, Fault, Wrap
from vlfix._seams.autocast import dtype_of_a_product
from vlfix._seams.subject import built_on


def cast_the_input(call: Call) -> None:
    import torch

    states = call.get("hidden_states")
    if states.dtype == torch.float32 and (dtype := dtype_of_a_product(states)) != torch.float32:
        acted(__name__)
        call.set("hidden_states", states.to(dtype))


FAULT = Fault(
    id="router-precision",
    kind="crash",
    trigger="Training Qwen3-VL-MoE with bf16=True and fp32 weights.",
    setting="bf16",
    effect="The first forward pass crashes in the router, on tensors of two dtypes.",
    remedy="The experts get their input in the dtype in which they compute.",
    affects={"transformers": ">=4.57,<5"},
    harms=built_on("qwen3_vl_moe"),
    requires=["missing-pad-id"],
    errors=[ErrorPattern("scatter(): Expected self.dtype to be equal to src.dtype", near=["modeling_qwen3_vl_moe.py"])],
    fixes=[
        Wrap(
            "transformers.models.qwen3_vl_moe.modeling_qwen3_vl_moe:Qwen3VLMoeTextSparseMoeBlock.forward",
            prepare=cast_the_input,
            needs=("hidden_states",),
        )
    ],
)
