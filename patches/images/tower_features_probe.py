"""The probe of tower-features."""

from collections.abc import Iterator

from vlfix._lab.case import Case, case, gap
from vlfix._lab.models import build, logits
from vlfix._lab.samples import ImageGrid, sample
from vlfix._seams.upstream import Tensor


def _first_layer_features(family: str) -> float:
    """Measures the tower's intermediate features against the encoder's input."""
    # The tiny model's one intermediate layer is number 0, so its features are the encoder's input.
    model = build(family)
    seen: dict[str, Tensor] = {}
    tower = next(module for name, module in model.named_modules() if name.endswith("vision_model"))
    tower.transformer.register_forward_pre_hook(lambda _, inputs: seen.update(entering=inputs[0]))
    tower.register_forward_hook(lambda _, __, output: seen.update(features=output[0]))
    logits(model, sample(family, [1, ImageGrid(), 2]).inputs)
    first_tile = seen["features"][0, 0, 0, :, tower.hidden_size :]
    return gap(first_tile, seen["entering"][0, : len(first_tile)])


def cases() -> Iterator[Case]:
    yield case(_first_layer_features, "mllama")
