"""DeepSpeed 0.17.6 to 0.18.2 keep ZeRO-2's running sum in one dict, and look in another to see whether it has begun.

Each micro-batch therefore starts the sum again, and the step is taken on the last one alone.
"""

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap
from vlfix._seams.trainers.specs import SEVERAL_RANKS


def go_on_with_the_sum(call: Call) -> object:
    zero = call.instance
    sums = getattr(zero, "all_grad_tensors", {})
    begun = {
        group: partial
        for group, partial in sums.items()
        if partial is not None and zero.averaged_gradients.get(group) is None
    }
    acted(__name__, bool(begun))
    zero.averaged_gradients.update(begun)
    result = call.run()
    for group in [
        group for group, partial in begun.items() if zero.averaged_gradients[group] is partial
    ]:  # not yet the last
        zero.averaged_gradients[group] = None
    return result


FAULT = Fault(
    id="zero-accumulation",
    kind="wrong",
    trigger="Training under ZeRO-2 with gradient_accumulation_steps above 1.",
    setting="ZeRO-2 with accumulation",
    effect="Under ZeRO-2, only the last micro-batch of each step reaches the weights.",
    remedy="The micro-batches' gradients are added up.",
    affects={"deepspeed": ">=0.17.6,<0.18.3"},
    feature=SEVERAL_RANKS,
    upstream=["https://github.com/huggingface/accelerate/issues/3877"],
    fixes=[
        Wrap(
            "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer.independent_gradient_partition_epilogue",
            around=go_on_with_the_sum,
        )
    ],
)
