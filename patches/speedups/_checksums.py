"""64-bit checksums of a tensor's entries, worked out on its device. One read then tells which entries are equal."""

from collections.abc import Sequence

from vlfix._seams.upstream import Device, Tensor

_ODD = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)
_PIECES = 8
"""The products take several times the memory of the values, so they are made in pieces."""


def on_device(values: Sequence[int], device: Device) -> Tensor:
    import torch

    return torch.as_tensor(values, dtype=torch.long).to(device, non_blocking=True)


def _scrambled(values: Tensor) -> Tensor:
    values = values * _ODD[0]
    values = (values ^ (values >> 31)) * _ODD[1]
    return values ^ (values >> 29)


def _of_lines(lines: Tensor) -> Tensor:
    import torch

    weights = _scrambled(torch.arange(1, 1 + lines.shape[1], device=lines.device)) | 1
    pieces = lines.chunk(_PIECES) if lines.element_size() < 8 else [lines]
    return _scrambled(torch.cat([(piece * weights).sum(1) for piece in pieces]))


def of_entries(values: Tensor) -> Tensor:
    """Returns a checksum of the bits of each leading entry."""
    import torch

    if not values.numel():
        return values.new_zeros(len(values), dtype=torch.long)
    lines = values.detach().reshape(-1, values.shape[-1] if values.ndim > 1 else 1)
    if lines.is_floating_point():
        lines = lines.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[lines.element_size()])
    return _of_lines(_of_lines(lines).view(len(values), -1))


def of_runs(values: Tensor, counts: Tensor) -> Tensor:
    """Returns a checksum of each run of leading entries. `counts` are the runs' lengths, on the device."""
    import torch

    entries, ends = of_entries(values).to(counts.device), counts.cumsum(0)
    places = torch.arange(len(entries), device=counts.device)
    runs = torch.searchsorted(ends, places, right=True).clamp(max=len(counts) - 1)
    return torch.zeros_like(counts).index_add(0, runs, _scrambled(entries + places - (ends - counts)[runs]))


def joined(checksums: Sequence[Tensor]) -> Tensor:
    import torch

    return _of_lines(torch.stack([each.to(checksums[0].device) for each in checksums], 1))
