"""A stand-in for a GPU's placement rules, for code that reads its tensors' values and so cannot take fake ones.

Every tensor counts as on the device, except what a fix makes with no `device=` or moves to the CPU.
"""

import sys

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

DEVICE, HOST = torch.device("cpu", 0), torch.device("cpu")
# CUDA allows these too. The other tensors of `__deepcopy__` are its memo.
_CROSSING = ("__getitem__", "copy_", "__get__", "__deepcopy__", "_has_compatible_shallow_copy_type")
_WITH_THEIR_OWN_DEVICE = ("torch.distributed.fsdp.", "torch.distributed.checkpoint.")


def _only_passes_on(frame):
    """FSDP and its checkpoints choose their own device, which is the CPU here."""
    module = frame.f_globals.get("__name__", "")
    is_torchs = module.startswith("torch.") and not module.startswith(_WITH_THEIR_OWN_DEVICE)
    return is_torchs or frame.f_code.co_name == "__torch_function__"


def _caller():
    frame = sys._getframe(2)
    while _only_passes_on(frame):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "")


class SecondDevice(torch.overrides.TorchFunctionMode):
    def __init__(self, watched=("vlfix.patches.", "vlfix._seams.")):
        super().__init__()
        self.watched, self.on_host, self.calls = watched, WeakIdKeyDictionary(), 0

    def __torch_function__(self, function, _, args=(), kwargs=None):
        kwargs, name, caller = kwargs or {}, getattr(function, "__name__", ""), _caller()
        is_a_fix = caller.startswith(self.watched) and not caller.endswith("_probe")
        if not is_a_fix and not self.on_host:
            return function(*args, **kwargs)
        self.calls += is_a_fix
        tensors = [value for value in tree_leaves((args, kwargs)) if torch.is_tensor(value)]
        is_host = [value in self.on_host for value in tensors]
        if name == "__get__" and function.__self__ is torch.Tensor.device and is_a_fix and not args[0].is_meta:
            return HOST if is_host[0] else DEVICE
        places = [v for v in (*args, kwargs.get("device")) if isinstance(v, torch.device | str) and "cpu" in str(v)]
        if name == "cpu" or places:
            ends_on_host = is_a_fix and (name == "cpu" or torch.device(places[0]) == HOST)
        elif name in ("to", "type_as") or name in _CROSSING:
            ends_on_host = is_host[-1 if name in ("to", "type_as") else 0]
        else:
            sides = {host for value, host in zip(tensors, is_host, strict=True) if value.ndim}
            if len(sides) > 1 or (name == "numpy" and is_a_fix and not is_host[0]):
                raise RuntimeError(f"{caller} runs {name} across two devices")
            ends_on_host = all(sides or is_host) if tensors else is_a_fix
        result = function(*args, **kwargs)
        if tensors and result is tensors[0] and ends_on_host != is_host[0]:
            result = result.view_as(result)
        if ends_on_host and name != "__get__":
            self.on_host.update({value: True for value in tree_leaves(result) if torch.is_tensor(value)})
        return result
