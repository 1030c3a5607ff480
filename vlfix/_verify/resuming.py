"""Whether a resume has loaded the checkpoint's weights, whatever names they were saved under."""

import contextlib
from collections import defaultdict
from pathlib import Path
from typing import Any

import safetensors
import torch

from vlfix._seams.upstream import Module, Tensor
from vlfix._verify.verdicts import NOT_CHECKED, Check, at_most

_SAMPLED_WEIGHTS = 48


def _place(name: str) -> tuple[str, ...]:
    """Returns what renaming leaves: a weight's layer numbers, and the end of its name."""
    parts = [part for part in name.split(".") if part != "default"]
    return (*filter(str.isdigit, parts), *parts[-2:])


def _fingerprint(values: Tensor) -> int:
    """Returns an exact checksum that is blind to order, since loading may permute a weight."""
    return sum(int(part.sum()) for part in values.detach().flatten().view(torch.uint8).split(2**22))


def check_loaded(model: Module, folder: str) -> Check:
    with contextlib.ExitStack() as stack:
        saved: dict[Any, list[tuple[Any, str]]] = defaultdict(list)
        for path in Path(folder).glob("*model*.safetensors"):
            file = stack.enter_context(safetensors.safe_open(path, "pt"))
            for name in list(file.keys()):
                saved[_place(name), tuple(file.get_slice(name).get_shape())].append((file, name))
        trained = [(name, weight) for name, weight in model.named_parameters() if weight.requires_grad]
        found = [
            (name, weight, entries)
            for name, weight in trained
            if (entries := saved.get((_place(name), tuple(weight.shape))))
        ]
        lost = [
            name
            for name, weight, entries in found[:: len(found) // _SAMPLED_WEIGHTS + 1]
            if _fingerprint(weight)
            not in (_fingerprint(file.get_tensor(key).to(weight.dtype)) for file, key in entries)
        ]
    if not found:
        return Check("resume", NOT_CHECKED, detail="the checkpoint holds no safetensors of the trained weights")
    return at_most("resume", len(lost), 0, f"The first is {lost[0]}." if lost else "")
