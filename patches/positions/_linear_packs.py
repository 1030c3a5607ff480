"""Whether linear attention, as in Qwen3.5, starts afresh at each sample of a pack.

The kernels of fla and causal-conv1d do, when they are given the boundaries. transformers' own fallbacks ignore them.
"""

import inspect
import re
import sys

from vlfix._engine.call import Call
from vlfix._seams.models import class_of, names_used, submodules
from vlfix._seams.upstream import Module

_KERNEL = re.compile(r".*chunk_\w*(delta|kda)\w*|causal_conv1d_fn")


def _is_a_fallback(kernel: object) -> bool:
    """Says whether a kernel is transformers' slow stand-in."""
    # Newer releases choose the kernel in a decorator, which `kernels` may turn into a module.
    function = getattr(getattr(kernel, "forward", None), "__func__", kernel)  # a hub kernel replaces that `forward`
    inside = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
    if (chosen := inside.get("implementation") or inside.get("func")) is not None:
        return _is_a_fallback(chosen)
    return kernel is None or str(getattr(function, "__module__", "")).startswith("transformers.models.")


def _honours_boundaries(layer: Module) -> bool:
    """Says whether the layer's kernels keep packed samples apart."""
    # Older releases keep the kernels on the layer, and newer ones in its file.
    in_its_file = vars(sys.modules[class_of(layer).__module__])
    of_the_layer, shared = (
        [v for name, v in space.items() if _KERNEL.fullmatch(name)] for space in (vars(layer), in_its_file)
    )
    return "cu_seq_lens_q" in names_used(class_of(layer), "forward") and not any(
        map(_is_a_fallback, of_the_layer or shared)
    )


def keeps_samples_apart(call: Call) -> bool:
    if call.get("cu_seq_lens_q") is None or call.get("seq_idx") is None:
        return False
    layer = next((part for part in submodules(call.instance) if "conv1d" in part._modules), None)
    return layer is not None and _honours_boundaries(layer)
