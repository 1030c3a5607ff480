"""autocast keeps each weight's cast until its block ends, also a cast that was made under `no_grad`.

A loss that first runs the model without gradients, in the same block, then trains on casts that lead to no weight. The
cache is now emptied before a pass with gradients, if it holds such a cast.
"""

import contextlib

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, Fault
from vlfix._seams import places
from vlfix._seams.autocast import with_detached_casts
from vlfix._seams.forward import is_compiling
from vlfix._seams.models import beneath_peft, class_of, is_model
from vlfix._seams.subject import Subject
from vlfix._seams.trainers.redeeming import names_media
from vlfix._seams.training import TRAINER


def _has_its_own_loss(cls: type) -> bool:
    """TRL's trainers leave autocast between their passes, but transformers 4 holds one block open on a CPU."""
    return not cls.__module__.startswith(("trl.", "transformers."))


def renew_the_casts(call: Call) -> object:
    import torch

    trainer = call.instance
    if not _has_its_own_loss(call.seam.owner) and not getattr(trainer, "use_cpu_amp", False):
        return call.run()
    outer = getattr(trainer, "model", None)
    # A hook in a compiled model would be traced.
    if outer is None or getattr(trainer.args, "torch_compile", False) or not is_model(class_of(beneath_peft(outer))):
        return call.run()
    if not names_media(class_of(model := beneath_peft(outer))):
        return call.run()
    has_run_without_gradients = False

    def look(*_: object) -> None:
        nonlocal has_run_without_gradients
        if not torch.is_grad_enabled():
            has_run_without_gradients = True
        elif has_run_without_gradients and not is_compiling():
            has_run_without_gradients = False
            if with_detached_casts(model):
                acted(__name__)
                torch.clear_autocast_cache()

    with contextlib.ExitStack() as hooks:
        for module in dict.fromkeys((outer, model)):
            hooks.enter_context(module.register_forward_pre_hook(look, prepend=True))
        return call.run()


FAULT = Fault(
    id="detached-casts",
    kind="wrong",
    trigger="A loss of your own that samples or scores under no_grad, and then trains, within one autocast block.",
    setting="a loss of your own under autocast",
    effect="After a pass without gradients in the same autocast block, most weights get no gradient.",
    remedy="The weights are cast again for the pass that takes gradients.",
    affects={"transformers": ">=4.45"},
    harms=Subject.sees_images,
    stock_runs=(),
    fixes=[EachClass("compute_loss", target=TRAINER, around=renew_the_casts, place=places.Loss.DETACHED_CASTS)],
)
