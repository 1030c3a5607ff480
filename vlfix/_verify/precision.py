"""The coarsest type that a run computes in, and the noise that it may then show."""

import torch

from vlfix._seams.upstream import Dtype, Module, Tensor
from vlfix._verify.verdicts import NOT_CHECKED, Check, at_most

# docs/verify.md gives the measured noise behind these.
LOGP_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.2}
GRADIENT_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.05}


def _allows_tf32() -> bool:
    """Says whether TF32 is on. Newer torch raises on the old flags once the new ones have been set."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if hasattr(cudnn, "conv"):
        return "tf32" in (matmul.fp32_precision, cudnn.conv.fp32_precision)
    return bool(matmul.allow_tf32 or cudnn.allow_tf32)


def precision_of(model: Module, mixed_precision: str, observed: Dtype | None = None) -> Dtype:
    """Returns the coarsest type that the model computes in."""
    dtypes = {weight.dtype for weight in model.parameters()} | {observed or torch.float32}
    if mixed_precision in ("bf16", "fp8") or dtypes - {torch.float64, torch.float32, torch.float16}:
        return torch.bfloat16
    uses_tf32 = torch.cuda.is_available() and _allows_tf32()
    return torch.float16 if mixed_precision == "fp16" or torch.float16 in dtypes or uses_tf32 else torch.float32


def is_rounded(values: Tensor) -> bool:
    """Says whether the values were ever in half precision. Powers of two prove nothing, since it holds them exactly."""
    telling = values[(values != 0) & (values.float().frexp().mantissa != 0.5)].float()
    return len(telling) > 0 and any(telling.to(half).float().equal(telling) for half in (torch.bfloat16, torch.float16))


def check_rotary(model: Module, reference: object) -> Check:
    models = {"": model} | ({"reference": reference} if isinstance(reference, torch.nn.Module) else {})
    buffers = [pair for prefix, each in models.items() for pair in each.named_buffers(prefix)]
    frequencies = {name: value for name, value in buffers if name.endswith("inv_freq") and not value.is_meta}
    if not frequencies:
        return Check("rotary", NOT_CHECKED, detail="the model keeps no rotary frequencies")
    rounded = [name for name, value in frequencies.items() if is_rounded(value)]
    return at_most("rotary", len(rounded), 0, f"The first is {rounded[0]}." if rounded else "")
