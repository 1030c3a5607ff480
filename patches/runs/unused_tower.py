"""DDP waits for a gradient from every trainable weight, and a VLM has weights that a pass may not use.

Text alone skips the tower, and LLaVA never uses its tower's last layer. DDP then reduces neither those weights nor
the others in their buckets, so each rank steps on its own gradient, and a rank that used them all waits for ever.
A backward pass that ends with DDP still waiting now gives the missing weights a gradient of zero.
"""

import functools
import weakref

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import Fault, Wrap
from vlfix._seams.forward import is_compiling
from vlfix._seams.models import beneath_peft, class_of, is_model
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.redeeming import names_media
from vlfix._seams.trainers.specs import SEVERAL_RANKS
from vlfix._seams.upstream import Module, Tensor


class _Arrivals:
    """Notes which weights DDP has heard from, by a hook beside each of its own."""

    def __init__(self, ddp: Module) -> None:
        named = ddp.module.named_parameters()
        self._weights = [w for name, w in named if w.requires_grad and name not in ddp.parameters_to_ignore]
        self.arrived: set[int] = set()
        # A weight holds its accumulator only weakly.
        self._accumulators = [weight.view_as(weight).grad_fn.next_functions[0][0] for weight in self._weights]
        for place, accumulator in enumerate(self._accumulators):
            accumulator.register_hook(functools.partial(_note, self.arrived, place))

    def at_the_start_of_backward(self, _: Tensor) -> None:
        import torch

        # A pass that keeps its graph may be the first of several, which between them reach every weight.
        if not getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", bool)():
            torch.autograd.Variable._execution_engine.queue_callback(self._send_the_missing)

    def _send_the_missing(self) -> None:
        import torch

        missing = [w for place, w in enumerate(self._weights) if place not in self.arrived and w.requires_grad]
        if missing and self.arrived:  # `autograd.grad` reaches none, and starts no reduction
            acted(__name__)
            torch.autograd.backward(missing, list(map(torch.zeros_like, missing)))


def _note(arrived: set[int], place: int, *_: object) -> None:
    arrived.add(place)


_arrivals: "weakref.WeakKeyDictionary[Module, _Arrivals]" = weakref.WeakKeyDictionary()


def finish_the_reduction(call: Call, output: object) -> object:
    import torch

    ddp = call.instance
    if not torch.is_grad_enabled() or is_compiling() or not ddp.require_backward_grad_sync:
        return output
    cls = class_of(beneath_peft(getattr(ddp.module, "_orig_mod", ddp.module)))
    if ddp.find_unused_parameters or ddp.static_graph or not is_model(cls) or not names_media(cls):
        return output
    if ddp not in _arrivals:
        _arrivals[ddp] = _Arrivals(ddp)
    _arrivals[ddp].arrived.clear()
    for value in torch.utils._pytree.tree_leaves(output):
        if getattr(value, "grad_fn", None) is not None:
            value.register_hook(_arrivals[ddp].at_the_start_of_backward)
    return output


FAULT = Fault(
    id="unused-tower",
    kind="wrong",
    trigger="Training under DDP with weights that a step does not use, as in LLaVA's tower or with text-only rows.",
    setting="DDP with unused weights",
    effect="Each rank takes the first step on its own gradient, and the second step crashes or hangs.",
    remedy="The weights that DDP still waits for get a gradient of zero.",
    affects={"trl": ">=0.20"},
    harms=Subject.sees_images,
    feature=SEVERAL_RANKS,
    errors=["Expected to have finished reduction in the prior iteration before starting a new one"],
    upstream=["https://github.com/huggingface/trl/issues/6617"],
    fixes=[Wrap("torch.nn.parallel.distributed:DistributedDataParallel._run_ddp_forward", after=finish_the_reduction)],
)
