"""The experts' balancing loss is worked out from router logits, which hooks collect during the forward pass.

Reentrant checkpointing runs that pass without gradients, so the loss has none. On some releases the routers hand over
probabilities in place of logits, and the loss takes a softmax of those.
"""

import functools
import inspect
import re
import weakref
from typing import Any

from vlfix._engine.activity import acted
from vlfix._engine.call import Call
from vlfix._engine.records import EachClass, Fault
from vlfix._engine.wrappers import stock_function
from vlfix._seams import places
from vlfix._seams.forward import is_compiling
from vlfix._seams.models import is_built_in, names_used
from vlfix._seams.trainers.parts import bare_model
from vlfix._seams.training import checkpointed_layers, set_reentrant
from vlfix._seams.upstream import Trainer

_switched = weakref.WeakSet[Any]()
"""The models whose layers stay in the other mode, so that each later call counts too."""


def _records_router_logits(cls: type) -> bool:
    return "router_logits" in (getattr(cls, "_can_record_outputs", None) or ()) and "layers" in names_used(
        cls, "forward"
    )


def keep_the_routers_in_the_graph(call: Call) -> None:
    import torch

    model, asked = call.instance, call.get("output_router_logits")
    if asked is None:
        asked = getattr(model.config, "output_router_logits", False) and getattr(
            model.config, "router_aux_loss_coef", 1
        )
    if asked and model.training and torch.is_grad_enabled() and not is_compiling():
        if layers := checkpointed_layers(model, reentrant=True):
            set_reentrant(layers, False)
            _switched.add(model)
        acted(__name__, model in _switched)


@functools.cache
def _returns_probabilities(cls: type) -> bool:
    if not is_built_in(cls) or not cls.__name__.endswith("Router") or "softmax" not in names_used(cls, "forward"):
        return False
    source = inspect.getsource(stock_function(vars(cls)["forward"]))
    return bool(re.search(r"router_logits = [\w.]*softmax\(router_logits.*return router_logits,", source, re.DOTALL))


def return_the_logits(_: Call, output: Any) -> object:
    import torch

    acted(__name__)
    # They differ from the true ones by a constant in each row, which no softmax sees. The weight may be sharded by now.
    return output[0].clamp(min=torch.finfo(output[0].dtype).tiny).log(), *output[1:]


def _balances_under_reentrant_checkpointing(trainer: Trainer, _: object) -> bool:
    config = bare_model(trainer).config.get_text_config()
    is_asked_for = getattr(trainer, "aux_loss_enabled", False) or getattr(config, "output_router_logits", False)
    return bool(is_asked_for and checkpointed_layers(trainer.model, reentrant=True))


FAULT = Fault(
    id="balancing-loss",
    kind="wrong",
    trigger="Training a mixture of experts with its balancing loss, under reentrant checkpointing or on 5.0 to 5.5.",
    setting="the experts' balancing loss",
    effect="The experts' balancing loss has no gradient, or the wrong value, so nothing keeps them in use.",
    remedy="Those layers are checkpointed in the other mode, and the routers return their logits.",
    affects={"transformers": ">=4.57"},
    harms=lambda subject: subject.has_class(_records_router_logits),
    stock_runs=(),
    evidence=_balances_under_reentrant_checkpointing,
    upstream=[f"https://github.com/huggingface/transformers/issues/{number}" for number in (45120, 48885)],
    fixes=[
        EachClass(
            "forward",
            where=_records_router_logits,
            expects={"qwen3_vl_moe.Qwen3VLMoeTextModel": ">=5.27"},
            prepare=keep_the_routers_in_the_graph,
            place=places.Forward.ROUTER_GRADIENTS,
        ),
        EachClass(
            "forward",
            where=_returns_probabilities,
            after=return_the_logits,
            place=places.Forward.ROUTER_GRADIENTS,
            only_on={"transformers": ">=5,<5.7"},
        ),
    ],
)
