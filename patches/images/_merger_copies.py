"""Third-party copies of `inputs_merger` merge by indexed assignment, which torch.compile warns about.

While compiling, the plain ones are replaced by `masked_scatter`.
"""

import dis
import types
from typing import Any, cast

from vlfix._engine.call import Call
from vlfix._engine.records import DECLINED
from vlfix._engine.wrappers import stock_function
from vlfix._seams.forward import assert_in_graph, is_compiling
from vlfix._seams.models import is_built_in
from vlfix._seams.upstream import Module, Tensor
from vlfix.patches.images._mergers import MISMATCH, feature_count, is_merger, placeholders

_PLAIN_NAMES = {"image_token_id", "config", "clone", "view", "reshape", "flatten", "contiguous", "to"}
_PLAIN_NAMES |= {"shape", "size", "dtype", "device"}


def _scattered(model: Module, ids: Tensor, embeddings: Tensor, features: Tensor) -> Tensor:
    slots = cast(Tensor, placeholders(model, ids))
    return embeddings.masked_scatter(slots[..., None].to(embeddings.device), features.to(embeddings))


def scatter_when_compiling(call: Call) -> object:
    if not is_compiling():
        return DECLINED
    ids, embeddings, features = (call.get(name) for name in ("input_ids", "inputs_embeds", "image_hidden_states"))
    slots = cast(Tensor, placeholders(call.instance, ids))
    assert_in_graph(slots.sum() == feature_count(features), MISMATCH)  # as the assignment would
    return _scattered(call.instance, ids, embeddings, features)


def is_plain_copy(cls: type) -> bool:
    """Says whether a merger only reshapes and assigns, and gives what `masked_scatter` gives on an example."""
    if is_built_in(cls) or not is_merger(cls):
        return False
    import torch

    function = stock_function(vars(cls)["inputs_merger"])
    steps = {step.opname for step in dis.get_instructions(function)}
    if "STORE_SUBSCR" not in steps or any("JUMP" in step or step == "FOR_ITER" for step in steps):
        return False
    if function.__code__.co_argcount != 4 or not set(function.__code__.co_names) <= _PLAIN_NAMES:
        return False
    model: Any = types.SimpleNamespace(image_token_id=1, config=types.SimpleNamespace(image_token_id=1))
    try:
        ids = torch.tensor([[1, 1, 0], [2, 1, 1]], device="cpu")
        values = torch.arange(20.0, device="cpu")
        embeddings, features = values[:12].view(2, 3, 2), values[12:].view(2, 2, 2)
        merged = function(model, input_ids=ids, inputs_embeds=embeddings.clone(), image_hidden_states=features)
        return bool(merged.equal(_scattered(model, ids, embeddings, features)))
    except Exception:  # the example is ours, so this only says that the copy needs more than a plain one does
        return False
