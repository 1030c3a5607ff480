"""autocast's cache of the weights that it has cast, which lasts until its outermost block ends."""

from vlfix._seams.upstream import Dtype, Module, Tensor


def dtype_of_a_product(tensor: Tensor) -> Dtype:
    """Tries one, since torch before 2.4 cannot be asked whether a given device is under autocast."""
    return (tensor.new_empty(0, 0) @ tensor.new_empty(0, 0)).dtype


def with_detached_casts(model: Module) -> list[str]:
    """Returns the trainable layers whose cast was cached without a gradient. Call it where gradients are enabled."""
    import torch

    def is_detached(weight: torch.Tensor) -> bool:
        is_cached = type(weight) is torch.nn.Parameter and weight.dtype == torch.float32 and weight.ndim == 2
        if not is_cached or not weight.requires_grad or dtype_of_a_product(weight) == torch.float32:
            return False
        return not torch.nn.functional.linear(weight.new_empty(0, weight.shape[1]), weight).requires_grad

    layers = [pair for pair in model.named_modules() if type(pair[1]) is torch.nn.Linear]
    return [f"{name}.weight" for name, layer in layers if is_detached(layer.weight)]
